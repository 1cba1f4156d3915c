// A team of threads that stays together for a whole forward pass. team.c says how its threads wait.
#pragma once

struct team;

// Does task number `task` of a job.
typedef void task_function(const void *job, long task);

// Calls `work` on this thread, while up to `threads - 1` others stand by for its `parallel_for`s. Returns its result.
long run_with_team(long threads, long (*work)(struct team *team, const void *arguments), const void *arguments);

// Does tasks 0 to `tasks - 1`, and returns when all are done. A thread mostly takes neighbouring tasks, in order.
void parallel_for(struct team *team, long tasks, task_function *function, const void *job);
