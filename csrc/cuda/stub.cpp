#include "cuda/api.h"

namespace pyshard::cuda {

Build build() { return {0, {}, PYSHARD_NO_CUDA_REASON}; }

[[noreturn]] static void refuse() { throw std::runtime_error("pyshard was built without CUDA"); }

std::vector<std::string> device_names() { refuse(); }
void probe(int) { refuse(); }
int load_nvrtc(const std::string&) { refuse(); }
std::vector<std::pair<std::string, size_t>> load_all_kernels(int) { refuse(); }
void run(const Batch&, Stream) { refuse(); }
void run(const Op&, Stream) { refuse(); }

}  // namespace pyshard::cuda
