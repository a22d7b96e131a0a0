#include "cpu/isa_avx2.h"
#include "cpu/move_loops.h"
#include "cpu/op_loops.h"

namespace pyshard::cpu {

const Kernels kAvx2Kernels{"avx2", select_move<Avx2>, Avx2::fence, run_op};

}  // namespace pyshard::cpu
