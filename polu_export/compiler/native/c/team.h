/* The threads that share a loop.
 *
 * Halide's own pool sleeps between layers and does not survive fork. Here one caller at a time
 * leads the team, and any other works alone. Each thread starts on its own part of a loop, so that
 * its rows stay in its cache from layer to layer, and then takes from the others. The leader can
 * therefore finish every loop by itself, and never waits for a thread that has not started.
 */
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <string.h>
#include <time.h>

enum { MOST_THREADS = 256, STACK_BYTES = 4 << 20, SPIN_NANOSECONDS = 100000 };

typedef int (*task_function)(void *context, int index, uint8_t *closure);

static struct {
    /* The next index of each part, with the part's end in the upper half. */
    struct { _Alignas(64) atomic_ullong left; } parts[MOST_THREADS];
    _Alignas(64) atomic_uint loops;
    atomic_int size, stopping;
    task_function task;
    uint8_t *closure;
    int first;
    _Alignas(64) atomic_int unfinished;
    _Alignas(64) atomic_int led, sleepers;
    int started;
    pthread_t members[MOST_THREADS];
    pthread_mutex_t lock;
    pthread_cond_t wake;
} team;

static void relax(unsigned turn) {
    if (turn % 256 == 255) sched_yield();
#ifdef __x86_64__
    __builtin_ia32_pause();
#endif
}

static long long nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000LL + now.tv_nsec;
}

/* The loop's fields are read only after a claim, and the loop cannot end while a claim is open. */
static void take_part(int member) {
    int size = team.size, done = 0;
    for (int i = 0; i < size && member < size; i++) {
        atomic_ullong *part = &team.parts[(member + i) % size].left;
        unsigned long long left = *part;
        while ((uint32_t)left < left >> 32) {
            int next = (uint32_t)left, count = ((int)(left >> 32) - next + 5) / 6;
            if (!atomic_compare_exchange_weak(part, &left, left + count)) continue;
            for (int k = 0; k < count; k++) team.task(NULL, team.first + next + k, team.closure);
            done += count;
            left = *part;
        }
    }
    if (done) team.unfinished -= done;
}

static void *serve(void *place) {
    int member = (intptr_t)place;
    unsigned seen = 0;
    long long busy = nanoseconds();
    for (unsigned turn = 0; !team.stopping; turn++) {
        int wanted = member < team.size;
        if (wanted && team.loops != seen) {
            seen = team.loops;
            take_part(member);
            busy = nanoseconds();
        } else if (turn % 64 || (wanted && team.led) || nanoseconds() - busy < SPIN_NANOSECONDS) {
            relax(turn);
        } else {
            pthread_mutex_lock(&team.lock);
            team.sleepers++;
            while (!team.stopping && !(team.led && member < team.size))
                pthread_cond_wait(&team.wake, &team.lock);
            team.sleepers--;
            pthread_mutex_unlock(&team.lock);
            busy = nanoseconds();
        }
    }
    return NULL;
}

static void wake_team(void) {
    pthread_mutex_lock(&team.lock);
    pthread_cond_broadcast(&team.wake);
    pthread_mutex_unlock(&team.lock);
}

/* False if another caller leads. The team may be smaller than asked, down to the leader alone. */
static int lead_team(int size) {
    if (atomic_exchange(&team.led, 1)) return 0;
    cpu_set_t cores;
    if (size > MOST_THREADS) size = MOST_THREADS;
    if (size > team.started + 1) {
        if (!sched_getaffinity(0, sizeof cores, &cores) && size > CPU_COUNT(&cores))
            size = CPU_COUNT(&cores);
        pthread_attr_t settings;
        sigset_t all, before; /* Signals are for the caller's own threads. */
        pthread_attr_init(&settings);
        pthread_attr_setstacksize(&settings, STACK_BYTES);
        sigfillset(&all);
        pthread_sigmask(SIG_SETMASK, &all, &before);
        for (intptr_t next = team.started + 1; next < size; team.started = next++)
            if (pthread_create(&team.members[next], &settings, serve, (void *)next)) break;
        pthread_sigmask(SIG_SETMASK, &before, NULL);
        pthread_attr_destroy(&settings);
    }
    team.size = size > team.started ? team.started + 1 : size;
    if (team.sleepers) wake_team();
    return 1;
}

static void leave_team(void) { team.led = 0; }

/* Halide calls this for each parallel loop. The context is NULL unless the caller leads. */
int halide_do_par_for(void *context, task_function task, int first, int count, uint8_t *closure) {
    if (!context || count < 2) {
        for (int i = 0; i < count; i++) task(NULL, first + i, closure);
        return 0;
    }
    unsigned long long size = team.size;
    team.task = task, team.closure = closure, team.first = first, team.unfinished = count;
    for (unsigned i = 0; i < size; i++)
        team.parts[i].left = (count * (i + 1ULL) / size) << 32 | count * (i + 0ULL) / size;
    team.loops++;
    take_part(0);
    for (unsigned turn = 0; team.unfinished; turn++) relax(turn);
    return 0;
}

/* When the library loads, and in a forked child, which has none of the threads. */
static void reset_team(void) {
    memset(&team, 0, sizeof team);
    pthread_mutex_init(&team.lock, NULL);
    pthread_cond_init(&team.wake, NULL);
}

static void end_team(void) {
    team.stopping = 1;
    wake_team();
    for (int i = 1; i <= team.started; i++) pthread_join(team.members[i], NULL);
}
