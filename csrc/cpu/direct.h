// Plain inference, from Python's objects to the kernel in one call: in a small layer, checking the
// arguments in Python would cost more than the arithmetic. Nothing is reported from here. A call
// that is unusual in any way gets None, and takes the route that has the checks and the messages.
#pragma once

#include <array>
#include <vector>

#include "cells/registry.h"
#include "cpu/tensor_view.h"

namespace fastrnn::cpu {

class DirectCall {
 public:
  struct Form {
    Index cell, layers, directions;  // no layers: a cell's single step
    bool bias, projected, batch_first;
    Index threads;
  };

  DirectCall(const TensorReader& reader, const Form& form, pybind11::handle x)
      : reader(reader), form(form), x(x), layers(form.layers ? form.layers : 1) {
    cells::All::with(form.cell,
                     [&](auto cell) { gates = cell.gates, cell_state = cell.cell_state; });
  }

  // `weights` is in the order of torch.nn's parameters. Returns what torch.nn's module would.
  pybind11::object run(const Kernels& kernels, pybind11::handle hx, const pybind11::list& weights) {
    if (!read_input() || !read_weights(weights) || !read_states(hx)) return pybind11::none();
    const pybind11::object h_n = allocate(state_shape(job.width), job.h_n);
    const pybind11::object c_n = cell_state ? allocate(state_shape(job.hidden), job.c_n) : h_n;
    // Results are time-major. Only where that shows does a batch-first one need a view.
    const bool views = form.batch_first && job.steps > 1 && job.batch > 1;
    const Index features = job.directions * job.width;
    const Shape shape = form.batch_first && !views ? Shape{batch_axis, job.steps, features}
                                                   : Shape{job.steps, batch_axis, features};
    pybind11::object out;
    for (Index layer = 0; layer < layers; ++layer) {
      const pybind11::object input = out;  // alive while this layer reads it
      if (form.layers) out = allocate(shape, job.out);
      for (Index d = 0; d < job.directions; ++d) job.weights[d] = table[layer * job.directions + d];
      {
        const pybind11::gil_scoped_release release;
        kernels.recurrence_forward(job);
      }
      job.x = {job.out, job.batch * features, features};
      job.input = features;
      next_layer(job.h0, job.width), next_layer(job.c0, job.hidden);
      next_layer(job.h_n, job.width), next_layer(job.c_n, job.hidden);
    }
    const pybind11::object state =
        cell_state ? pybind11::object(pybind11::make_tuple(h_n, c_n)) : h_n;
    if (!form.layers) return state;
    return pybind11::make_tuple(views ? out.attr("transpose")(0, 1) : out, state);
  }

 private:
  using Shape = std::array<Index, 3>;  // 0 stands for no dimension

  const TensorReader& reader;
  const Form form;
  const pybind11::handle x;
  const Index layers;
  Index gates = 0, batch_axis = 0;
  bool cell_state = false;
  RecurrenceForward job{};
  std::vector<Weights> table;

  Shape state_shape(Index size) const { return {form.layers * job.directions, batch_axis, size}; }

  bool read_input() {
    TensorView view;
    if (!gates || !reader.read_argument(x, view) || (view.bits != 32 && view.bits != 64))
      return false;
    const Index last = view.dimensions - 1, batched = last - (form.layers > 0);
    if ((batched != 0 && batched != 1) || view.strides[last] != 1) return false;
    const Index batch = form.layers && !form.batch_first, time = batched && form.batch_first;
    job.value_bytes = view.bits / 8, job.threads = form.threads;
    job.cell = form.cell, job.directions = form.directions;
    job.steps = form.layers ? view.shape[time] : 1;
    job.batch = batched ? view.shape[batch] : 1;
    batch_axis = batched * job.batch;
    job.rows = job.steps * job.batch, job.input = view.shape[last];
    job.x = {view.data, form.layers ? view.strides[time] : 0, batched ? view.strides[batch] : 0};
    return job.rows && job.input;
  }

  template <class Pointer>
  bool read_dense(pybind11::handle tensor, const Shape& shape, Pointer& to) const {
    TensorView view;
    if (!reader.read_argument(tensor, view) || view.bits != 8 * job.value_bytes) return false;
    to = view.data;
    return view.is_dense({shape[0], shape[1], shape[2]});
  }

  bool read_weights(const pybind11::list& weights) {
    const Index count = layers * job.directions, each = 2 + 2 * form.bias + form.projected;
    TensorView w_hh;
    if (Index(weights.size()) != count * each || (form.projected && !cell_state)) return false;
    if (!reader.read(PyList_GET_ITEM(weights.ptr(), 1), w_hh) || w_hh.dimensions != 2) return false;
    job.hidden = w_hh.shape[0] / gates;
    job.width = form.projected ? w_hh.shape[1] : job.hidden;
    if (!job.hidden || !job.width) return false;
    table.resize(count);
    for (Index i = 0, next = 0, rows = gates * job.hidden; i < count; ++i) {
      const auto take = [&](const Shape& shape, void*& to) {
        return read_dense(PyList_GET_ITEM(weights.ptr(), next++), shape, to);
      };
      Weights& w = table[i];
      const Index input = i < job.directions ? job.input : job.directions * job.width;
      if (!take({rows, input}, w.w_ih) || !take({rows, job.width}, w.w_hh)) return false;
      if (form.bias && !(take({rows}, w.b_ih) && take({rows}, w.b_hh))) return false;
      if (form.projected && !take({job.width, job.hidden}, w.w_hr)) return false;
    }
    return true;
  }

  bool read_states(pybind11::handle hx) {
    if (hx.is_none()) return true;
    if (!cell_state) return read_dense(hx, state_shape(job.width), job.h0);
    return PyTuple_CheckExact(hx.ptr()) && PyTuple_GET_SIZE(hx.ptr()) == 2 &&
           read_dense(PyTuple_GET_ITEM(hx.ptr(), 0), state_shape(job.width), job.h0) &&
           read_dense(PyTuple_GET_ITEM(hx.ptr(), 1), state_shape(job.hidden), job.c0);
  }

  pybind11::object allocate(const Shape& shape, void*& data) const {
    static PyObject* const method = PyUnicode_InternFromString("new_empty");
    pybind11::object sizes[3];
    PyObject* arguments[4] = {x.ptr()};
    size_t count = 0;
    for (const Index size : shape) {
      if (!size) continue;
      sizes[count] = pybind11::int_(size);
      arguments[count + 1] = sizes[count].ptr();
      ++count;
    }
    const auto tensor = pybind11::reinterpret_steal<pybind11::object>(
        PyObject_VectorcallMethod(method, arguments, count + 1, nullptr));
    if (!tensor) throw pybind11::error_already_set();
    TensorView view;
    if (!reader.read(tensor, view)) throw std::runtime_error("new_empty gave no plain tensor");
    data = view.data;
    return tensor;
  }

  template <class Pointer>
  void next_layer(Pointer& state, Index size) const {
    const Index bytes = job.directions * job.batch * size * job.value_bytes;
    if (state) state = const_cast<char*>(static_cast<const char*>(state)) + bytes;
  }
};

}  // namespace fastrnn::cpu
