// Plain inference, and a cell's training step, from Python's objects to the kernel in one call: in
// a small layer, checking the arguments in Python would cost more than the arithmetic. Nothing is
// reported from here. A call that is unusual in any way gets None, and takes the route that has the
// checks and the messages.
#pragma once

#include <algorithm>
#include <array>
#include <vector>

#include "cpu/program.h"
#include "cpu/tensor_view.h"

namespace fastrnn::cpu {

class DirectCall {
 public:
  struct Form {
    Index cell, layers, directions;  // no layers: a cell's single step
    bool bias, projected, batch_first;
    Index threads;
  };

  // Followed by each layer's and direction's Weights, as offsets in words; -1 for an absent one.
  struct Frozen {
    Index cell, layers, directions, input, hidden, width, words;
    WeightFormat format;
    double zoneout;
  };

  using Fit = const Kernels& (*)(Header&);

  DirectCall(const TensorReader& reader, const Form& form, Fit fit, pybind11::handle x)
      : reader(reader), form(form), fit(fit), x(x), layers(form.layers ? form.layers : 1) {
    if (const Program* program = program_of(form.cell)) {
      gates = program->gates, recurrent_gates = program->recurrent_gates;
      extra_states = program->extra_states, vectors = program->vectors;
    }
    cells::All::with(form.cell, [&](auto cell) {
      gates = recurrent_gates = cell.gates, extra_states = cell.cell_state;
    });
  }

  // `weights` is in the order of the module's parameters. Returns what torch.nn's module would,
  // with any states beside h in one tensor. Beside float32 input, they may all be of one 16-bit
  // format.
  pybind11::object infer(pybind11::handle hx, const pybind11::list& weights,
                         pybind11::handle lengths) {
    return read_input() && read_weights(weights) ? run(hx, lengths) : pybind11::none();
  }

  pybind11::object infer_frozen(pybind11::handle hx, const Frozen& layer, pybind11::handle words,
                                pybind11::handle lengths) {
    TensorView view;
    if (!read_input() || job.value_bytes != 4 || job.input != layer.input ||
        !reader.read(words, view) || !view.is(TensorView::kInteger, 32) ||
        !view.is_dense({layer.words})) {
      return pybind11::none();
    }
    job.hidden = layer.hidden, job.width = layer.width, job.zoneout = layer.zoneout;
    job.format = layer.format, job.bfloat16 = true;
    table.resize(layers * job.directions);
    const Index* offset = reinterpret_cast<const Index*>(&layer + 1);
    for (Weights& w : table) {
      for (void** slot : {&w.w_ih, &w.w_hh, &w.b_ih, &w.b_hh, &w.w_hr, &w.gain_ih, &w.gain_hh,
                          &w.gain_c, &w.bias_c}) {
        *slot = *offset < 0 ? nullptr : view.data + 4 * *offset;
        ++offset;
      }
    }
    return run(hx, lengths);
  }

  // Returns the new state, and what backward needs.
  pybind11::object step_forward(pybind11::handle hx, const pybind11::list& weights,
                                SavedLayout layout) {
    if (!read_input() || !read_weights(weights) || job.format != kAsValues) return pybind11::none();
    job.layout = layout;
    const pybind11::object saved = allocate({1, job.batch, layout.size}, job.saved);
    const pybind11::object state = run(hx, pybind11::none());
    return state.is_none() ? state : pybind11::make_tuple(state, saved);
  }

  // `needs` ends with a flag for x, h, c and each weight. Returns their gradients.
  pybind11::object step_backward(const pybind11::list& weights, SavedLayout layout,
                                 pybind11::handle saved, const pybind11::tuple& d_states,
                                 const pybind11::tuple& needs) {
    if (!read_input() || !read_weights(weights) || job.format != kAsValues) return pybind11::none();
    job.layout = layout, job.weights[0] = table[0];
    RecurrenceBackward back{};
    static_cast<Recurrence&>(back) = job;
    if (!read_dense(saved, {1, job.batch, layout.size}, back.saved)) return pybind11::none();
    for (size_t i = 0; i < d_states.size(); ++i) {
      const pybind11::handle given = PyTuple_GET_ITEM(d_states.ptr(), i);
      if (!given.is_none() && !read_dense(given, state_shape((i ? extra_states : 1) * job.hidden),
                                          i ? back.d_c_n : back.d_h_n))
        return pybind11::none();
    }
    const Index count = 3 + weights.size();
    pybind11::tuple results(count);
    Index next = 0;
    const auto give = [&](const Shape& shape, void*& to) {
      const bool wanted = PyTuple_GET_ITEM(needs.ptr(), needs.size() - count + next) == Py_True;
      results[next++] = wanted ? allocate(shape, to) : pybind11::none();
      return true;
    };
    give({batch_axis, job.input}, back.d_x), give(state_shape(job.hidden), back.d_h0);
    give(state_shape(extra_states * job.hidden), back.d_c0);
    each_weight(back.d_weights[0], job.input, give);
    const Kernels& kernels = fit(back);
    {
      const pybind11::gil_scoped_release release;
      kernels.recurrence_backward(back);
    }
    return results;
  }

 private:
  using Shape = std::array<Index, 3>;  // 0 stands for no dimension

  pybind11::object run(pybind11::handle hx, pybind11::handle given_lengths) {
    if (!read_states(hx) || !read_lengths(given_lengths)) return pybind11::none();
    const Kernels& kernels = fit(job);
    const pybind11::object h_n = allocate(state_shape(job.width), job.h_n);
    const Index c_size = extra_states * job.hidden;
    const pybind11::object c_n = c_size ? allocate(state_shape(c_size), job.c_n) : h_n;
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
      next_layer(job.h0, job.width), next_layer(job.c0, c_size);
      next_layer(job.h_n, job.width), next_layer(job.c_n, c_size);
    }
    const pybind11::object state = c_size ? pybind11::object(pybind11::make_tuple(h_n, c_n)) : h_n;
    if (!form.layers) return state;
    return pybind11::make_tuple(views ? out.attr("transpose")(0, 1) : out, state);
  }

  const TensorReader& reader;
  const Form form;
  const Fit fit;
  const pybind11::handle x;
  const Index layers;
  Index gates = 0, recurrent_gates = 0, extra_states = 0, vectors = 0, batch_axis = 0;
  RecurrenceForward job{};
  std::vector<Weights> table;
  std::vector<Index> lengths;

  Shape state_shape(Index size) const { return {form.layers * job.directions, batch_axis, size}; }

  bool read_input() {
    TensorView view;
    if (!gates || !reader.read_argument(x, view) || view.type_code != TensorView::kFloat ||
        view.bits < 32)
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
  bool read_dense(pybind11::handle tensor, const Shape& shape, Pointer& to,
                  WeightFormat format = kAsValues) const {
    TensorView view;
    const auto code = format == kBfloat ? TensorView::kBrainFloat : TensorView::kFloat;
    if (!reader.read_argument(tensor, view) ||
        !view.is(code, format == kAsValues ? 8 * job.value_bytes : 16))
      return false;
    to = view.data;
    return view.is_dense({shape[0], shape[1], shape[2]});
  }

  // Calls visit(shape, slot) for a direction's parameters, in their order, for as long as it
  // agrees.
  template <class Visit>
  bool each_weight(Weights& w, Index input, Visit visit) const {
    const Index rows = gates * job.hidden, recurrent = recurrent_gates * job.hidden;
    return visit({rows, input}, w.w_ih) && (!recurrent || visit({recurrent, job.width}, w.w_hh)) &&
           (!form.bias || (visit({rows}, w.b_ih) && (!recurrent || visit({recurrent}, w.b_hh)))) &&
           (!form.projected || visit({job.width, job.hidden}, w.w_hr)) &&
           (!vectors || (job.format == kAsValues && visit({vectors, job.hidden}, w.gain_c)));
  }

  bool read_weights(const pybind11::list& weights) {
    const Index count = layers * job.directions, matrices = 1 + bool(recurrent_gates);
    const Index each = matrices * (1 + form.bias) + form.projected + bool(vectors);
    if (Index(weights.size()) != count * each) return false;
    if (form.projected && !(extra_states && recurrent_gates)) return false;
    TensorView last;  // of the first two matrices
    if (!reader.read(PyList_GET_ITEM(weights.ptr(), matrices - 1), last) || last.dimensions != 2)
      return false;
    if (last.bits == 16 && job.value_bytes == 4) {
      job.bfloat16 = last.type_code == TensorView::kBrainFloat;
      job.format = job.bfloat16 ? kBfloat : kHalf;
    }
    job.hidden = last.shape[0] / (recurrent_gates ? recurrent_gates : gates);
    job.width = form.projected ? last.shape[1] : job.hidden;
    if (!job.hidden || !job.width) return false;
    table.resize(count);
    Index next = 0;
    const auto take = [&](const Shape& shape, void*& to) {
      return read_dense(PyList_GET_ITEM(weights.ptr(), next++), shape, to, job.format);
    };
    for (Index i = 0; i < count; ++i) {
      const Index input = i < job.directions ? job.input : job.directions * job.width;
      if (!each_weight(table[i], input, take)) return false;
    }
    return true;
  }

  bool read_states(pybind11::handle hx) {
    if (hx.is_none()) return true;
    if (!extra_states) return read_dense(hx, state_shape(job.width), job.h0);
    return PyTuple_CheckExact(hx.ptr()) && PyTuple_GET_SIZE(hx.ptr()) == 2 &&
           read_dense(PyTuple_GET_ITEM(hx.ptr(), 0), state_shape(job.width), job.h0) &&
           read_dense(PyTuple_GET_ITEM(hx.ptr(), 1), state_shape(extra_states * job.hidden),
                      job.c0);
  }

  // From a list of ints, or an int64 tensor.
  bool read_lengths(pybind11::handle given) {
    if (given.is_none()) return true;
    TensorView view;
    if (PyList_CheckExact(given.ptr())) {
      for (const pybind11::handle item : given) {
        int overflow = 0;
        lengths.push_back(PyLong_CheckExact(item.ptr())
                              ? PyLong_AsLongLongAndOverflow(item.ptr(), &overflow)
                              : -1);
      }
    } else if (reader.read_argument(given, view) && view.is(TensorView::kInteger, 64) &&
               view.is_dense({job.batch})) {
      const Index* values = reinterpret_cast<const Index*>(view.data);
      lengths.assign(values, values + job.batch);
    }
    job.lengths = lengths.data();
    const auto fits = [&](Index length) { return 0 <= length && length <= job.steps; };
    return Index(lengths.size()) == job.batch && std::all_of(lengths.begin(), lengths.end(), fits);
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
