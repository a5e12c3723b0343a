// How a job crosses from Python: a flat tuple with one number for each field of its struct.
#pragma once

#include <pybind11/pybind11.h>

#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <type_traits>

#include "cells/generated.h"

namespace fastrnn {

// Every field of Job is eight bytes wide: an int64_t, a pointer or a double.
template <class Job>
Job unpack(const pybind11::tuple& fields) {
  static_assert(std::is_trivially_copyable_v<Job> && sizeof(Job) % 8 == 0 && sizeof(void*) == 8);
  int64_t words[sizeof(Job) / 8];
  if (fields.size() != sizeof(Job) / 8) {
    throw std::runtime_error("fastrnn's compiled kernels are of another version: install it again");
  }
  for (size_t i = 0; i < sizeof(Job) / 8; ++i) {
    PyObject* field = PyTuple_GET_ITEM(fields.ptr(), i);
    if (PyFloat_CheckExact(field)) {
      const double value = PyFloat_AS_DOUBLE(field);
      std::memcpy(&words[i], &value, 8);
    } else {
      words[i] = PyLong_AsLongLong(field);
    }
  }
  if (PyErr_Occurred()) throw pybind11::error_already_set();
  Job job;
  std::memcpy(&job, words, sizeof job);
  return job;
}

// The index of each cell, by name.
inline pybind11::dict cell_indices() {
  pybind11::dict indices;
  for (const char* name : cells::All::names) indices[name] = indices.size();
  return indices;
}

}  // namespace fastrnn
