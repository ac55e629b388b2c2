# llama-server with the least compiling that serves for tests. Only the arithmetic is optimised, so do not time it.
cmake_minimum_required(VERSION 3.16)
project(llama_server_for_tests C CXX)

foreach(option LLAMA_BUILD_COMMON LLAMA_BUILD_TOOLS LLAMA_BUILD_SERVER)
    set(${option} ON CACHE BOOL "")
endforeach()
# With LLAMA_USE_PREBUILT_UI, the build would download a web app.
foreach(option BUILD_SHARED_LIBS LLAMA_USE_PREBUILT_UI LLAMA_OPENSSL LLAMA_ALL_WARNINGS GGML_OPENMP GGML_CPU_REPACK)
    set(${option} OFF CACHE BOOL "")
endforeach()
set(CMAKE_C_FLAGS_RELEASE "-O0 -DNDEBUG")
set(CMAKE_CXX_FLAGS_RELEASE "-O0 -DNDEBUG")

add_subdirectory(${LLAMA_SOURCE} llama.cpp)
target_compile_options(ggml-cpu PRIVATE -O2)
target_compile_options(ggml-base PRIVATE -O1)
foreach(library llama llama-common mtmd server-context)
    target_precompile_headers(${library} PRIVATE
        <algorithm> <filesystem> <functional> <map> <memory> <regex> <set> <sstream> <string> <unordered_map> <vector>)
endforeach()
