# Adds the extension that needs no CUDA toolkit. The host compiler builds the launch code of
# `kernel_sources`, and their text goes into the extension, for NVRTC to compile at run time.
function(add_nvrtc_extension target why_no_nvcc)
  set(csrc "${PROJECT_SOURCE_DIR}/csrc")
  set(kernels ${kernel_sources} csrc/cuda/nvrtc/runtime.cu)
  list(TRANSFORM kernels PREPEND "${PROJECT_SOURCE_DIR}/")
  file(GLOB headers CONFIGURE_DEPENDS "${csrc}/core/*.h" "${csrc}/cuda/*.h" "${csrc}/cuda/*.cuh")
  set(texts ${kernels} ${headers} "${csrc}/cuda/nvrtc/std.h")

  set(script "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/EmbedSources.cmake")
  set(embedded "${CMAKE_CURRENT_BINARY_DIR}/embedded_sources.cpp")
  add_custom_command(OUTPUT "${embedded}" DEPENDS "${script}" ${texts} VERBATIM
    COMMAND "${CMAKE_COMMAND}" "-Dfiles=${texts}" "-Droot=${csrc}" "-Doutput=${embedded}"
      -P "${script}")

  set_source_files_properties(${kernels} PROPERTIES LANGUAGE CXX)
  pybind11_add_module(${target} NO_EXTRAS ${kernels} "${embedded}"
    "${csrc}/cuda/nvrtc/compiler.cpp" "${csrc}/cuda/nvrtc/driver.cpp"
    "${csrc}/cuda/nvrtc/kernel.cpp")
  target_compile_definitions(${target} PRIVATE
    PYSHARD_NVRTC "PYSHARD_NO_CUDA_REASON=\"${why_no_nvcc}\"")
  target_link_libraries(${target} PRIVATE ${CMAKE_DL_LIBS})
endfunction()
