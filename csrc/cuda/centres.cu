// The passes over a tile's centres. A warp takes a row, and reads it once.
#include "cuda/pack.h"
#include "cuda/teams.cuh"

namespace pyshard::cuda {
namespace {

constexpr int kBlock = 256;
// With packs of four, a row of 512 stays in registers.
constexpr int kHeld = 4;

template <class Stored>
constexpr int kPack = 16 / sizeof(RealFor<Stored>);

template <class Stored, class Narrow, int N>
__global__ void __launch_bounds__(kBlock) gather_kernel(const __grid_constant__ GatherCentres p) {
  using Real = RealFor<Stored>;
  const int width = p.centres.width, packs = width / N;
  for (int64_t i = warp_number(); i < p.padded; i += warp_count()) {
    Narrow* out = row_of<Narrow>(p.out, i, width);
    if (i >= p.centres.count) {
      for (int k = lane_number(); k < packs; k += kWarp) store_pack(out + k * N, Pack<Narrow, N>{});
      continue;
    }
    const Stored* centre = p.centres.row<Stored>(i);
    const auto row =
        hold<Warp, kHeld>(packs, [=](int k) { return load_pack<Stored, N>(centre + k * N); });

    Real squares = 0;
    row.visit([&](int, const Pack<Stored, N>& pack) {
#pragma unroll
      for (int e = 0; e < N; ++e) squares += widened(pack.at[e]) * widened(pack.at[e]);
    });
    const Real inverse = inverse_of_norm(square_root(Warp::reduce(squares, Sum{})));

    row.visit([&](int k, const Pack<Stored, N>& pack) {
      Pack<Narrow, N> unit;
#pragma unroll
      for (int e = 0; e < N; ++e) unit.at[e] = convert<Narrow>(widened(pack.at[e]) * inverse);
      store_pack(out + k * N, unit);
    });
  }
}

template <class Stored, class Narrow, int N>
struct CentreAndProduct {
  Pack<Stored, N> centre;
  Pack<Narrow, N> product;
};

template <class Stored, class Narrow, int N>
__global__ void __launch_bounds__(kBlock) project_kernel(const __grid_constant__ ProjectCentres p) {
  using Real = RealFor<Stored>;
  using Both = CentreAndProduct<Stored, Narrow, N>;
  const int width = p.centres.width;
  const Real largest = *row_of<Real>(p.largest);
  for (int64_t i = warp_number(); i < p.centres.count; i += warp_count()) {
    const Stored* centre = p.centres.row<Stored>(i);
    const Narrow* product = row_of<Narrow>(p.product, i, width);
    const auto row = hold<Warp, kHeld>(width / N, [=](int k) {
      return Both{load_pack<Stored, N>(centre + k * N), load_pack<Narrow, N>(product + k * N)};
    });

    Real squares = 0, dot = 0;
    row.visit([&](int, const Both& both) {
#pragma unroll
      for (int e = 0; e < N; ++e) {
        const Real value = widened(both.centre.at[e]);
        squares += value * value;
        dot += value * widened(both.product.at[e]);
      }
    });
    const Real inverse = inverse_of_norm(square_root(Warp::reduce(squares, Sum{})));
    const Real radial = Warp::reduce(dot, Sum{}) * inverse * inverse, factor = largest * inverse;

    Real* out = row_of<Real>(p.rows, i, width);
    Real tangent_squares = 0;
    row.visit([&](int k, const Both& both) {
      Pack<Real, N> gradient;
#pragma unroll
      for (int e = 0; e < N; ++e) {
        const Real tangent = widened(both.product.at[e]) - radial * widened(both.centre.at[e]);
        tangent_squares += tangent * tangent;
        gradient.at[e] = tangent * factor;
      }
      store_pack(out + k * N, gradient);
    });
    const Real norm = square_root(Warp::reduce(tangent_squares, Sum{})) * factor;
    if (lane_number() == 0) row_of<Real>(p.row_norms)[i] = norm;
  }
}

// Whether every row of a compact matrix is a whole number of aligned packs.
template <class T, int N>
bool has_packs(const void* matrix, int64_t width) {
  return width % N == 0 && is_aligned(matrix, N * sizeof(T));
}

}  // namespace

void launch(const GatherCentres& p, Stream stream) {
  visit_precision(p.precision, [&](auto stored, auto narrow) {
    using Stored = decltype(stored);
    using Narrow = decltype(narrow);
    constexpr int N = kPack<Stored>;
    const int64_t width = p.centres.width;
    const bool is_packed =
        has_packs<Stored, N>(p.centres.weight, width) && has_packs<Narrow, N>(p.out, width);
    launch_kernel(is_packed ? gather_kernel<Stored, Narrow, N> : gather_kernel<Stored, Narrow, 1>,
                  ceil_div(p.padded, kBlock / kWarp), kBlock, stream, p);
  });
}

void launch(const ProjectCentres& p, Stream stream) {
  visit_precision(p.precision, [&](auto stored, auto narrow) {
    using Stored = decltype(stored);
    using Narrow = decltype(narrow);
    constexpr int N = kPack<Stored>;
    const int64_t width = p.centres.width;
    const bool is_packed = has_packs<Stored, N>(p.centres.weight, width) &&
                           has_packs<Narrow, N>(p.product, width) &&
                           has_packs<RealFor<Stored>, N>(p.rows, width);
    launch_kernel(is_packed ? project_kernel<Stored, Narrow, N> : project_kernel<Stored, Narrow, 1>,
                  ceil_div(p.centres.count, kBlock / kWarp), kBlock, stream, p);
  });
}

}  // namespace pyshard::cuda
