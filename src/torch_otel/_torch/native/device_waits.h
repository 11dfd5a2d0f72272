// Works out from a step's marks when its stream was waiting for a collective.
//
// A collective that runs on another stream costs nothing while the step's stream has other work.
// So only the time from the point where that stream is told to wait is counted.
#pragma once

#include "device_marks.h"

namespace tap::device {

using Intervals = std::vector<std::pair<int64_t, int64_t>>;
using Times = std::vector<int64_t>;  // each mark's time since the first

// The time from 0 to `end` that at least one interval covers.
inline int64_t covered(Intervals& intervals, int64_t end) {
  std::ranges::sort(intervals);
  int64_t total = 0, reached = 0;
  for (auto [from, to] : intervals) {
    from = std::max(from, reached);
    if ((to = std::min(to, end)) > from) total += (reached = to) - from;
  }
  return total;
}

// DDP launches its last bucket when backward has nothing more to compute, and then waits for all.
inline void add_ddp_wait(Intervals& waits, const TimedStep& step, const Stretch& backward,
                         const Times& at) {
  const auto is_bucket = [&](const Stretch& other) {
    return other.kind == Stretch::kCollective && other.last_mark &&
           backward.first_mark < other.first_mark && other.first_mark < backward.last_mark &&
           step.marks[other.first_mark].is_on_steps_stream;
  };
  const auto last = std::find_if(step.stretches.rbegin(), step.stretches.rend(), is_bucket);
  if (last == step.stretches.rend()) return;
  // On `nccl2` both marks are on the caller's stream, so the bucket's own end is not known.
  const bool has_end = !step.marks[last->last_mark].is_on_steps_stream;
  const int64_t end = at[backward.last_mark];
  waits.emplace_back(at[last->first_mark], has_end ? std::min(at[last->last_mark], end) : end);
}

// For a program that makes its stream wait in a way that has no marks. It has waited if the stream
// reached its next mark just as the collective ended.
inline void add_unmarked_wait(Intervals& waits, const TimedStep& step, int64_t from, int64_t to,
                              const Times& at) {
  int64_t next = INT64_MAX;
  for (size_t i = 0; i < at.size(); ++i) {
    if (!step.marks[i].is_on_steps_stream) continue;
    if (at[i] < to) from = std::max(from, at[i]);
    if (at[i] >= to) next = std::min(next, at[i]);
  }
  if (next - to <= limits.time_for_a_collective + (to - from) / 50) waits.emplace_back(from, to);
}

inline Intervals waits_for_collectives(const TimedStep& step, const Times& at) {
  Intervals waits, may_wait;
  bool has_marked_waits = step.has_ddp;
  for (const Stretch& stretch : step.stretches) {
    if (!stretch.last_mark) continue;
    if (stretch.kind == Stretch::kWait || stretch.kind == Stretch::kMayWait) {
      has_marked_waits = true;
      (stretch.kind == Stretch::kWait ? waits : may_wait)
          .emplace_back(at[stretch.first_mark], at[stretch.last_mark]);
    } else if (stretch.kind == Stretch::kBackward && step.has_ddp && step.collectives_left >= 0) {
      add_ddp_wait(waits, step, stretch, at);
    }
  }
  for (const Stretch& stretch : step.stretches) {
    if (stretch.kind != Stretch::kCollective || !stretch.last_mark) continue;
    const int64_t from = at[stretch.first_mark], to = at[stretch.last_mark];
    if (step.marks[stretch.last_mark].is_on_steps_stream) {
      waits.emplace_back(from, to);
    } else if (!has_marked_waits) {
      add_unmarked_wait(waits, step, from, to, at);
    }
    for (const auto& [begins, ends] : may_wait) {
      if (begins < to && to <= ends) waits.emplace_back(begins, to);
    }
  }
  return waits;
}

}  // namespace tap::device
