// Waking a thread takes as long as a small product, and a token needs hundreds of them. So a pool thread that has
// helped with one job stays a moment to look for the next. The caller never waits for a helper to arrive: it does
// whatever tasks are left, so a busy pool costs only speed.
#include "threads.h"

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <memory>
#include <new>
#include <thread>

namespace {

using Clock = std::chrono::steady_clock;
using std::chrono::microseconds;

constexpr int kMostThreads = 64;
constexpr int64_t kCostPerThread = 1 << 17;  // Less is done before a second thread could fetch the inputs.
constexpr microseconds kSpin{20};            // After this, a waiting thread offers its core to others.
constexpr microseconds kLinger{200};         // After this, a helper returns to the pool, and a caller sleeps.
constexpr std::align_val_t kCacheLine{64};

}  // namespace

struct Job {
    struct alignas(64) Share {
        std::atomic<int64_t> next;
        int64_t end;
    };
    Worker worker;
    const void* context;
    size_t scratch_floats;
    int threads;
    std::atomic<int> joined;
    Share shares[kMostThreads];
};

bool Tasks::next(int64_t& task) {
    for (; finished_shares_ < job_.threads; ++finished_shares_) {
        Job::Share& share = job_.shares[(share_ + finished_shares_) % job_.threads];
        task = share.next.fetch_add(1, std::memory_order_relaxed);
        if (task < share.end) return true;
    }
    return false;
}

namespace {

// Where a caller posts its job. There are several, as XLA runs independent operations and devices at once.
struct alignas(64) Board {
    std::atomic<bool> is_taken{false};
    std::atomic<Job*> job{nullptr};
    std::atomic<int> visitors{0};  // The job must outlive them.
};

Board boards[4];
std::atomic<int> helpers{0};  // Scheduled or running.

// XLA's pool has a thread for each virtual device, even where there are fewer cores.
int usable_cores() {
#if defined(__linux__)
    cpu_set_t allowed;
    if (sched_getaffinity(0, sizeof allowed, &allowed) == 0) return CPU_COUNT(&allowed);
#endif
    return std::max(1, static_cast<int>(std::thread::hardware_concurrency()));
}

// Null if there is no memory for it.
float* scratch_of_thread(size_t floats) {
    struct Free {
        void operator()(float* memory) const { operator delete(memory, kCacheLine); }
    };
    thread_local std::unique_ptr<float, Free> memory;
    thread_local size_t capacity = 0;
    if (!memory || floats > capacity) {
        memory.reset(static_cast<float*>(operator new(floats * sizeof(float), kCacheLine, std::nothrow)));
        capacity = floats;
    }
    return memory.get();
}

void wait_a_little(Clock::duration waited) {
    if (waited > kSpin) return std::this_thread::yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
}

bool help_at(Board& board) {
    if (!board.job.load(std::memory_order_relaxed)) return false;
    bool has_helped = false;
    ++board.visitors;
    if (Job* job = board.job.load()) {
        const int share = job->joined++;
        if (share + 1 >= job->threads) board.job = nullptr;
        float* scratch = share < job->threads ? scratch_of_thread(job->scratch_floats) : nullptr;
        if (scratch) {
            Tasks tasks(*job, share);
            job->worker(job->context, tasks, scratch);
            has_helped = true;
        }
    }
    --board.visitors;
    return has_helped;
}

void help(void*) {
    for (auto last_job = Clock::now(), now = last_job; now - last_job < kLinger; now = Clock::now()) {
        wait_a_little(now - last_job);
        for (Board& board : boards) {
            if (help_at(board)) last_job = Clock::now();
        }
    }
    --helpers;
}

Board* post(Job& job, const Pool& pool) {
    for (Board& board : boards) {
        if (board.is_taken.exchange(true)) continue;
        board.job = &job;
        for (int missing = job.threads - 1 - helpers; missing > 0; --missing) {
            ++helpers;
            if (!pool.schedule(pool.context, help)) --helpers;
        }
        return &board;
    }
    return nullptr;
}

void take_down(Board& board) {
    board.job = nullptr;
    for (const auto start = Clock::now(); board.visitors > 0;) {
        const auto waited = Clock::now() - start;
        waited > kLinger ? std::this_thread::sleep_for(kSpin) : wait_a_little(waited);
    }
    board.is_taken = false;
}

}  // namespace

void share_tasks(const Pool& pool, int64_t tasks, int64_t cost, size_t scratch_floats, Worker worker,
                 const void* context) {
    static const int64_t cores = std::min(usable_cores(), kMostThreads);
    float* scratch = scratch_of_thread(scratch_floats);
    if (!scratch) throw std::bad_alloc();
    Job job;
    job.worker = worker;
    job.context = context;
    job.scratch_floats = scratch_floats;
    job.threads = static_cast<int>(std::max<int64_t>(1, std::min({pool.threads, cores, tasks, cost / kCostPerThread})));
    job.joined.store(1, std::memory_order_relaxed);
    for (int i = 0; i < job.threads; ++i) {
        job.shares[i].next.store(tasks * i / job.threads, std::memory_order_relaxed);
        job.shares[i].end = tasks * (i + 1) / job.threads;
    }
    Board* board = job.threads > 1 ? post(job, pool) : nullptr;
    Tasks own(job, 0);
    worker(context, own, scratch);
    if (board) take_down(*board);
}
