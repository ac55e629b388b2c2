// Shares an operation's tasks between the calling thread and the pool's.
#pragma once

#include <cstddef>

#include "call.h"

struct Job;

// One thread's view of the tasks. It gets a run of consecutive ones first, and then what the others have left.
class Tasks {
public:
    Tasks(Job& job, int share) : job_(job), share_(share) {}
    bool next(int64_t& task);

private:
    Job& job_;
    int share_, finished_shares_ = 0;
};

using Worker = void (*)(const void* context, Tasks& tasks, float* scratch);

void share_tasks(const Pool& pool, int64_t tasks, int64_t cost, size_t scratch_floats, Worker worker,
                 const void* context);

// Calls `work(tasks, scratch)` in one or more threads, and returns when all tasks are done. `cost` is about the number
// of multiplications in all. Each thread has its own `scratch`, aligned for vectors.
template <class Work>
void in_parallel(const Pool& pool, int64_t tasks, int64_t cost, size_t scratch_floats, const Work& work) {
    const Worker worker = [](const void* context, Tasks& own, float* scratch) {
        (*static_cast<const Work*>(context))(own, scratch);
    };
    share_tasks(pool, tasks, cost, scratch_floats, worker, &work);
}
