// Shares jobs among threads, without barriers.
//
// A forward pass is hundreds of small jobs. With a barrier after each, a thread that has lost its core to another
// process holds all the others up, hundreds of times in a step. Here each thread is dealt a range of tasks, and
// steals from the others' ranges when its own is done. So the leader only ever waits for a task that has been begun.
//
// If it still waits so much that it would be faster alone, it tells the engine to use one thread for a while.
//
// The threads are OpenMP's, which torch uses too. A second pool would compete with torch's for the cores.
#include "team.h"

#include <omp.h>
#include <sched.h>
#include <stdatomic.h>
#include <time.h>

#include "vector.h"

enum {
    SPINS_BETWEEN_CHECKS = 256,
    PATIENCE_NS = 100000,  // how long the leader spins before it sleeps
    NAP_NS = 20000,
    REVIEW_NS = 40000000,  // The leader reviews its team after this much work with it.
    ALONE_NS = 400000000,  // how long it then advises working alone, if the team has held it up
};

// The time that this thread has led teams since the last review, and how much of that it had a core and was awake.
static _Thread_local long led_ns, ran_ns, alone_until;

struct member {
    // The tasks that nobody has begun: the first in the low half, and the end in the high half.
    _Alignas(CACHE_LINE) _Atomic uint64_t range;
    _Alignas(CACHE_LINE) _Atomic long finished;  // the tasks that this thread has done, over all jobs
};

struct team {
    long size;
    struct member *members;
    task_function *function;
    const void *job;
    long dealt;  // the tasks of all jobs so far
    _Alignas(CACHE_LINE) _Atomic long dismissed;
    _Atomic long departed;
};

static void pause_briefly(void) {
#ifdef X86
    _mm_pause();
#endif
}

static long read_clock(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec * 1000000000L + now.tv_nsec;
}

static long nanoseconds(void) { return read_clock(CLOCK_MONOTONIC); }

// Returns a task of that member's range, or -1. The owner takes from the front, and a thief from the back.
static long claim(struct member *member, int is_owner) {
    uint64_t range = atomic_load(&member->range);
    while (1) {
        uint32_t first = range, end = range >> 32;
        if (first >= end) return -1;
        uint64_t rest = is_owner ? range + 1 : range - (1ULL << 32);
        if (atomic_compare_exchange_weak(&member->range, &range, rest)) return is_owner ? first : end - 1;
    }
}

// The job is read only after a task is claimed. The leader cannot replace it until that task is counted as finished.
static void do_tasks(struct team *team, long thread) {
    long done = 0;
    for (long step = 0; step < team->size; step++) {
        struct member *member = &team->members[(thread + step) % team->size];
        for (long task; (task = claim(member, step == 0)) >= 0; done++) team->function(team->job, task);
    }
    atomic_fetch_add(&team->members[thread].finished, done);
}

static int all_finished(struct team *team) {
    long finished = 0;
    for (long thread = 0; thread < team->size; thread++) finished += atomic_load(&team->members[thread].finished);
    return finished == team->dealt;
}

static int all_departed(struct team *team) { return atomic_load(&team->departed) == team->size - 1; }

// A long wait means that another process has a helper's core. Sleeping lets the kernel move that helper to this one.
static void wait_until(int (*condition)(struct team *), struct team *team) {
    long deadline = 0;
    for (long spins = 1; !condition(team); spins++) {
        pause_briefly();
        if (spins % SPINS_BETWEEN_CHECKS) continue;
        if (!deadline) deadline = nanoseconds() + PATIENCE_NS;
        if (nanoseconds() > deadline) nanosleep(&(struct timespec){.tv_nsec = NAP_NS}, NULL);
    }
}

static void help(struct team *team, long thread) {
    for (long spins = 1; !atomic_load(&team->dismissed); spins++) {
        uint64_t range = atomic_load(&team->members[thread].range);
        if ((uint32_t)range < range >> 32) {
            do_tasks(team, thread);
            spins = 0;
        } else if (spins % SPINS_BETWEEN_CHECKS) {
            pause_briefly();
        } else {
            sched_yield();  // The leader may be waiting for this very core.
        }
    }
    atomic_fetch_add(&team->departed, 1);
}

void parallel_for(struct team *team, long tasks, task_function *function, const void *job) {
    if (tasks == 1 || team->size == 1) {
        for (long task = 0; task < tasks; task++) function(job, task);
        return;
    }
    team->function = function;
    team->job = job;
    team->dealt += tasks;
    for (long thread = team->size - 1; thread >= 0; thread--) {
        uint64_t first = CEIL(tasks * thread, team->size);
        uint64_t end = CEIL(tasks * (thread + 1), team->size);
        atomic_store(&team->members[thread].range, end << 32 | first);
    }
    do_tasks(team, 0);
    wait_until(all_finished, team);
}

// Compares the team's wall time with an estimate for one thread: 5/8 * threads * the time that the leader ran. The 5/8
// is because a team is limited by memory, and its leader spins part of the time.
static void review_team(long threads, long start, long cpu_start) {
    long now = nanoseconds();
    led_ns += now - start;
    ran_ns += read_clock(CLOCK_THREAD_CPUTIME_ID) - cpu_start;
    if (led_ns < REVIEW_NS) return;
    if (5 * threads * ran_ns < 8 * led_ns) alone_until = now + ALONE_NS;
    led_ns = ran_ns = 0;
}

// These two are entry points for Python.
long is_faster_alone(void) { return nanoseconds() < alone_until; }

void set_threads(long threads) { omp_set_num_threads(threads); }

long run_with_team(long threads, long (*work)(struct team *, const void *), const void *arguments) {
    if (threads == 1) return work(&(struct team){.size = 1}, arguments);
    long start = nanoseconds(), cpu_start = read_clock(CLOCK_THREAD_CPUTIME_ID);
    struct member members[threads];
    for (long thread = 0; thread < threads; thread++) members[thread] = (struct member){0};
    struct team team = {.members = members};
    long result = 0;
#pragma omp parallel num_threads(threads)
    if (omp_get_thread_num() == 0) {
        team.size = omp_get_num_threads();
        result = work(&team, arguments);
        atomic_store(&team.dismissed, 1);
        wait_until(all_departed, &team);
    } else {
        help(&team, omp_get_thread_num());
    }
    review_team(threads, start, cpu_start);
    return result;
}
