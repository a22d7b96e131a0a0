# A script that writes the C++ file `output`, with the text of each of `files` under its path from
# `root`. Inside the extension, the kernels' text cannot fall out of step with their launch code.
set(entries "")
foreach(path IN LISTS files)
  file(READ "${path}" text)
  file(RELATIVE_PATH name "${root}" "${path}")
  string(APPEND entries "{\"${name}\", R\"embedded(${text})embedded\"},\n")
endforeach()
file(WRITE "${output}" "#include \"cuda/nvrtc/compiler.h\"
std::vector<pyshard::cuda::nvrtc::Source> pyshard::cuda::nvrtc::embedded_sources() {
return {
${entries}};
}
")
