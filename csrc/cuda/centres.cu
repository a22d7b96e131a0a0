// The passes over a tile's centres. A warp takes a row, and reads it once.
#include "cuda/pack.h"
#include "cuda/teams.cuh"

namespace pyshard::cuda {
namespace {

constexpr int kBlock = 256;
// Packs that a thread keeps in registers. With whole packs, a warp holds a row of 512.
template <int N>
constexpr int kHeld = N == 8 ? 2 : 4;

template <class Stored, class Narrow, int N>
__global__ void __launch_bounds__(kBlock) gather_kernel(const __grid_constant__ GatherCentres p) {
  using Real = RealFor<Stored>;
  const int width = p.centres.width, packs = width / N;
  for (int64_t i = warp_number(); i < p.padded; i += warp_count()) {
    const int64_t slot = p.first_slot + i;
    Narrow* out = row_of<Narrow>(p.out, i, width);
    Real inverse = 0;
    uint64_t checksum = 0;
    if (p.has_centre(i)) {
      const Stored* centre = p.centres.row<Stored>(slot);
      const auto row =
          hold<Warp, kHeld<N>>(packs, [=](int k) { return load_pack<Stored, N>(centre + k * N); });
      Real squares = 0;
      row.visit([&](int k, const Pack<Stored, N>& pack) {
#pragma unroll
        for (int e = 0; e < N; ++e) {
          squares += widened(pack.at[e]) * widened(pack.at[e]);
          checksum += checksum_term(pack.at[e], k * N + e);
        }
      });
      inverse = inverse_of_norm(square_root(Warp::reduce(squares, Sum{})));
      row.visit([&](int k, const Pack<Stored, N>& pack) {
        Pack<Narrow, N> unit;
#pragma unroll
        for (int e = 0; e < N; ++e) unit.at[e] = convert<Narrow>(widened(pack.at[e]) * inverse);
        store_pack(out + k * N, unit);
      });
      if (p.checksums) checksum = Warp::reduce(checksum, Sum{});
    } else {
      for (int k = lane_number(); k < packs; k += kWarp) store_pack(out + k * N, Pack<Narrow, N>{});
    }
    if (i >= p.count || lane_number() != 0) continue;
    if (p.inverse_norms) row_of<Real>(p.inverse_norms)[slot] = inverse;
    if (p.checksums) p.checksums[slot] = checksum;
  }
}

template <class Narrow, int N>
struct CentreAndProduct {
  Pack<Narrow, N> centre, product;
};

template <class Narrow, int N>
__global__ void __launch_bounds__(kBlock) project_kernel(const __grid_constant__ ProjectCentres p) {
  using Real = RealFor<Narrow>;
  using Both = CentreAndProduct<Narrow, N>;
  const int width = p.width;
  const Real of_product = *row_of<Real>(p.d_loss) * *row_of<Real>(p.largest);
  const Real* common = row_of<Real>(p.common);
  const auto d_unit = [&](const Both& both, int k, int e) {
    return of_product * widened(both.product.at[e]) + (common ? common[k * N + e] : 0);
  };
  for (int64_t i = warp_number(); i < p.count; i += warp_count()) {
    Narrow* centre = row_of<Narrow>(p.centres, i, width);
    const Narrow* product = row_of<Narrow>(p.product, i, width);
    const auto row = hold<Warp, kHeld<N>>(width / N, [=](int k) {
      return Both{load_pack<Narrow, N>(centre + k * N), load_pack<Narrow, N>(product + k * N)};
    });
    const Real inverse = row_of<Real>(p.inverse_norms)[p.first_slot + i];

    Real radial = 0;
    row.visit([&](int k, const Both& both) {
#pragma unroll
      for (int e = 0; e < N; ++e) radial += d_unit(both, k, e) * widened(both.centre.at[e]);
    });
    radial = Warp::reduce(radial, Sum{});

    Real squares = 0;
    row.visit([&](int k, const Both& both) {
      [[maybe_unused]] Pack<Real, sizeof(Narrow) == 2 ? 1 : N> gradient;
#pragma unroll
      for (int e = 0; e < N; ++e) {
        const Real tangent = d_unit(both, k, e) - radial * widened(both.centre.at[e]);
        squares += tangent * tangent;
        if constexpr (sizeof(Narrow) > 2) gradient.at[e] = tangent * inverse;
      }
      if constexpr (sizeof(Narrow) > 2) store_pack(centre + k * N, gradient);
    });
    squares = Warp::reduce(squares, Sum{});
    if (lane_number() == 0) p.record(i, inverse, of_product, radial, squares);
  }
}

}  // namespace

#ifndef __CUDACC_RTC__
void launch(const GatherCentres& p, Stream stream) {
  visit_precision(p.precision, [&](auto stored, auto narrow) {
    using Stored = decltype(stored);
    using Narrow = decltype(narrow);
    constexpr int N = 16 / sizeof(RealFor<Stored>);
    const int64_t width = p.centres.width;
    const bool is_packed =
        has_packs<Stored, N>(p.centres.weight, width) && has_packs<Narrow, N>(p.out, width);
    launch_kernel(is_packed ? PYSHARD_KERNEL(gather_kernel<Stored, Narrow, N>)
                            : PYSHARD_KERNEL(gather_kernel<Stored, Narrow, 1>),
                  ceil_div(p.padded, kBlock / kWarp), kBlock, stream, p);
  });
}

void launch(const ProjectCentres& p, Stream stream) {
  visit_float(p.precision.narrow, [&](auto narrow) {
    using Narrow = decltype(narrow);
    constexpr int N = 16 / sizeof(Narrow);
    const bool is_packed =
        has_packs<Narrow, N>(p.centres, p.width) && has_packs<Narrow, N>(p.product, p.width);
    launch_kernel(is_packed ? PYSHARD_KERNEL(project_kernel<Narrow, N>)
                            : PYSHARD_KERNEL(project_kernel<Narrow, 1>),
                  ceil_div(p.count, kBlock / kWarp), kBlock, stream, p);
  });
}
#endif

}  // namespace pyshard::cuda
