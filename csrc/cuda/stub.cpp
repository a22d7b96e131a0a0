#include "cuda/api.h"

namespace pyshard::cuda {

int build_version() { return 0; }

std::vector<std::string> device_names() { return {}; }

void move(const Batch&, Stream) { throw std::runtime_error("pyshard was built without CUDA"); }

}  // namespace pyshard::cuda
