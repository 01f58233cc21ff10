/* Runs the steps that program.h lists. It is compiled for the oldest CPU of its family. */
#include PLATFORM

#include "cpu.h"
#include "model.h"
#include "picture.h"
#include "team.h"

enum space { WEIGHTS, WORKSPACE, INPUT, OUTPUT };
struct place { enum space space; size_t offset; };
/* It sets bytes of the workspace or, if `byte` is negative, moves them. A size of 0 ends a list. */
struct chore { size_t offset, size; int byte; size_t source; };
struct step { int (*variants[2])(void **); int count; const struct place *places; const struct chore *chores; };

#include "program.h"

#define COUNT(array) (sizeof(array) / sizeof *(array))

static _Alignas(64) const unsigned char weights[] = {
#embed "weights.bin" suffix(,)
    0};
static const unsigned char description[] = {
#embed "description.bin" suffix(,)
    0};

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

static void load(void) {
    const int usable[] = USABLE_VARIANTS;
    while (variant + 1 < (int)COUNT(usable) && usable[variant + 1])
        if (variant++, is_asked_for(variant_names[variant])) break;
    moved_weights = move_weights(weights, sizeof weights);
}

/* This, polu_prepare and polu_step are for polu-export itself, and may change. */
POLU_API void polu_end(void) {
    end_team();
    give_back(moved_weights), moved_weights = NULL;
    for (size_t i = 0; i < COUNT(idle_workspaces); i++)
        give_back(atomic_exchange(&idle_workspaces[i], NULL));
}

static void do_chores(const struct chore *chore, char *workspace) {
    for (; chore->size; chore++)
        if (chore->byte < 0) __builtin_memmove(workspace + chore->offset, workspace + chore->source, chore->size);
        else __builtin_memset(workspace + chore->offset, chore->byte, chore->size);
}

POLU_API void polu_prepare(char *workspace) { do_chores(fills, workspace); }

/* With a probe, it can be repeated. */
static void run_step(const struct step *step, const uint32_t *probe, const void *input,
                     float *output, char *workspace, void *context) {
    const char *spaces[] = {moved_weights ? moved_weights : (const char *)weights, workspace, input, (const char *)output};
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

POLU_API void polu_step(int step, const uint32_t *probe, const void *input, float *output, char *space) {
    run_step(&steps[step], probe ? probe : no_probe, input, output, space, NULL);
}

static char *take_workspace(void) {
    char *found;
    for (size_t i = 0; i < COUNT(idle_workspaces); i++)
        if (idle_workspaces[i] && (found = atomic_exchange(&idle_workspaces[i], NULL))) return found;
    if ((found = take_pages(WORKSPACE_SIZE))) {
        __builtin_memset(found, 0, WORKSPACE_SIZE);
        polu_prepare(found);
    }
    return found;
}

static void leave_workspace(char *workspace) {
    for (size_t i = 0; i < COUNT(idle_workspaces); i++) {
        char *none = NULL;
        if (atomic_compare_exchange_strong(&idle_workspaces[i], &none, workspace)) return;
    }
    give_back(workspace);
}

/* Integers cannot hold NaN or infinity, and would make an ordinary answer of them. */
static int is_lost(const polu_input *input) {
    uint32_t bits, lost = 0;
    if (!IN_INTEGERS || sizeof *input != sizeof bits) return 0;
    for (size_t i = 0; i < POLU_INPUT_SIZE; i++) {
        __builtin_memcpy(&bits, input + i, sizeof bits);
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
            __builtin_memset(output, 0xff, POLU_OUTPUT_SIZE * sizeof *output); /* NaN */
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

#include "classify.h"

const char *polu_error(int code) {
    static const char *const texts[] = {
        "no error",
        "a pointer is NULL, or a size or threads is too small",
        "this CPU is too old: it lacks AVX2",
        "out of memory",
        "the network takes no pictures, or was exported without --mean and --std",
        "the picture is too thin to resize",
        "the network gives non-finite outputs (NaN or infinity)"};
    return (size_t)code < COUNT(texts) ? texts[code] : "unknown code";
}

const char *polu_class_name(size_t index) { return index < COUNT(classes) ? classes[index] : NULL; }

const char *polu_instructions(void) { return variant < 0 ? NULL : variant_names[variant]; }

const char *polu_description(void) { return (const char *)description; }

static int run_untyped(const void *input, float *output, size_t batch, int threads) {
    return polu_run(input, output, batch, threads);
}

const struct polu_model *OWN_MODEL(void) {
    static const struct polu_model model = {POLU_INPUT_SIZE, POLU_OUTPUT_SIZE, POLU_CLASS_COUNT,
                                            polu_classify, run_untyped, polu_class_name, polu_error};
    return &model;
}
