/* Memory in WebAssembly. The module imports nothing, and has one thread. */
#include <stddef.h>
#include <stdint.h>

#define POLU_API
#define EXPORT(name) __attribute__((export_name(#name))) name

enum { PAGE = 64 << 10 };
extern char __heap_base[];
static uint64_t first_free;

/* Memory is a stack: giving back a block also gives back those that were taken after it. */
void *EXPORT(take_memory)(size_t size) {
    uint64_t start = ((first_free ? first_free : (uintptr_t)__heap_base) + 63) / 64 * 64;
    uint64_t needed = (start + size) / PAGE + 1, held = __builtin_wasm_memory_size(0);
    if (needed > held && __builtin_wasm_memory_grow(0, needed - held) == (size_t)-1) return NULL;
    first_free = start + size;
    return (void *)(uintptr_t)start;
}

void EXPORT(give_back)(void *memory) {
    if (memory) first_free = (uintptr_t)memory;
}

#define take_pages take_memory
#define move_weights(weights, size) NULL
#define is_asked_for(variant) 0

static void load(void), leave_workspace(char *);
static char *take_workspace(void);

/* The host calls this first. The workspace is kept, so it must lie below all other blocks. */
int EXPORT(start)(void) {
    load();
    char *workspace = take_workspace();
    leave_workspace(workspace);
    return workspace != NULL;
}

/* RGBA becomes RGB in place, on white where it is transparent. */
void EXPORT(drop_alpha)(uint8_t *pixels, size_t count) {
    for (size_t i = 0; i < count; i++) {
        uint8_t *from = pixels + 4 * i, *to = pixels + 3 * i, alpha = from[3];
        if (alpha == 255) {
            __builtin_memmove(to, from, 4);
            continue;
        }
        for (int c = 0; c < 3; c++) to[c] = (from[c] * alpha + 255 * (255 - alpha) + 127) / 255;
    }
}

typedef int thread;
#define this_process() 1
#define usable_cores() 1
#define nanoseconds() 0
#define start_thread(started, member, stack) 0
#define join_thread(started)
#define give_way()
#define make_bed()
#define lock_bed()
#define unlock_bed()
#define wait_for_bell()
#define ring_bell()
