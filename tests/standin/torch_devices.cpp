// Gives torch's CPU build two "cuda" devices, and a device of another kind, on host memory.
//
// Every operator runs its CPU kernel, after the checks that a GPU would make, and is logged.
#include <ATen/EmptyTensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/resize_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/DeviceGuard.h>
#include <c10/util/ScopeExit.h>

#include <set>

#include "device.h"

namespace at {
namespace {

DeviceIndex current_index() { return static_cast<DeviceIndex>(standin::current_device()); }

template <DeviceType kType>
struct Guard : c10::impl::NoOpDeviceGuardImpl<kType> {
  Device getDevice() const override { return {kType, current_index()}; }
  void setDevice(Device device) const override {
    TORCH_CHECK(device.index() < standin::kDevices, "CUDA error: invalid device ordinal");
    uncheckedSetDevice(device);
  }
  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index()) standin::set_device(device.index());
  }
  Device exchangeDevice(Device device) const override {
    const Device previous = getDevice();
    setDevice(device);
    return previous;
  }
  DeviceIndex deviceCount() const noexcept override { return standin::kDevices; }

  // Work is over when its call returns, so streams and events have nothing to do.
  Stream getStream(Device device) const noexcept override {
    return Stream(Stream::DEFAULT, device);
  }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const noexcept override { return stream; }
  void recordDataPtrOnStream(const DataPtr&, const Stream&) const override {}
  void record(void**, const Stream&, const DeviceIndex, const c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
};

template <DeviceType kType>
struct DeviceMemory : c10::Allocator {
  DataPtr allocate(size_t bytes) override {
    void* memory = standin::allocate(bytes, current_index());
    return {memory, memory, &standin::release, Device(kType, current_index())};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    memcpy(to, from, bytes);
  }
};

DeviceMemory<kCUDA> cuda_memory;
DeviceMemory<kPrivateUse1> other_memory;

struct OtherHooks : PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
};

// Set while an operator's CPU kernel runs, whose copies to and from the host are not real work.
thread_local bool is_in_fallback = false;

Tensor empty_on_device(IntArrayRef shape, std::optional<ScalarType> dtype, std::optional<Layout>,
                       std::optional<Device> device, std::optional<bool>,
                       std::optional<MemoryFormat> format) {
  const c10::DeviceGuard guard(*device);
  const c10::DispatchKeySet keys(c10::computeDispatchKey(dtype, kStrided, device));
  return detail::empty_generic(shape, c10::GetAllocator(device->type()), keys,
                               c10::dtype_or_default(dtype), format);
}

Tensor empty_strided_on_device(IntArrayRef shape, IntArrayRef strides,
                               std::optional<ScalarType> dtype, std::optional<Layout>,
                               std::optional<Device> device, std::optional<bool>) {
  const c10::DeviceGuard guard(*device);
  const c10::DispatchKeySet keys(c10::computeDispatchKey(dtype, kStrided, device));
  return detail::empty_strided_generic(shape, strides, c10::GetAllocator(device->type()), keys,
                                       c10::dtype_or_default(dtype));
}

// The same memory, as a CPU tensor.
Tensor on_host(const Tensor& tensor) {
  if (tensor.is_cpu()) return tensor;
  Tensor host =
      from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(), tensor.options().device(kCPU));
  host._set_conj(tensor.is_conj());
  host._set_neg(tensor.is_neg());
  return host;
}

int64_t device_bytes(const Tensor& tensor) { return tensor.is_cpu() ? 0 : tensor.nbytes(); }

Tensor& copy_between(Tensor& target, const Tensor& source, bool non_blocking) {
  if (target.numel() == 0) return target;
  if (!is_in_fallback) {
    const bool waits = target.is_cpu() != source.is_cpu() && !non_blocking;
    standin::record({"aten::copy_", device_bytes(target) + device_bytes(source), waits});
    if (standin::is_capturing()) {
      standin::capture([to = on_host(target), from = on_host(source)] { to.copy_(from); });
    }
  }
  on_host(target).copy_(on_host(source));
  return target;
}

const Tensor& resize_on_device(const Tensor& tensor, IntArrayRef shape,
                               std::optional<MemoryFormat> format) {
  const c10::DeviceGuard guard(tensor.device());
  return native::resize_(tensor, shape, format);
}

Tensor copy_result_back(const Tensor& source, const Tensor& target) {
  if (target.sizes() != source.sizes()) resize_on_device(target, source.sizes(), {});
  Tensor result = target;
  return copy_between(result, source, false);
}

std::vector<Tensor> tensors_in(const IValue& value) {
  std::vector<Tensor> tensors;
  for (const IValue& each : value.isList() ? value.toListRef() : ArrayRef<IValue>(value)) {
    if (each.isTensor() && each.toTensor().defined()) tensors.push_back(each.toTensor());
  }
  return tensors;
}

bool is_indexing(const std::string& name) {
  return name == "aten::index" || name.find("index_put") != name.npos;
}

// A GPU takes host tensors only as indices, or as plain numbers outside the fused optimizers.
void require_one_device(const std::string& name, ArrayRef<IValue> arguments) {
  std::optional<Device> seen;
  for (const IValue& argument : arguments) {
    for (const Tensor& tensor : tensors_in(argument)) {
      const bool is_number = tensor.dim() == 0 && !name.starts_with("aten::_fused");
      if (tensor.is_cpu() && (is_number || is_indexing(name))) continue;
      TORCH_CHECK(!seen || *seen == tensor.device(),
                  "Expected all tensors to be on the same device in ", name, ": ", *seen, " and ",
                  tensor.device());
      seen = tensor.device();
    }
  }
}

bool has_aligned_rows(const Tensor& matrix) {
  const int64_t leading = std::max(matrix.stride(0), matrix.stride(1)) * matrix.element_size();
  return (reinterpret_cast<uintptr_t>(matrix.data_ptr()) | leading) % 16 == 0;
}

// Counts each input as read once, and each output as written once.
standin::Launch describe(const FunctionSchema& schema, ArrayRef<IValue> arguments) {
  static const std::set<std::string> kWaiting = {"aten::_local_scalar_dense", "aten::equal",
                                                 "aten::masked_select", "aten::nonzero"};
  const std::string& name = schema.name();
  standin::Launch launch{name};
  launch.waits = kWaiting.contains(name) || name.find("unique") != name.npos;
  for (size_t i = 0; i < arguments.size(); ++i) {
    const Argument& declared = schema.arguments()[i];
    const bool is_in_place =
        schema.is_mutable({c10::SchemaArgType::input, i}) && !declared.is_out();
    for (const Tensor& tensor : tensors_in(arguments[i])) {
      launch.bytes += device_bytes(tensor) * (is_in_place ? 2 : 1);
      if (is_indexing(name) && tensor.scalar_type() == kBool) launch.waits = true;
      if (name == "aten::mm" && !has_aligned_rows(tensor)) launch.is_aligned = false;
    }
  }
  return launch;
}

// With every tensor on a device replaced by its memory, which a graph keeps.
torch::jit::Stack as_memory(ArrayRef<IValue> values) {
  torch::jit::Stack stack;
  for (const IValue& value : values) {
    if (value.isTensor() && value.toTensor().defined()) {
      stack.emplace_back(on_host(value.toTensor()));
    } else if (value.isTensorList()) {
      c10::List<Tensor> list;
      for (const Tensor& tensor : tensors_in(value)) list.push_back(on_host(tensor));
      stack.emplace_back(list);
    } else {
      stack.push_back(value);
    }
  }
  return stack;
}

// A replay runs the operator on the same memory, and puts its results where they were.
void capture_operator(const c10::OperatorHandle& op, ArrayRef<IValue> arguments,
                      ArrayRef<IValue> results) {
  standin::capture([op, inputs = as_memory(arguments), outputs = as_memory(results)] {
    torch::jit::Stack stack = inputs;
    op.callBoxed(stack);
    for (size_t i = 0; i < outputs.size(); ++i) {
      const std::vector<Tensor> targets = tensors_in(outputs[i]), found = tensors_in(stack[i]);
      for (size_t k = 0; k < targets.size(); ++k) targets[k].copy_(found[k]);
    }
  });
}

void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const FunctionSchema& schema = op.schema();
  const auto arguments = torch::jit::last(stack, schema.arguments().size());
  require_one_device(schema.name(), arguments);
  standin::Launch launch = describe(schema, arguments);
  const torch::jit::Stack inputs = standin::is_capturing() ? arguments.vec() : torch::jit::Stack{};
  {
    const bool was_in_fallback = std::exchange(is_in_fallback, true);
    const auto restore = c10::make_scope_exit([&] { is_in_fallback = was_in_fallback; });
    native::cpu_fallback(op, stack);
  }
  if (standin::is_capturing() && !is_in_fallback) {
    capture_operator(op, inputs, torch::jit::last(stack, schema.returns().size()));
  }
  if (!schema.is_mutable()) {
    for (const IValue& result : torch::jit::last(stack, schema.returns().size())) {
      for (const Tensor& tensor : tensors_in(result)) launch.bytes += device_bytes(tensor);
    }
  }
  standin::record(launch);
}

// Those that make or view memory, which the CPU's kernels cannot do for us.
void register_memory_operators(torch::Library& library) {
  library.impl("empty.memory_format", empty_on_device);
  library.impl("empty_strided", empty_strided_on_device);
  library.impl("copy_", copy_between);
  library.impl("resize_", resize_on_device);
  library.impl("_copy_from_and_resize", copy_result_back);
  library.impl("as_strided", native::as_strided_tensorimpl);
  library.impl("view", native::view);
  library.impl("_reshape_alias", native::_reshape_alias);
  library.impl("unfold", native::unfold);
  library.impl("view_as_real", native::view_as_real);
  library.impl("set_.source_Storage_storage_offset", native::set_storage_cpu_);
}

void register_fallback(torch::Library& library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
}

}  // namespace

struct CUDAHooks : CUDAHooksInterface {
  explicit CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return standin::kDevices; }
  int getNumGPUs() const override { return standin::kDevices; }
  DeviceIndex getCurrentDevice() const override { return current_index(); }
  DeviceIndex current_device() const override { return current_index(); }
  Allocator* getPinnedMemoryAllocator() const override { return c10::GetAllocator(kCPU); }
};

REGISTER_CUDA_HOOKS(CUDAHooks);
C10_REGISTER_GUARD_IMPL(CUDA, Guard<kCUDA>)
TORCH_LIBRARY_IMPL(_, CUDA, library) { register_fallback(library); }
TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  c10::SetAllocator(kCUDA, &cuda_memory);
  register_memory_operators(library);
}

}  // namespace at

// Only on request, since torch then takes this kind for the machine's accelerator.
extern "C" void standin_add_other_device() {
  using namespace at;
  static const c10::impl::DeviceGuardImplRegistrar guard(kPrivateUse1, new Guard<kPrivateUse1>);
  c10::SetAllocator(kPrivateUse1, &other_memory);
  RegisterPrivateUse1HooksInterface(new OtherHooks);
  const auto key = c10::DispatchKey::PrivateUse1;
  register_fallback(*new torch::Library(torch::Library::IMPL, "_", key, __FILE__, __LINE__));
  register_memory_operators(
      *new torch::Library(torch::Library::IMPL, "aten", key, __FILE__, __LINE__));
}
