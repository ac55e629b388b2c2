// What an operation is given. Only handler.cc knows XLA, so the operations can be tested without it.
#pragma once

#include <cstdint>
#include <functional>
#include <numeric>
#include <string_view>
#include <utility>
#include <vector>

// A dense, row-major array. The Python side has checked its shape and dtype.
struct Array {
    void* data;
    const int64_t* shape;
    int64_t rank;
    bool is_half;  // It holds the bits of bfloat16 weights.

    template <class T>
    T* as() const {
        return static_cast<T*>(data);
    }
    // How many vectors lie along the last axis.
    int64_t vectors() const { return std::accumulate(shape, shape + rank - 1, int64_t{1}, std::multiplies<>()); }
};

// Someone else's threads. A task may start late, or in the thread that schedules it.
struct Pool {
    int64_t threads;
    bool (*schedule)(void* context, void (*task)(void*));
    void* context;
};

struct Call {
    std::vector<Array> arguments, results;
    std::vector<std::pair<std::string_view, double>> numbers;
    Pool pool;

    double number(std::string_view name) const {
        for (const auto& [key, value] : numbers) {
            if (key == name) return value;
        }
        return 0;
    }
    int64_t integer(std::string_view name) const { return static_cast<int64_t>(number(name)); }
};

// The operations, compiled for one instruction set. `run` returns false for a name that it does not know.
struct VectorPath {
    const char* name;
    bool (*run)(std::string_view operation, const Call& call);
};

// Those that this processor can run, fastest first.
const std::vector<VectorPath>& vector_paths();
