/* Runs the steps that program.h lists. It is compiled for the oldest CPU of its family. */
#define _GNU_SOURCE
#include <stdlib.h>
#include <sys/mman.h>

#include "model.h"
#include "team.h"

enum { HUGE_PAGE = 2 << 20, LARGEST_PAGE = 64 << 10 };
enum space { WEIGHTS, WORKSPACE, INPUT, OUTPUT };
struct place { enum space space; size_t offset; };
/* It sets bytes of the workspace or, if `byte` is negative, moves them. A size of 0 ends a list. */
struct chore { size_t offset, size; int byte; size_t source; };
struct step { int (*variants[2])(void **); int count; const struct place *places; const struct chore *chores; };

#include "program.h"

#define COUNT(array) (sizeof(array) / sizeof *(array))
#define EMBED(name) \
    __asm__(".pushsection .rodata\n.balign 64\n" #name ": .incbin \"" #name ".bin\"\n.popsection"); \
    extern const char name[] __attribute__((visibility("hidden")))

EMBED(weights);
EMBED(description);

/* Halide's halide_buffer_t. Sizes and strides are compiled into the kernels. */
struct buffer {
    uint64_t device;
    void *interface;
    const void *host;
    uint64_t flags;
    int32_t type, dimensions;
    const void *sizes, *padding;
};
static const int32_t no_sizes[8][4];

static int variant = -1;
static char *moved_weights;
static _Atomic(char *) idle_workspaces[2 * MOST_THREADS];

static int choose_variant(void) {
#ifdef __x86_64__
#define HAS __builtin_cpu_supports
    __builtin_cpu_init();
#endif
    const int usable[] = USABLE_VARIANTS;
    const char *asked = getenv("POLU_NATIVE_CPU");
    int i = 0;
    while (i < (int)COUNT(usable) && usable[i])
        if (!strcmp(asked ? asked : "", variant_names[i++])) break;
    return i - 1;
}

static char *take_pages(size_t needed) {
    size_t page = needed < HUGE_PAGE / 2 ? 4096 : HUGE_PAGE, size = (needed + page - 1) / page * page;
    char *found = aligned_alloc(page, size);
    if (found && page == HUGE_PAGE) madvise(found, size, MADV_HUGEPAGE);
    return found;
}

/* A file's small pages would interrupt the stream of weights. Once copied, they are let go. */
static void move_weights(void) {
    if (WEIGHTS_SIZE < 2 * HUGE_PAGE || !(moved_weights = take_pages(WEIGHTS_SIZE))) return;
    memcpy(moved_weights, weights, WEIGHTS_SIZE);
    size_t edge = -(uintptr_t)weights % LARGEST_PAGE;
    madvise((char *)weights + edge, (WEIGHTS_SIZE - edge) / LARGEST_PAGE * LARGEST_PAGE, MADV_DONTNEED);
}

__attribute__((constructor)) static void load(void) {
    variant = choose_variant();
    move_weights();
    reset_team();
    pthread_atfork(NULL, NULL, reset_team);
}

__attribute__((destructor)) static void unload(void) {
    end_team();
    free(moved_weights);
    for (size_t i = 0; i < COUNT(idle_workspaces); i++)
        free(atomic_exchange(&idle_workspaces[i], NULL));
}

static void do_chores(const struct chore *chore, char *workspace) {
    for (; chore->size; chore++)
        if (chore->byte < 0) memmove(workspace + chore->offset, workspace + chore->source, chore->size);
        else memset(workspace + chore->offset, chore->byte, chore->size);
}

/* This and polu_step are for polu-export's gate and profile, and may change. */
void polu_prepare(char *workspace) { do_chores(fills, workspace); }

/* With a probe, it can be repeated. */
static void run_step(const struct step *step, const uint32_t *probe, const void *input,
                     float *output, char *workspace, void *context) {
    const char *spaces[] = {moved_weights ? moved_weights : weights, workspace, input, (const char *)output};
    struct buffer buffers[MOST_BUFFERS];
    const void *arguments[5 + 2 * MOST_BUFFERS] = {&context, probe, probe + 1, probe + 2, probe + 3};
    for (int i = 0; i < step->count; i++) {
        const struct place *place = &step->places[i];
        buffers[i] = (struct buffer){.host = spaces[place->space] + place->offset, .sizes = no_sizes};
        arguments[5 + i] = arguments[5 + step->count + i] = &buffers[i]; /* to prefetch, and to use */
    }
    step->variants[variant]((void **)arguments);
    if (probe == no_probe) do_chores(step->chores, workspace);
}

void polu_step(int step, const uint32_t *probe, const void *input, float *output, char *space) {
    run_step(&steps[step], probe ? probe : no_probe, input, output, space, NULL);
}

static char *take_workspace(void) {
    char *found;
    for (size_t i = 0; i < COUNT(idle_workspaces); i++)
        if (idle_workspaces[i] && (found = atomic_exchange(&idle_workspaces[i], NULL))) return found;
    if ((found = take_pages(WORKSPACE_SIZE))) {
        memset(found, 0, WORKSPACE_SIZE);
        polu_prepare(found);
    }
    return found;
}

static void leave_workspace(char *workspace) {
    for (size_t i = 0; i < COUNT(idle_workspaces); i++) {
        char *none = NULL;
        if (atomic_compare_exchange_strong(&idle_workspaces[i], &none, workspace)) return;
    }
    free(workspace);
}

/* Integers cannot hold NaN or infinity, and would make an ordinary answer of them. */
static int is_lost(const polu_input *input) {
    uint32_t bits, lost = 0;
    if (!IN_INTEGERS || sizeof *input != sizeof bits) return 0;
    for (size_t i = 0; i < POLU_INPUT_SIZE; i++) {
        memcpy(&bits, input + i, sizeof bits);
        lost |= (bits & 0x7f800000) + 0x00800000;
    }
    return lost >> 31;
}

struct call { const polu_input *input; float *output; atomic_size_t next; size_t end; };

/* Takes inputs until none is left. Without memory it takes none. */
static int run_inputs(void *context, int unused, uint8_t *closure) {
    struct call *call = (struct call *)closure;
    char *workspace = call->next < call->end ? take_workspace() : NULL;
    if (!workspace) return 0;
    for (size_t n; (n = call->next++) < call->end;) {
        const polu_input *input = call->input + n * POLU_INPUT_SIZE;
        float *output = call->output + n * POLU_OUTPUT_SIZE;
        if (is_lost(input))
            memset(output, 0xff, POLU_OUTPUT_SIZE * sizeof *output); /* NaN */
        else
            for (size_t i = 0; i < COUNT(steps); i++)
                run_step(&steps[i], no_probe, input, output, workspace, context);
    }
    leave_workspace(workspace);
    return 0;
}

int polu_run(const polu_input *input, float *output, size_t batch, int threads) {
    if (variant < 0) return POLU_OLD_CPU;
    if (threads < 1 || (batch && !(input && output))) return POLU_BAD_ARGUMENT;
    struct call call = {input, output, 0, 0};
    void *context = threads > 1 && batch && lead_team(threads) ? &team : NULL;
    if (context && batch >= (size_t)team.size) { /* Whole inputs share out best. */
        call.end = batch - batch % team.size;
        halide_do_par_for(context, run_inputs, 0, team.size, (uint8_t *)&call);
        if (call.next > call.end) call.next = call.end;
    }
    call.end = batch;
    run_inputs(context, 0, (uint8_t *)&call);
    if (context) leave_team();
    return call.next < batch ? POLU_NO_MEMORY : POLU_OK;
}

const char *polu_error(int code) {
    static const char *const texts[] = {
        "no error", "a pointer is NULL, or threads is below 1",
        "this CPU is too old: it lacks AVX2", "out of memory"};
    return (size_t)code < COUNT(texts) ? texts[code] : "unknown code";
}

const char *polu_class_name(size_t index) { return index < COUNT(classes) ? classes[index] : NULL; }

const char *polu_instructions(void) { return variant < 0 ? NULL : variant_names[variant]; }

const char *polu_description(void) { return description; }
