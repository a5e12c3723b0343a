// How a recurrent layer is split over threads, and in which order its sequences run.
#pragma once

#include "cpu/jobs.h"

namespace fastrnn::cpu {

// A team runs one direction of one slice of the batch, and never waits for another team. Its
// members split the hidden units, and meet at a barrier at least once a step.
struct Plan {
  Index threads;  // the pool to run on; 1 for the calling thread alone
  Index slices, members;
  Index sequences;  // the most that a slice has
  Index tokens;     // the most real steps that a slice has, over all its sequences
  // What the order of sums depends on. These two stay when a plan is run on one thread.
  Index uses, chunk;  // the rows that a weight meets, and the most tokens in a chunk
};

struct Workload {
  Index gates, recurrent_gates, lanes, barriers;  // barriers: for each step
  bool backward;
  Index weight_bytes;  // of each
  bool frozen, splits_units;
};

Plan make_plan(const Recurrence& job, const Workload& workload, Index threads);

// The same results from the calling thread alone. Only backward do they depend on the slices.
Plan on_one_thread(Plan plan, const Recurrence& job, const Workload& workload);

// Slice s runs entries [begin[s], begin[s + 1]) of `order` and `length`, longest first, so that
// the sequences still running at a step are the first few.
struct Schedule {
  Index *begin, *order, *length;
  // For each step of a ragged batch: its first row if the batch were packed. Entry i of slice s is
  // then row first_row[t] + i * slices + s.
  Index* first_row;
};

Index schedule_words(const Recurrence& job, const Plan& plan);
Schedule make_schedule(const Recurrence& job, const Plan& plan, Index* words);

}  // namespace fastrnn::cpu
