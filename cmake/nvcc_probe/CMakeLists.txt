cmake_minimum_required(VERSION 3.25)
project(nvcc_probe LANGUAGES CUDA CXX)

set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
add_executable(probe probe.cu)
set_target_properties(probe PROPERTIES LINKER_LANGUAGE CXX)
