#include "dispatch.h"

#include "cpu/move.h"
#include "cpu/threads.h"
#include "cuda/api.h"

namespace pyshard {

void run(const Batch& batch, const Queue& queue) {
  if (queue.device != kHost) return cuda::run(batch, {queue.device, queue.stream});
  cpu::move(batch, cpu::selected_kernels(), queue.threads);
}

void run(const Op& op, const Queue& queue) {
  const WorkSize size = std::visit([](const auto& each) { return each.size(); }, op);
  if (size.items == 0) return;
  if (queue.device != kHost) return cuda::run(op, {queue.device, queue.stream});
  const cpu::Kernels& kernels = cpu::selected_kernels();
  const int threads = cpu::threads_for(size.items * size.item_bytes, queue.threads);
  const auto work = [&](int64_t begin, int64_t end) { kernels.run(op, begin, end); };
  // The first centres follow no product, and must not start a team: that would not survive a fork.
  if (queue.openmp && !std::holds_alternative<InitCentres>(op)) {
    return cpu::parallel_for_beside_openmp(size.items, threads, queue.threads, work);
  }
  cpu::parallel_for(size.items, threads, work);
}

}  // namespace pyshard
