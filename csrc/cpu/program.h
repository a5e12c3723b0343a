// A user's cell, as instructions over strips of units. fastrnn/backends/bytecode.py writes them.
#pragma once

#include "cells/generated.h"
#include "cpu/jobs.h"

namespace fastrnn::cpu {

// Truth values are 0 and 1. The last five stand for two of fastrnn/cells/graph.py's primitives.
// clang-format off
#define FASTRNN_OPERATIONS(X)                                                                \
  X(copy) X(neg) X(abs) X(floor) X(sqrt) X(exp) X(log) X(sin) X(cos) X(erf) X(sigmoid)       \
  X(tanh) X(add) X(sub) X(mul) X(div) X(maximum) X(minimum) X(lt) X(le) X(eq) X(where)       \
  X(add_sigmoid) X(add_tanh) X(mul_add) X(mul_sub) X(mul_mul)
// clang-format on

#define FASTRNN_ENUMERATOR(name) name,
enum class Operation : Index { FASTRNN_OPERATIONS(FASTRNN_ENUMERATOR) };
#undef FASTRNN_ENUMERATOR

// Where an operand lies. Of a cell with S states, the first S strips take the results: the new
// states or the old ones' gradients. The next S hold the new states' gradients, and the constants
// follow.
enum Bank : Index { kStrips, kX, kR, kH, kC, kVectors, kKeep, kDx, kDr, kDv, kBanks };

struct Instruction {
  Operation operation;
  struct {
    Index bank, block;
  } operands[4];  // the result, and then the arguments
};

// The step; its gradients; and the new h again, from what was kept.
enum Section { kForward, kBackward, kOutput, kSections };

// Followed by the constants, as doubles, and then the instructions.
struct Program {
  Index gates, recurrent_gates, extra_states, vectors, keeps, additive;
  Index strips, constants, bounds[kSections + 1];
};

// A job's `cell` is a built-in one's index, or else the address of a program.
FASTRNN_INLINE const Program* program_of(Index cell) {
  return cell < Index(sizeof cells::All::names / sizeof(char*))
             ? nullptr
             : reinterpret_cast<const Program*>(cell);
}

}  // namespace fastrnn::cpu
