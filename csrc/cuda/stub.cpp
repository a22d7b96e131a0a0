#include "cuda/api.h"

namespace pyshard::cuda {

int build_version() { return 0; }

std::vector<std::string> device_names() { return {}; }

[[noreturn]] static void refuse() { throw std::runtime_error("pyshard was built without CUDA"); }

void move(const Batch&, Stream) { refuse(); }
void update(const Update&, Stream) { refuse(); }
void draw(const Draw&, Stream) { refuse(); }

}  // namespace pyshard::cuda
