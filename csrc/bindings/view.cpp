#include "bindings/view.h"

#include <pybind11/stl.h>

#include <algorithm>
#include <string_view>

#include "bindings/dlpack.h"
#include "bindings/module.h"
#include "cpu/memory.h"

namespace pyshard {
namespace {

Scalar ieee_float(int size) {
  return size == 2   ? Scalar::kFloat16
         : size == 4 ? Scalar::kFloat32
         : size == 8 ? Scalar::kFloat64
                     : Scalar::kOpaque;
}

Scalar scalar_of(const py::dtype& dtype) {
  if (dtype.byteorder() == '>') return Scalar::kOpaque;
  if (dtype.num() < 256) {  // The types that NumPy itself defines.
    return dtype.kind() == 'f' ? ieee_float(dtype.itemsize()) : Scalar::kOpaque;
  }
  const auto name = dtype.attr("type").attr("__name__").cast<std::string>();
  return name == "bfloat16" ? Scalar::kBFloat16 : Scalar::kOpaque;
}

View classes_first(View view, int axis) {
  if (axis == kAxesAsTheyAre) return view;
  require(axis >= 0 && axis < static_cast<int>(view.shape.size()), "the axis is out of range");
  for (auto* values : {&view.shape, &view.strides}) {
    std::rotate(values->begin(), values->begin() + axis, values->begin() + axis + 1);
  }
  return view;
}

int device_of(const dlpack::Tensor& tensor, int managed_device) {
  switch (tensor.device_type) {
    case dlpack::kCpu:
    case dlpack::kCudaHost:
      return kHost;
    case dlpack::kCuda:
      return tensor.device_id;
    case dlpack::kCudaManaged:
      return managed_device;
    default:
      return kUnreachable;
  }
}

// Several times as fast as `object.attr("name")()`, given an interned name.
uintptr_t call_for_integer(const py::object& object, PyObject* name) {
  PyObject* result = PyObject_CallMethodNoArgs(object.ptr(), name);
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result).cast<uintptr_t>();
}

}  // namespace

View View::of_numpy(const py::array& array, int axis) {
  const py::dtype dtype = array.dtype();
  constexpr uint64_t kHoldsReferences = 1;
  require(!(dtype.flags() & kHoldsReferences) && dtype.itemsize() > 0, "the dtype is not numeric");
  const int size = static_cast<int>(dtype.itemsize());
  return classes_first({array,
                        static_cast<char*>(const_cast<void*>(array.data())),
                        {array.shape(), array.shape() + array.ndim()},
                        {array.strides(), array.strides() + array.ndim()},
                        {scalar_of(dtype), size},
                        kHost,
                        array.writeable(),
                        dtype.kind() == 'i' && size == 8 && dtype.byteorder() != '>'},
                       axis);
}

// The capsule is left unconsumed, so that its own destructor releases the tensor.
View View::of_dlpack(const py::capsule& capsule, int axis, int managed_device) {
  const std::string_view name = capsule.name() ? capsule.name() : "";
  const dlpack::Tensor* tensor;
  bool writable = true;
  if (name == "dltensor_versioned") {
    const auto* versioned = capsule.get_pointer<dlpack::VersionedTensor>();
    require(versioned->major == 1, "the DLPack version is not supported");
    tensor = &versioned->tensor;
    writable = !(versioned->flags & dlpack::kReadOnly);
  } else {
    require(name == "dltensor", "the capsule does not hold a DLPack tensor");
    tensor = capsule.get_pointer<dlpack::Tensor>();
  }
  const int bits = tensor->bits * tensor->lanes, size = bits / 8;
  require(bits > 0 && bits % 8 == 0, "the elements are not whole bytes");
  const int device = device_of(*tensor, managed_device);
  const bool on_gpu = device >= 0;

  Scalar scalar = Scalar::kOpaque;
  if (tensor->lanes == 1 && tensor->type_code == dlpack::kFloat) scalar = ieee_float(size);
  if (bits == 16 && tensor->type_code == dlpack::kBfloat) scalar = Scalar::kBFloat16;
  View view{capsule,
            static_cast<char*>(tensor->data) + tensor->byte_offset,
            {tensor->shape, tensor->shape + tensor->ndim},
            std::vector<int64_t>(tensor->ndim),
            {scalar, size},
            device,
            writable,
            tensor->type_code == dlpack::kInt && tensor->bits == 64 && tensor->lanes == 1};
  int64_t compact = 1;
  for (int i = tensor->ndim - 1; i >= 0; --i) {
    view.strides[i] = (tensor->strides ? tensor->strides[i] : compact) * size;
    compact *= tensor->shape[i];
  }
  require(tensor->data || compact == 0, "it has no memory");
  require(!on_gpu || reinterpret_cast<uintptr_t>(view.data) % size == 0,
          "device memory must be aligned to its elements");
  return classes_first(std::move(view), axis);
}

View View::of_torch(const py::capsule& capsule, const py::object& storage, int axis) {
  static PyObject* const data_ptr = PyUnicode_InternFromString("data_ptr");
  static PyObject* const nbytes = PyUnicode_InternFromString("nbytes");
  View view = of_dlpack(capsule, axis);
  const auto [low, high] = view.extent();
  const uintptr_t end = call_for_integer(storage, data_ptr) + call_for_integer(storage, nbytes);
  require(low == high || high <= end, "its storage has been freed or shrunk");
  view.owner = storage;  // The tensor would let go of it on `tensor.data = other`.
  return view;
}

View View::unreachable(uintptr_t address, std::vector<int64_t> shape, std::vector<int64_t> strides,
                       int itemsize, int axis) {
  require(shape.size() == strides.size() && itemsize > 0, "the layout is malformed");
  return classes_first({py::none(),
                        reinterpret_cast<char*>(address),
                        std::move(shape),
                        std::move(strides),
                        {Scalar::kOpaque, itemsize},
                        kUnreachable,
                        /*writable=*/true,
                        /*is_int64=*/false},
                       axis);
}

std::pair<uintptr_t, uintptr_t> View::extent() const {
  const auto start = reinterpret_cast<uintptr_t>(data);
  uintptr_t low = start, high = start + dtype.size;
  for (size_t i = 0; i < shape.size(); ++i) {
    if (shape[i] == 0) return {start, start};
    (strides[i] < 0 ? low : high) += (shape[i] - 1) * strides[i];
  }
  return {low, high};
}

const int64_t* checked_index(const View& index, const View& array) {
  const int64_t count = index.shape[0];
  require(index.is_int64 && index.shape.size() == 1 && (count <= 1 || index.strides[0] == 8) &&
              reinterpret_cast<uintptr_t>(index.data) % 8 == 0,
          "an index must be a contiguous vector of int64");
  require(index.device == array.device, "mixed devices");
  const auto* entries = reinterpret_cast<const int64_t*>(index.data);
  const auto in_range = [&](int64_t i) { return 0 <= i && i < array.shape[0]; };
  if (index.device == kHost) {
    require(std::all_of(entries, entries + count, in_range), "an index is out of range");
  }
  return entries;
}

void bind_view(py::module_& module) {
  py::class_<View>(module, "View")
      .def_static("of_numpy", &View::of_numpy, py::arg("array").noconvert(), py::arg("axis"))
      .def_static("of_dlpack", &View::of_dlpack, py::arg("capsule"), py::arg("axis"),
                  py::arg("managed_device") = kUnreachable)
      .def_static("of_torch", &View::of_torch)
      .def_static("unreachable", &View::unreachable, py::arg("address"), py::arg("shape"),
                  py::arg("strides"), py::arg("itemsize"), py::arg("axis"))
      .def_readonly("shape", &View::shape)
      .def_readonly("strides", &View::strides)
      .def_readonly("device", &View::device)
      .def_readonly("writable", &View::writable)
      .def_property_readonly("itemsize", [](const View& v) { return v.dtype.size; })
      .def_property_readonly("address",
                             [](const View& v) { return reinterpret_cast<uintptr_t>(v.data); })
      .def_property_readonly("extent", &View::extent)
      .def("advise_huge_pages", [](const View& v) {
        const auto [low, high] = v.extent();
        if (v.device == kHost) cpu::advise_huge_pages(reinterpret_cast<char*>(low), high - low);
      });
}

}  // namespace pyshard
