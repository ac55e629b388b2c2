// Runs one operation on one vector path, without XLA, so that it can be sanitised or emulated.
//
// With no arguments it lists the paths. `driver PATH OPERATION NAME VALUE...` reads the arguments and then the results'
// first contents from standard input, and writes the results to standard output.
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <thread>

#include "call.h"

namespace {

std::deque<std::vector<int64_t>> shapes;
std::deque<std::vector<char>> contents;  // Each has its exact size, so the sanitiser sees any overrun.
std::vector<std::thread> threads;

void read_bytes(void* to, size_t size) {
    if (size && std::fread(to, size, 1, stdin) != 1) std::abort();
}

int64_t read_integer() {
    int64_t value = 0;
    read_bytes(&value, sizeof value);
    return value;
}

std::vector<Array> read_arrays() {
    std::vector<Array> arrays(read_integer());
    for (Array& array : arrays) {
        auto& shape = shapes.emplace_back(read_integer());
        read_bytes(shape.data(), shape.size() * sizeof(int64_t));
        const bool is_half = read_integer();
        auto& bytes = contents.emplace_back(read_integer());
        read_bytes(bytes.data(), bytes.size());
        array = {bytes.data(), shape.data(), static_cast<int64_t>(shape.size()), is_half};
    }
    return arrays;
}

bool schedule(void*, void (*task)(void*)) {
    threads.emplace_back(task, nullptr);
    return true;
}

}  // namespace

int main(int count, char** words) {
    for (const VectorPath& path : vector_paths()) {
        if (count == 1) std::puts(path.name);
        if (count < 3 || path.name != std::string_view(words[1])) continue;
        Call call{read_arrays(), read_arrays(), {}, {4, schedule, nullptr}};
        for (int i = 3; i + 1 < count; i += 2) call.numbers.emplace_back(words[i], std::atof(words[i + 1]));
        const bool is_known = path.run(words[2], call);
        for (std::thread& thread : threads) thread.join();
        for (size_t i = call.arguments.size(); i < contents.size(); ++i) {
            std::fwrite(contents[i].data(), 1, contents[i].size(), stdout);
        }
        return is_known ? 0 : 1;
    }
    return count == 1 ? 0 : 1;
}
