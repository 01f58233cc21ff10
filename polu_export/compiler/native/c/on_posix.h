/* Threads and memory on Linux and macOS. It uses only what glibc 2.28 and musl both have. */
#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#define POLU_API __attribute__((visibility("default")))

enum { HUGE_PAGE = 2 << 20, LARGEST_PAGE = 64 << 10 };

static void load(void), serve(int member);
POLU_API void polu_end(void);
__attribute__((constructor)) static void on_load(void) { load(); }
__attribute__((destructor)) static void on_unload(void) { polu_end(); }

static int is_asked_for(const char *variant) {
    const char *asked = getenv("POLU_NATIVE_CPU");
    return asked && !strcmp(asked, variant);
}

static void *take_memory(size_t size) { return malloc(size); }
static void give_back(void *memory) { free(memory); }

/* Aligned, for what is used again and again. */
static void *take_pages(size_t needed) {
    size_t page = needed < HUGE_PAGE / 2 ? 4096 : HUGE_PAGE, size = (needed + page - 1) / page * page;
    void *found;
    if (posix_memalign(&found, page, size)) return NULL;
#ifdef __linux__
    if (page == HUGE_PAGE) madvise(found, size, MADV_HUGEPAGE);
#endif
    return found;
}

/* A file's small pages would interrupt the stream of weights. Once copied, they are let go. */
static void *move_weights(const unsigned char *weights, size_t size) {
    void *moved = NULL;
#ifdef __linux__
    if (size < 2 * HUGE_PAGE || !(moved = take_pages(size))) return NULL;
    memcpy(moved, weights, size);
    size_t edge = -(uintptr_t)weights % LARGEST_PAGE;
    madvise((char *)weights + edge, (size - edge) / LARGEST_PAGE * LARGEST_PAGE, MADV_DONTNEED);
#endif
    return moved;
}

static int this_process(void) { return getpid(); }
static void give_way(void) { sched_yield(); }

static long long nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000LL + now.tv_nsec;
}

static int usable_cores(void) {
#ifdef __linux__
    cpu_set_t cores;
    if (!sched_getaffinity(0, sizeof cores, &cores)) return CPU_COUNT(&cores);
#endif
    return sysconf(_SC_NPROCESSORS_ONLN);
}

typedef pthread_t thread;
static void *thread_main(void *member) { return serve((intptr_t)member), NULL; }

static int start_thread(thread *started, intptr_t member, size_t stack) {
    pthread_attr_t settings;
    sigset_t all, before; /* Signals are for the caller's own threads. */
    pthread_attr_init(&settings);
    pthread_attr_setstacksize(&settings, stack);
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int failed = pthread_create(started, &settings, thread_main, (void *)member);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_attr_destroy(&settings);
    return !failed;
}

static void join_thread(thread started) { pthread_join(started, NULL); }

/* Where idle threads sleep. */
static pthread_mutex_t bed;
static pthread_cond_t bell;
static void make_bed(void) { pthread_mutex_init(&bed, NULL), pthread_cond_init(&bell, NULL); }
static void lock_bed(void) { pthread_mutex_lock(&bed); }
static void unlock_bed(void) { pthread_mutex_unlock(&bed); }
static void wait_for_bell(void) { pthread_cond_wait(&bell, &bed); }
static void ring_bell(void) { pthread_cond_broadcast(&bell); }
