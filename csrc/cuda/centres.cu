// The ops over a tile's centres. A warp takes a row, and reads it once.
#include "cuda/pack.h"
#include "cuda/thread_groups.cuh"

namespace pyshard::cuda {
namespace {

constexpr int kBlock = 256;
// Packs that a thread keeps in registers. With whole packs, a warp holds a row of 512.
template <int N>
constexpr int kHeld = N == 8 ? 2 : 4;

template <class Stored, class Compute, int N>
__global__ void __launch_bounds__(kBlock) gather_kernel(const __grid_constant__ GatherCentres p) {
  using Acc = AccType<Stored>;
  const int width = p.centres.width, packs = width / N;
  for (int64_t i = warp_number(); i < p.padded; i += warp_count()) {
    const int64_t slot = p.first_slot + i;
    Compute* out = row_of<Compute>(p.out, i, width);
    Acc inverse = 0;
    uint64_t checksum = 0;
    if (p.has_centre(i)) {
      const Stored* centre = p.centres.row<Stored>(slot);
      const auto row =
          hold<Warp, kHeld<N>>(packs, [=](int k) { return load_pack<Stored, N>(centre + k * N); });
      Acc squares = 0;
      row.visit([&](int k, const Pack<Stored, N>& pack) {
#pragma unroll
        for (int e = 0; e < N; ++e) {
          squares += widened(pack.at[e]) * widened(pack.at[e]);
          checksum += checksum_term(pack.at[e], k * N + e);
        }
      });
      inverse = inverse_of_norm(square_root(Warp::reduce(squares, Sum{})));
      row.visit([&](int k, const Pack<Stored, N>& pack) {
        Pack<Compute, N> normalized;
#pragma unroll
        for (int e = 0; e < N; ++e)
          normalized.at[e] = convert<Compute>(widened(pack.at[e]) * inverse);
        store_pack(out + k * N, normalized);
      });
      if (p.checksums) checksum = Warp::reduce(checksum, Sum{});
    } else {
      for (int k = lane_number(); k < packs; k += kWarp)
        store_pack(out + k * N, Pack<Compute, N>{});
    }
    if (i >= p.count || lane_number() != 0) continue;
    if (p.inverse_norms) row_of<Acc>(p.inverse_norms)[slot] = inverse;
    if (p.checksums) p.checksums[slot] = checksum;
  }
}

template <class Compute, int N>
struct CentreAndProduct {
  Pack<Compute, N> centre, product;
};

template <class Compute, int N>
__global__ void __launch_bounds__(kBlock)
    centres_backward_kernel(const __grid_constant__ CentresBackward p) {
  using Acc = AccType<Compute>;
  using Both = CentreAndProduct<Compute, N>;
  const int width = p.width;
  const Acc of_product = *row_of<Acc>(p.d_loss) * *row_of<Acc>(p.max_factor);
  const Acc* smoothing_grad = row_of<Acc>(p.smoothing_grad);
  const auto d_normalized = [&](const Both& both, int k, int e) {
    return of_product * widened(both.product.at[e]) +
           (smoothing_grad ? smoothing_grad[k * N + e] : 0);
  };
  for (int64_t i = warp_number(); i < p.count; i += warp_count()) {
    Compute* centre = row_of<Compute>(p.centres, i, width);
    const Compute* product = row_of<Compute>(p.product, i, width);
    const auto row = hold<Warp, kHeld<N>>(width / N, [=](int k) {
      return Both{load_pack<Compute, N>(centre + k * N), load_pack<Compute, N>(product + k * N)};
    });
    const Acc inverse = row_of<Acc>(p.inverse_norms)[p.first_slot + i];

    Acc radial = 0;
    row.visit([&](int k, const Both& both) {
#pragma unroll
      for (int e = 0; e < N; ++e) radial += d_normalized(both, k, e) * widened(both.centre.at[e]);
    });
    radial = Warp::reduce(radial, Sum{});

    Acc squares = 0;
    row.visit([&](int k, const Both& both) {
      [[maybe_unused]] Pack<Acc, sizeof(Compute) == 2 ? 1 : N> gradient;
#pragma unroll
      for (int e = 0; e < N; ++e) {
        const Acc tangent = d_normalized(both, k, e) - radial * widened(both.centre.at[e]);
        squares += tangent * tangent;
        if constexpr (sizeof(Compute) > 2) gradient.at[e] = tangent * inverse;
      }
      if constexpr (sizeof(Compute) > 2) store_pack(centre + k * N, gradient);
    });
    squares = Warp::reduce(squares, Sum{});
    if (lane_number() == 0) p.record(i, inverse, of_product, radial, squares);
  }
}

}  // namespace

#ifndef __CUDACC_RTC__
void launch(const GatherCentres& p, Stream stream) {
  visit_precision(p.precision, [&](auto stored, auto compute) {
    using Stored = decltype(stored);
    using Compute = decltype(compute);
    constexpr int N = 16 / sizeof(AccType<Stored>);
    const int64_t width = p.centres.width;
    const bool is_packed =
        has_packs<Stored, N>(p.centres.weight, width) && has_packs<Compute, N>(p.out, width);
    launch_kernel(is_packed ? PYSHARD_KERNEL(gather_kernel<Stored, Compute, N>)
                            : PYSHARD_KERNEL(gather_kernel<Stored, Compute, 1>),
                  ceil_div(p.padded, kBlock / kWarp), kBlock, stream, p);
  });
}

void launch(const CentresBackward& p, Stream stream) {
  visit_float(p.precision.compute, [&](auto compute) {
    using Compute = decltype(compute);
    constexpr int N = 16 / sizeof(Compute);
    const bool is_packed =
        has_packs<Compute, N>(p.centres, p.width) && has_packs<Compute, N>(p.product, p.width);
    launch_kernel(is_packed ? PYSHARD_KERNEL(centres_backward_kernel<Compute, N>)
                            : PYSHARD_KERNEL(centres_backward_kernel<Compute, 1>),
                  ceil_div(p.count, kBlock / kWarp), kBlock, stream, p);
  });
}
#endif

}  // namespace pyshard::cuda
