# Everything here lands in the build folder's nvrtc/, and nothing is installed.

# The extension again, as a machine with no nvcc builds it.
add_nvrtc_extension(nvrtc_extension "no nvcc was found")
set_target_properties(nvrtc_extension PROPERTIES OUTPUT_NAME _C)
target_link_libraries(nvrtc_extension PRIVATE engine bindings)

add_library(fake_driver SHARED fake_driver.cpp)
set_target_properties(fake_driver PROPERTIES
  OUTPUT_NAME cuda SOVERSION 1 CXX_VISIBILITY_PRESET default)
