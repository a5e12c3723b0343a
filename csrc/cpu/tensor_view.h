// Reads a torch tensor's address and shape through DLPack's C exchange interface (version 1), which
// takes nanoseconds and ties the build to no release of torch.
#pragma once

#include <pybind11/pybind11.h>

#include <initializer_list>

#include "cpu/jobs.h"

namespace fastrnn::cpu {

// Laid out as DLPack's DLTensor. It holds for as long as the tensor lives and is not changed.
struct TensorView {
  char* data;
  int32_t device_type, device_id, dimensions;
  uint8_t type_code, bits;
  uint16_t lanes;
  const Index *shape, *strides;
  uint64_t byte_offset;

  enum Code : uint8_t { kInteger = 0, kFloat = 2, kBrainFloat = 4 };

  bool is(Code code, Index size) const { return type_code == code && bits == size; }

  // Whether it is contiguous, with these sizes. An entry of 0 stands for no dimension.
  bool is_dense(std::initializer_list<Index> sizes) const {
    Index axis = dimensions, stride = 1;
    for (const Index* size = sizes.end(); size-- != sizes.begin();) {
      if (!*size) continue;
      if (!axis-- || shape[axis] != *size || (*size > 1 && strides[axis] != stride)) return false;
      stride *= *size;
    }
    return !axis;
  }
};

class TensorReader {
 public:
  TensorReader() {
    const pybind11::module_ torch = pybind11::module_::import("torch");
    tensor_ = pybind11::object(torch.attr("Tensor")).release();
    parameter_ = pybind11::object(torch.attr("nn").attr("Parameter")).release();
    const pybind11::capsule capsule = tensor_.attr("__dlpack_c_exchange_api__");
    for (api_ = capsule.get_pointer<const Exchange>(); api_ && api_->major != 1;)
      api_ = api_->older;
  }

  // False for a subclass, and for whatever is not a plain tensor in the CPU's
  // memory.
  bool read(pybind11::handle object, TensorView& view) const {
    const auto* type = reinterpret_cast<PyObject*>(Py_TYPE(object.ptr()));
    if ((type != tensor_.ptr() && type != parameter_.ptr()) || !api_ || !api_->view) return false;
    if (api_->view(object.ptr(), &view)) {
      PyErr_Clear();
      return false;
    }
    if (!view.data || view.device_type != 1 || view.lanes != 1 || !view.strides) return false;
    view.data += view.byte_offset;
    return true;
  }

  // As read(), but also false for a negated view, whose sign DLPack does not show.
  bool read_argument(pybind11::handle object, TensorView& view) const {
    static PyObject* const method = PyUnicode_InternFromString("is_neg");
    if (!read(object, view)) return false;
    const auto negated = pybind11::reinterpret_steal<pybind11::object>(
        PyObject_CallMethodNoArgs(object.ptr(), method));
    if (!negated) throw pybind11::error_already_set();
    return negated.ptr() == Py_False;
  }

 private:
  // Laid out as the start of DLPackExchangeAPI.
  struct Exchange {
    uint32_t major, minor;
    const Exchange* older;
    void* unused[3];
    int (*view)(void* object, TensorView* out);
  };

  pybind11::handle tensor_, parameter_;  // kept for the life of the process
  const Exchange* api_;
};

}  // namespace fastrnn::cpu
