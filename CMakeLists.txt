cmake_minimum_required(VERSION 3.25)
project(pyshard LANGUAGES CXX)

option(PYSHARD_WERROR "Treat compiler warnings as errors" OFF)
set(PYSHARD_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_COMPILE_WARNING_AS_ERROR ${PYSHARD_WERROR})
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wshadow;-Wno-unknown-pragmas>")
if(PYSHARD_SANITIZE)
  add_compile_options(-fsanitize=${PYSHARD_SANITIZE} -fno-sanitize-recover=all -O1 -g1)
  add_link_options(-fsanitize=${PYSHARD_SANITIZE})
endif()

find_package(Threads REQUIRED)
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

include(cmake/EnableCuda.cmake)
include(cmake/Nvrtc.cmake)

add_library(engine OBJECT
  csrc/core/block.cpp
  csrc/cpu/file_io.cpp
  csrc/cpu/kernels.cpp
  csrc/cpu/kernels_portable.cpp
  csrc/cpu/memory.cpp
  csrc/cpu/move.cpp
  csrc/cpu/threads.cpp
  csrc/dispatch.cpp)
target_include_directories(engine PUBLIC csrc)
target_link_libraries(engine PUBLIC Threads::Threads ${CMAKE_DL_LIBS})
# Otherwise a loop with a square root, a comparison or a sum in it is not vectorized.
target_compile_options(engine PRIVATE -fno-math-errno -fno-trapping-math -fopenmp-simd)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_sources(engine PRIVATE csrc/cpu/kernels_avx2.cpp csrc/cpu/kernels_avx512.cpp)
  target_compile_definitions(engine PRIVATE PYSHARD_X86)
  set_source_files_properties(csrc/cpu/kernels_avx2.cpp PROPERTIES
    COMPILE_OPTIONS "-mavx2;-mfma;-mf16c")
  set_source_files_properties(csrc/cpu/kernels_avx512.cpp PROPERTIES
    COMPILE_OPTIONS "-mavx2;-mfma;-mf16c;-mavx512f;-mavx512bw;-mavx512vl")
endif()

add_library(bindings OBJECT
  csrc/bindings/arguments.cpp
  csrc/bindings/file_io.cpp
  csrc/bindings/module.cpp
  csrc/bindings/move.cpp
  csrc/bindings/ops.cpp
  csrc/bindings/view.cpp)
target_link_libraries(bindings PUBLIC engine pybind11::module)

set(kernel_sources
  csrc/cuda/centres.cu
  csrc/cuda/logits.cu
  csrc/cuda/move.cu
  csrc/cuda/sample_ops.cu
  csrc/cuda/sampling.cu
  csrc/cuda/update.cu)
set(cuda_sources ${kernel_sources} csrc/cuda/runtime.cu)

if(with_cuda)
  pybind11_add_module(_C NO_EXTRAS ${cuda_sources})
elseif(with_nvrtc)
  add_nvrtc_extension(_C "${no_cuda_reason}")
else()
  pybind11_add_module(_C NO_EXTRAS csrc/cuda/stub.cpp)
  target_compile_definitions(_C PRIVATE "PYSHARD_NO_CUDA_REASON=\"${no_cuda_reason}\"")
endif()
target_link_libraries(_C PRIVATE engine bindings)
if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
  # Keeps our copy of the CUDA runtime apart from the one that torch loads.
  target_link_options(_C PRIVATE "LINKER:--exclude-libs,ALL")
endif()
install(TARGETS _C LIBRARY DESTINATION pyshard)

option(PYSHARD_STANDIN "Also build the tests' stand-in for a GPU, which is never installed" OFF)
if(PYSHARD_STANDIN)
  add_subdirectory(tests/standin standin)
endif()

option(PYSHARD_NVRTC_TESTS "Also build what tests/nvrtc needs, which is never installed" OFF)
if(PYSHARD_NVRTC_TESTS)
  add_subdirectory(tests/nvrtc nvrtc)
endif()
