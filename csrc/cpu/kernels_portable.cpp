// Plain C++, which the compiler vectorizes for the baseline: SSE2 on x86-64, NEON on Arm.
#include "cpu/move_loops.h"
#include "cpu/op_loops.h"

namespace pyshard::cpu {
namespace {

struct Portable {
  static constexpr int kLanes = 1;
  static constexpr bool kStreams = false;
  template <class T>
  static constexpr int kSquare = 4;

  template <class T>
  static float load_floats(const char* from) {
    return to_float(load<T>(from));
  }

  template <class T>
  static void store_floats(char* to, float x) {
    store(to, convert<T>(x));
  }

  template <class T>
  static void transpose_square(char* dst, int64_t dst_stride, const char* src, int64_t src_stride) {
    T square[4][4];
    for (int c = 0; c < 4; ++c) memcpy(square[c], src + c * src_stride, sizeof square[c]);
    for (int r = 0; r < 4; ++r) {
      const T row[4] = {square[0][r], square[1][r], square[2][r], square[3][r]};
      memcpy(dst + r * dst_stride, row, sizeof row);
    }
  }

  static void fence() {}
};

}  // namespace

const Kernels kPortableKernels{"portable", select_move<Portable>, Portable::fence, run_op};

}  // namespace pyshard::cpu
