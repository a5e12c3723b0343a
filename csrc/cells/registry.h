// Every cell that the native kernels serve. Python names one by its position in this list.
#pragma once

#include <cstdint>

#include "cells/gru.h"
#include "cells/lstm.h"
#include "cells/rnn.h"

namespace fastrnn::cells {

template <class... Cell>
struct List {
  static constexpr const char* names[] = {Cell::name...};

  // Calls visit(Cell{}) for the cell at `index`.
  template <class Visit>
  static void with(int64_t index, Visit visit) {
    ((index-- == 0 ? visit(Cell{}) : void()), ...);
  }
};

using All = List<Lstm, Gru, ChoGru, RnnTanh, RnnRelu>;

}  // namespace fastrnn::cells
