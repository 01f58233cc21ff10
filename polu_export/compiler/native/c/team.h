/* The threads that share a loop.
 *
 * Halide's own pool sleeps between layers and does not survive fork. Here one caller at a time
 * leads the team, and any other works alone. Each thread starts on its own part of a loop, so that
 * its rows stay in its cache from layer to layer, and then takes from the others. The leader can
 * therefore finish every loop by itself, and never waits for a thread that has not started.
 */
#include <stdatomic.h>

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
    _Alignas(64) atomic_int sleepers;
    int process, started;
    thread members[MOST_THREADS];
} team;

/* The leader's process, or 0. A forked child finds its parent's number here and in `team`. */
static _Alignas(64) atomic_int leader;

static void relax(unsigned turn) {
    if (turn % 256 == 255) give_way();
    spin();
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

static void serve(int member) {
    unsigned seen = 0;
    long long busy = nanoseconds();
    for (unsigned turn = 0; !team.stopping; turn++) {
        int wanted = member < team.size;
        if (wanted && team.loops != seen) {
            seen = team.loops;
            take_part(member);
            busy = nanoseconds();
        } else if (turn % 64 || (wanted && leader) || nanoseconds() - busy < SPIN_NANOSECONDS) {
            relax(turn);
        } else {
            lock_bed();
            team.sleepers++;
            while (!team.stopping && !(leader && member < team.size)) wait_for_bell();
            team.sleepers--;
            unlock_bed();
            busy = nanoseconds();
        }
    }
}

static void wake_team(void) {
    lock_bed();
    ring_bell();
    unlock_bed();
}

/* False if another caller leads. The team may be smaller than asked, down to the leader alone. */
static int lead_team(int size) {
    int process = this_process(), before = leader;
    if (before == process || !atomic_compare_exchange_strong(&leader, &before, process)) return 0;
    if (team.process != process) { /* It has none of the threads yet. */
        __builtin_memset(&team, 0, sizeof team);
        team.process = process;
        make_bed();
    }
    if (size > MOST_THREADS) size = MOST_THREADS;
    if (size > team.started + 1 && size > usable_cores()) size = usable_cores();
    for (int next = team.started + 1; next < size; team.started = next++)
        if (!start_thread(&team.members[next], next, STACK_BYTES)) break;
    team.size = size > team.started ? team.started + 1 : size;
    if (team.sleepers) wake_team();
    return 1;
}

static void leave_team(void) { leader = 0; }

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

static void end_team(void) {
    if (team.process != this_process()) return;
    team.stopping = 1;
    wake_team();
    for (int i = 1; i <= team.started; i++) join_thread(team.members[i]);
    team.process = 0;
}
