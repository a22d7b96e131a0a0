# Finds an nvcc that works, and enables the CUDA language with it. Include this after
# find_package(Python) and before the first target. It sets:
#
#   with_cuda        whether CUDA is enabled
#   no_cuda_reason   if not, a short phrase that says why, safe inside a C string literal
#   with_nvrtc       whether NVRTC is to compile the kernels instead, at run time
#
# Each configure step searches again, so a reused build directory follows the machine's toolkits.

set(PYSHARD_CUDA AUTO CACHE STRING
  "The CUDA kernels: ON for nvcc, NVRTC, AUTO for nvcc if it is found and NVRTC if not, or OFF")
set(PYSHARD_CUDA_FOLDERS "/usr/local/cuda;/opt/cuda;/usr/local/cuda-*" CACHE STRING
  "Where the system's CUDA toolkits may be; a pattern's matches are tried newest first")
set(oldest_nvcc 12.0)
set(oldest_architecture 70)  # For __grid_constant__.

# Sets `candidates`, best first, and `nvcc_arguments`, which the user gave with the compiler's name.
# A compiler that the user chose is the only candidate: another would be a surprise.
function(list_nvcc_candidates)
  set(candidates "")
  set(nvcc_arguments "${CMAKE_CUDA_COMPILER}")
  if(NOT nvcc_arguments AND EXISTS "$ENV{CUDACXX}")
    set(nvcc_arguments "$ENV{CUDACXX}")  # The path may have spaces in it.
  elseif(NOT nvcc_arguments)
    separate_arguments(nvcc_arguments NATIVE_COMMAND "$ENV{CUDACXX}")
  endif()
  if(nvcc_arguments)
    list(POP_FRONT nvcc_arguments candidates)
    find_program(on_path "${candidates}" PATHS ENV PATH NO_DEFAULT_PATH NO_CACHE)
    if(on_path)
      set(candidates "${on_path}")
    endif()
    return(PROPAGATE candidates nvcc_arguments)
  endif()

  # These often name a folder with only the runtime in it, which is no choice of compiler.
  foreach(root IN ITEMS
      "${CUDAToolkit_ROOT}" "$ENV{CUDA_HOME}" "$ENV{CUDA_PATH}" "$ENV{CUDAToolkit_ROOT}")
    if(root AND EXISTS "${root}/bin/nvcc")
      cmake_path(ABSOLUTE_PATH root NORMALIZE)
      cmake_path(APPEND root bin nvcc OUTPUT_VARIABLE candidates)
      return(PROPAGATE candidates nvcc_arguments)
    endif()
  endforeach()

  cmake_path(CONVERT "$ENV{PATH}" TO_CMAKE_PATH_LIST folders)
  if(NOT "$ENV{CONDA_PREFIX}" STREQUAL "")
    list(APPEND folders "$ENV{CONDA_PREFIX}/bin")
  endif()
  set(patterns ${PYSHARD_CUDA_FOLDERS})
  # NVIDIA's wheels. Even in pip's isolated build, this is the environment being installed into.
  if(Python_SITEARCH)
    list(APPEND patterns "${Python_SITEARCH}/nvidia/cu[0-9]*")
  endif()
  # Other installers build with an interpreter of their own.
  if(NOT "$ENV{VIRTUAL_ENV}" STREQUAL "")
    list(APPEND patterns "$ENV{VIRTUAL_ENV}/lib/python*/site-packages/nvidia/cu[0-9]*")
  endif()
  foreach(pattern IN LISTS patterns)
    file(GLOB roots "${pattern}")
    list(SORT roots COMPARE NATURAL ORDER DESCENDING)
    list(TRANSFORM roots APPEND /bin)
    list(APPEND folders ${roots})
  endforeach()

  set(seen "")
  foreach(folder IN LISTS folders)
    if(IS_ABSOLUTE "${folder}" AND EXISTS "${folder}/nvcc")
      file(REAL_PATH "${folder}/nvcc" real_path)
      if(NOT real_path IN_LIST seen)
        list(APPEND seen "${real_path}")
        list(APPEND candidates "${folder}/nvcc")
      endif()
    endif()
  endforeach()
  return(PROPAGATE candidates nvcc_arguments)
endfunction()

# Sets `architectures`. Machine code also runs on the later members of its major architecture, so
# the lowest of each covers every card that the toolkit knows. PTX, which only a driver as new as
# the toolkit can compile, is for the cards that came after it.
function(list_major_architectures nvcc)
  execute_process(COMMAND "${nvcc}" --list-gpu-code OUTPUT_VARIABLE listing ERROR_QUIET)
  string(REGEX MATCHALL "[0-9]+" supported "${listing}")
  list(SORT supported COMPARE NATURAL)
  set(architectures "")
  set(last_major 0)
  foreach(architecture IN LISTS supported)
    math(EXPR major "${architecture} / 10")
    if(architecture GREATER_EQUAL oldest_architecture AND major GREATER last_major)
      list(APPEND architectures ${architecture}-real)
      set(last_major ${major})
    endif()
  endforeach()
  string(REGEX REPLACE "-real$" "" architectures "${architectures}")
  return(PROPAGATE architectures)
endfunction()

# Sets `flags`: the user's, and what this nvcc needs.
function(choose_nvcc_flags nvcc)
  set(flags "$ENV{CUDAFLAGS}")
  if(DEFINED CMAKE_CUDA_FLAGS)
    set(flags "${CMAKE_CUDA_FLAGS}")
  endif()
  # From 12.8 nvcc warns about sm_70, which would stop a build whose warnings are errors.
  list(JOIN nvcc_arguments " " arguments)
  string(APPEND flags " ${arguments} -Wno-deprecated-gpu-targets")
  # Some of NVIDIA's wheels keep the runtime in lib, though their nvcc looks in lib64.
  get_filename_component(root "${nvcc}/../.." ABSOLUTE)
  if(EXISTS "${root}/lib/libcudart_static.a" AND NOT EXISTS "${root}/lib64")
    string(APPEND flags " \"-L${root}/lib\"")
  endif()
  return(PROPAGATE flags)
endfunction()

# Sets `hosts`, the host compilers to try. Our own C++ compiler comes before nvcc's default,
# since it links the kernels.
function(list_host_compilers)
  if(NOT "$ENV{CUDAHOSTCXX}" STREQUAL "")
    set(hosts "$ENV{CUDAHOSTCXX}")
  elseif(CMAKE_CUDA_HOST_COMPILER)
    set(hosts "${CMAKE_CUDA_HOST_COMPILER}")
  elseif(DEFINED ENV{NVCC_CCBIN} OR
      "${flags} $ENV{NVCC_PREPEND_FLAGS} $ENV{NVCC_APPEND_FLAGS}" MATCHES "-ccbin|-compiler-bindir")
    set(hosts default)
  else()
    set(hosts "${CMAKE_CXX_COMPILER}" default)
  endif()
  return(PROPAGATE hosts)
endfunction()

# Sets `log` to the output of a failed build of nvcc_probe/, or to nothing. The probe runs in
# another process because a failure in enable_language or try_compile's project ends this one.
function(build_nvcc_probe nvcc host flags architectures)
  set(folder "${CMAKE_BINARY_DIR}/CMakeFiles/nvcc_probe")
  set(options "")
  if(NOT host STREQUAL "default")
    list(APPEND options "-DCMAKE_CUDA_HOST_COMPILER=${host}")
  endif()
  if(CMAKE_TOOLCHAIN_FILE)
    list(APPEND options "-DCMAKE_TOOLCHAIN_FILE=${CMAKE_TOOLCHAIN_FILE}")
  endif()
  file(REMOVE_RECURSE "${folder}")
  execute_process(
    COMMAND "${CMAKE_COMMAND}" -S "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/nvcc_probe" -B "${folder}"
      -G "${CMAKE_GENERATOR}" "-DCMAKE_MAKE_PROGRAM=${CMAKE_MAKE_PROGRAM}"
      "-DCMAKE_CXX_COMPILER=${CMAKE_CXX_COMPILER};${CMAKE_CXX_COMPILER_ARG1}"
      "-DCMAKE_CUDA_COMPILER=${nvcc}" "-DCMAKE_CUDA_FLAGS=${flags}"
      "-DCMAKE_CUDA_ARCHITECTURES=${architectures}" ${options}
    RESULT_VARIABLE status OUTPUT_VARIABLE output ERROR_VARIABLE output)
  if(status EQUAL 0)
    execute_process(COMMAND "${CMAKE_COMMAND}" --build "${folder}"
      RESULT_VARIABLE status OUTPUT_VARIABLE output ERROR_VARIABLE output)
  endif()
  set(log "")
  if(NOT status EQUAL 0)
    set(log "Its test build ended with status ${status}:\n${output}")
  endif()
  return(PROPAGATE log)
endfunction()

# Sets `problem` and `log` if this nvcc cannot be used. Otherwise sets `problem` to nothing, and
# `host`, `flags` and `architectures` to what it works with.
function(try_nvcc nvcc)
  set(log "")
  execute_process(COMMAND "${nvcc}" --version OUTPUT_VARIABLE banner ERROR_QUIET)
  if(NOT banner MATCHES "release ([0-9]+\\.[0-9]+)")
    set(problem "no working nvcc is at ${nvcc}")
    return(PROPAGATE problem log)
  endif()
  set(version ${CMAKE_MATCH_1})
  if(version VERSION_LESS oldest_nvcc)
    set(problem "nvcc ${version} is older than ${oldest_nvcc}")
    return(PROPAGATE problem log)
  endif()

  if(NOT "${CMAKE_CUDA_ARCHITECTURES}" STREQUAL "")
    set(architectures "${CMAKE_CUDA_ARCHITECTURES}")
    set(probed "${architectures}")
  elseif(NOT "$ENV{CUDAARCHS}" STREQUAL "")
    set(architectures "$ENV{CUDAARCHS}")
    set(probed "${architectures}")
  else()
    list_major_architectures("${nvcc}")
    # nvcc has vouched for these, so one is test enough.
    string(REGEX REPLACE ";.*" "" probed "${architectures}")
  endif()
  message(STATUS "CUDA ${version} architectures: ${architectures}")
  choose_nvcc_flags("${nvcc}")
  list_host_compilers()

  set(problem "")
  foreach(host IN LISTS hosts)
    string(SHA1 setup "${nvcc} ${banner} ${host} ${flags} ${architectures}")
    if(setup STREQUAL "$CACHE{PYSHARD_WORKING_NVCC}")
      return(PROPAGATE problem host flags architectures)
    endif()
    build_nvcc_probe("${nvcc}" "${host}" "${flags}" "${probed}")
    if(log STREQUAL "")
      set(PYSHARD_WORKING_NVCC ${setup} CACHE INTERNAL "The last setup that built the probe")
      # CMake would otherwise keep the compiler that it examined first.
      file(REMOVE "${CMAKE_PLATFORM_INFO_DIR}/CMakeCUDACompiler.cmake")
      return(PROPAGATE problem host flags architectures)
    endif()
  endforeach()

  string(REGEX REPLACE "[ \n]+" " " unwrapped "${log}")
  if(unwrapped MATCHES "unsupported (GNU|clang) version")
    set(problem "nvcc at ${nvcc} cannot compile with this C++ compiler")
  elseif(unwrapped MATCHES "Unsupported gpu architecture '([a-z_0-9]+)'")
    set(problem "nvcc ${version} cannot compile for ${CMAKE_MATCH_1}")
  elseif(unwrapped MATCHES "fatal error: ([^ ]+): No such file")
    set(problem "nvcc at ${nvcc} cannot find ${CMAKE_MATCH_1}")
  else()
    set(problem "nvcc at ${nvcc} cannot build a test program")
  endif()
  return(PROPAGATE problem log)
endfunction()

# Sets `no_cuda_reason`, or else the variables that enable_language reads.
function(find_nvcc)
  list_nvcc_candidates()
  set(no_cuda_reason "")
  foreach(nvcc IN LISTS candidates)
    message(CHECK_START "Trying ${nvcc}")
    try_nvcc("${nvcc}")
    if(problem STREQUAL "")
      message(CHECK_PASS "works")
      set(no_cuda_reason "")
      set(CMAKE_CUDA_COMPILER "${nvcc}")
      set(CMAKE_CUDA_FLAGS "${flags}")
      set(CMAKE_CUDA_ARCHITECTURES "${architectures}")
      if(NOT host STREQUAL "default")
        set(CMAKE_CUDA_HOST_COMPILER "${host}")
      endif()
      return(PROPAGATE no_cuda_reason
        CMAKE_CUDA_COMPILER CMAKE_CUDA_FLAGS CMAKE_CUDA_ARCHITECTURES CMAKE_CUDA_HOST_COMPILER)
    endif()
    message(CHECK_FAIL "${problem}")
    if(no_cuda_reason STREQUAL "")
      set(no_cuda_reason "${problem}")
      set(first_log "${log}")
    endif()
  endforeach()

  if(no_cuda_reason STREQUAL "")
    set(no_cuda_reason "no nvcc was found")
  endif()
  # pip deletes the build directory, so the log goes in the message. Indented lines are not wrapped.
  string(REPLACE "\n" "\n " first_log "${first_log}")
  string(CONCAT advice
    "Install CUDA ${oldest_nvcc} or later, and set CUDA_HOME to its folder or CUDACXX to its nvcc. "
    "Or run: pip install 'cuda-toolkit[nvcc,cccl]==13.0.*' (for driver 580 or later). "
    "If nvcc refuses the C++ compiler, set CUDAHOSTCXX to one that it supports.\n${first_log}")
  if(NOT cuda_mode STREQUAL "AUTO")
    message(FATAL_ERROR "PYSHARD_CUDA is ${PYSHARD_CUDA}, but ${no_cuda_reason}.\n${advice}")
  endif()
  set(outcome "NVRTC will compile the CUDA kernels on first use, because ${no_cuda_reason}.")
  if(candidates)
    message(WARNING "${outcome} To compile them now instead:\n${advice}")
  else()
    message(STATUS "${outcome}")
  endif()
  string(REGEX REPLACE "[^-A-Za-z0-9 _./+]" "_" no_cuda_reason "${no_cuda_reason}")
  return(PROPAGATE no_cuda_reason)
endfunction()

string(TOUPPER "${PYSHARD_CUDA}" cuda_mode)
if(cuda_mode STREQUAL "NVRTC")
  set(no_cuda_reason "PYSHARD_CUDA was NVRTC")
elseif(cuda_mode)
  find_nvcc()
else()
  set(no_cuda_reason "PYSHARD_CUDA was OFF")
endif()

set(with_nvrtc FALSE)
if(no_cuda_reason STREQUAL "")
  set(with_cuda TRUE)
  # enable_language would cache it, and so hide a later change.
  unset(ENV{CUDAARCHS})
  enable_language(CUDA)
  # Architectures compile side by side. Each takes memory, on top of the build's own jobs.
  add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:--threads=4>")
else()
  set(with_cuda FALSE)
  if(cuda_mode)
    set(with_nvrtc TRUE)
  endif()
endif()
