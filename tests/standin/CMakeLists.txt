# Everything here lands in the build folder's standin/, and nothing is installed.

# The state of the devices, and the scheduler of a kernel's threads. It tells the sanitizers what
# a kernel's threads do, so they must not look at the scheduler itself.
add_library(standin SHARED device.cpp grid.cpp)
target_compile_options(standin PRIVATE -fno-sanitize=all -O2)
target_link_libraries(standin PRIVATE Threads::Threads)
set_target_properties(standin PROPERTIES CXX_VISIBILITY_PRESET default)

# The extension again, with its .cu files compiled as C++ against our cuda_runtime.h.
list(TRANSFORM cuda_sources PREPEND "${PROJECT_SOURCE_DIR}/")
set_source_files_properties(${cuda_sources} PROPERTIES LANGUAGE CXX)
pybind11_add_module(standin_extension NO_EXTRAS ${cuda_sources})
set_target_properties(standin_extension PROPERTIES OUTPUT_NAME _C)
target_include_directories(standin_extension BEFORE PRIVATE .)
target_link_libraries(standin_extension PRIVATE engine bindings standin)
target_compile_options(standin_extension PRIVATE
  -O1 -fno-strict-aliasing -fsanitize=alignment -fno-sanitize-recover=alignment)
target_link_options(standin_extension PRIVATE -fsanitize=alignment)
if(NOT PYSHARD_SANITIZE)
  # GCC then calls a function of device.cpp for each load and store.
  target_compile_options(standin_extension PRIVATE
    -fsanitize=kernel-address --param=asan-instrumentation-with-call-threshold=0
    --param=asan-stack=0 --param=asan-globals=0)
endif()

# Kernels with known faults, to show that the stand-in finds them.
add_library(faulty_kernels SHARED faulty_kernels.cpp)
target_include_directories(faulty_kernels PRIVATE .)
target_link_libraries(faulty_kernels PRIVATE standin)
set_target_properties(faulty_kernels PROPERTIES CXX_VISIBILITY_PRESET default)
target_compile_options(faulty_kernels PRIVATE $<TARGET_PROPERTY:standin_extension,COMPILE_OPTIONS>)
target_link_options(faulty_kernels PRIVATE -fsanitize=alignment)

execute_process(
  COMMAND ${Python_EXECUTABLE} -c "import importlib.util as u; print(u.find_spec('torch').origin)"
  OUTPUT_VARIABLE torch_init OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
cmake_path(GET torch_init PARENT_PATH torch)
add_library(torch_devices SHARED torch_devices.cpp)
target_include_directories(torch_devices SYSTEM PRIVATE ${torch}/include)
target_link_directories(torch_devices PRIVATE ${torch}/lib)
target_link_libraries(torch_devices PRIVATE standin torch_cpu c10)
target_compile_options(torch_devices PRIVATE -fno-sanitize=all -O1 -g0)
set_target_properties(torch_devices PROPERTIES CXX_STANDARD 20 CXX_VISIBILITY_PRESET default)
