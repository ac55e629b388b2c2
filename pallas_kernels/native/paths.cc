// Chooses among the copies of operations.cc that build.py compiles.
#include "call.h"

bool run_avx512(std::string_view, const Call&);
bool run_avx2(std::string_view, const Call&);
bool run_neon(std::string_view, const Call&);
bool run_portable(std::string_view, const Call&);

const std::vector<VectorPath>& vector_paths() {
    static const std::vector<VectorPath> paths = [] {
        std::vector<VectorPath> found;
#if defined(__x86_64__)
        const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
        if (has_avx2 && __builtin_cpu_supports("avx512f")) found.push_back({"avx512", run_avx512});
        if (has_avx2) found.push_back({"avx2", run_avx2});
#endif
#if defined(__aarch64__)
        found.push_back({"neon", run_neon});
#else
        found.push_back({"portable", run_portable});
#endif
        return found;
    }();
    return paths;
}
