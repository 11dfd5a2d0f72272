// Turns a step's marks into its times on the device, once the device has passed them.
#pragma once

#include <cmath>

#include "device_waits.h"

namespace tap::device {

// As DeviceStep in recorder.py.
struct Result {
  uint64_t token = 0;
  int64_t start = 0, duration = 0, gap = 0, starved_before = 0, input = 0, paused = 0;
  int64_t collective = 0, exposed = 0, queued = 0;
  int64_t before_backward = 0, queued_before_backward = 0, backward = 0, optimizer = 0;
};

constexpr int64_t kUnfinished = INT64_MAX / 2;

inline void require_possible(bool is_possible) {
  if (!is_possible) throw std::runtime_error("its clock gave a reading that cannot be true");
}

inline int64_t between(void* first, void* second, c10::DeviceIndex device) {
  const double nanoseconds = marks->backend->elapsedTime(first, second, device) * 1e6;
  require_possible(std::abs(nanoseconds) < 1e17);
  return static_cast<int64_t>(nanoseconds);
}

// A stream passes its marks in order, and cannot have taken longer than the host has seen go by.
inline void check_readings(const TimedStep& step, const Times& at) {
  constexpr int64_t kRounding = 100'000, kHostDelay = 5'000'000;
  int64_t reached = 0;
  for (size_t i = 0; i < at.size(); ++i) {
    if (!step.marks[i].is_on_steps_stream) continue;
    require_possible(at[i] >= reached - kRounding);
    reached = at[i];
  }
  require_possible(reached <= (now() - step.marks.front().recorded_at) * 1.05 + kHostDelay);
}

// The two clocks need no synchronisation to be matched. A mark cannot run before it is recorded,
// and the step ended between the last look that found it running and this one.
inline int64_t start_on_host_clock(const TimedStep& step, const Times& at, int64_t expected) {
  int64_t start = std::max(expected, step.seen_unfinished_at - at.back());
  for (size_t i = 0; i < at.size(); ++i) start = std::max(start, step.marks[i].recorded_at - at[i]);
  return std::min(start, now() - at.back());
}

// Each part of the step goes to the first phase that claims it. `claimed` begins as the time lost.
inline void add_phases(Result& result, const TimedStep& step, const Times& at, Intervals claimed,
                       Intervals queued) {
  Intervals backward, optimizer, around_backward;  // an optimizer may run a closure
  size_t last_backward = 0;
  for (auto stretch = step.stretches.rbegin(); stretch != step.stretches.rend(); ++stretch) {
    const size_t first = stretch->first_mark;
    const size_t last = stretch->last_mark ? stretch->last_mark : at.size() - 1;
    if (stretch->kind == Stretch::kBackward) {
      backward.emplace_back(at[first], at[last]);
      last_backward = std::max(last_backward, first);
    } else if (stretch->kind == Stretch::kOptimizer) {
      const bool has_closure = !backward.empty() && backward.back().first < at[last];
      (has_closure ? around_backward : optimizer).emplace_back(at[first], at[last]);
    }
  }
  int64_t total = covered(claimed, at.back());
  const auto claim = [&](const Intervals& more) {
    claimed.insert(claimed.end(), more.begin(), more.end());
    const int64_t earlier = std::exchange(total, covered(claimed, at.back()));
    return total - earlier;
  };
  result.backward = claim(backward);
  result.optimizer = claim(optimizer);
  for (auto& interval : queued) interval.second = std::min(interval.second, at[last_backward]);
  result.queued_before_backward = claim(queued);
  result.before_backward = result.queued_before_backward + claim({{0, at[last_backward]}});
  result.optimizer += claim(around_backward);
}

inline Result read(Timeline& timeline, TimedStep& step) {
  const c10::DeviceIndex device = step.stream.device_index();
  void* const first = step.marks.front().event;
  Times at(step.marks.size());
  for (size_t i = 1; i < step.marks.size(); ++i) {
    const Mark& mark = step.marks[i];
    const bool has_run = mark.is_on_steps_stream || marks->backend->queryEvent(mark.event);
    at[i] = has_run ? between(first, mark.event, device) : kUnfinished;
  }
  check_readings(step, at);
  Result result{.token = step.token, .duration = at.back()};
  const int64_t gap = timeline.last_end ? between(timeline.last_end, first, device) : 0;
  const int64_t start = result.start = start_on_host_clock(step, at, timeline.last_end_at + gap);
  result.gap = std::max<int64_t>(gap, 0);
  result.starved_before =
      std::clamp<int64_t>(step.marks[0].recorded_at - (start - gap), 0, result.gap);
  Intervals waits = waits_for_collectives(step, at), collectives = waits, fetching, quiet, queued;
  queued.reserve(at.size());
  for (const Stretch& stretch : step.stretches) {
    if (stretch.kind == Stretch::kCollective && stretch.last_mark) {
      collectives.emplace_back(at[stretch.first_mark], at[stretch.last_mark]);
    } else if (stretch.kind >= Stretch::kFetch) {
      quiet.emplace_back(at[stretch.first_mark], stretch.host_end - start);
      if (stretch.kind == Stretch::kFetch) fetching.push_back(quiet.back());
    }
  }
  for (size_t i = 0; i < at.size(); ++i) {
    const Mark& mark = step.marks[i];
    if (mark.is_on_steps_stream) queued.emplace_back(mark.recorded_at - start, at[i]);
  }
  result.exposed = covered(waits, at.back());
  result.collective = step.collectives_left >= 0 ? covered(collectives, at.back()) : -1;
  // A stream that waits for a peer has not run dry, whatever the host does meanwhile.
  for (Intervals* lost : {&fetching, &quiet}) lost->insert(lost->end(), waits.begin(), waits.end());
  result.input = covered(fetching, at.back()) - result.exposed;
  result.paused = covered(quiet, at.back()) - result.exposed - result.input;
  waits.insert(waits.end(), queued.begin(), queued.end());
  result.queued = covered(waits, at.back()) - result.exposed;
  add_phases(result, step, at, std::move(quiet), std::move(queued));

  std::swap(timeline.last_end, step.marks.back().event);
  timeline.last_end_at = start + at.back();
  timeline.collectives_allowed = std::clamp<int64_t>(at.back() / limits.time_for_a_collective, 16, 512);
  return result;
}

inline void collect(const c10::Stream& stream, std::vector<Result>& results) {
  Timeline& timeline = marks->timelines[stream.device_index()];
  while (!timeline.waiting.empty()) {
    TimedStep& step = timeline.waiting.front();
    const int64_t asked_at = now();
    if (!marks->backend->queryEvent(step.marks.back().event)) {
      step.seen_unfinished_at = asked_at;
      return;
    }
    results.push_back(read(timeline, step));
    marks->recycle(step);
    timeline.waiting.pop_front();
  }
}

inline void begin_step(uint64_t token, const c10::Stream& stream) {
  TimedStep step{token, stream, {}, {}, marks->timelines[stream.device_index()].collectives_allowed};
  step.marks.reserve(8);
  marks->watched_device = stream.id() == 0 ? stream.device_index() : -1;
  if (add_mark(step, stream)) marks->open.push_back(std::move(step));
}

// True if a result will come.
inline bool end_step(uint64_t token, bool is_wanted) {
  TimedStep* found = marks->find(token);
  if (!found) return false;
  TimedStep step = std::move(*found);
  marks->open.erase(marks->open.begin() + (found - marks->open.data()));
  const auto stream = is_wanted ? usable_stream() : std::nullopt;
  if (!stream || stream->device() != step.stream.device() || !add_mark(step, step.stream)) {
    marks->recycle(step);
    return false;
  }
  marks->timelines[stream->device_index()].waiting.push_back(std::move(step));
  return true;
}

}  // namespace tap::device
