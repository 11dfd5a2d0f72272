// Turns a step's marks into its times on the device, once the device has passed them.
#pragma once

#include "device_marks.h"

namespace tap::device {

// As DeviceStep in recorder.py.
struct Result {
  uint64_t token = 0;
  int64_t start = 0, duration = 0, gap = 0, starved_before = 0, input = 0, paused = 0;
  int64_t collective = 0, exposed = 0, queued = 0;
};

using Intervals = std::vector<std::pair<int64_t, int64_t>>;
constexpr int64_t kUnfinished = INT64_MAX / 2;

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

inline int64_t between(void* first, void* second, c10::DeviceIndex device) {
  return static_cast<int64_t>(marks->backend->elapsedTime(first, second, device) * 1e6);
}

// The two clocks need no synchronisation to be matched. A mark cannot run before it is recorded,
// and the step ended between the last look that found it running and this one.
inline int64_t start_on_host_clock(const TimedStep& step, const std::vector<int64_t>& at,
                                   int64_t expected) {
  int64_t start = std::max(expected, step.seen_unfinished_at - at.back());
  for (size_t i = 0; i < at.size(); ++i) start = std::max(start, step.marks[i].recorded_at - at[i]);
  return std::min(start, now() - at.back());
}

// Until its step's stream has passed a later mark, a collective on another stream may be overlapped.
inline void add_collectives(Result& result, const TimedStep& step, const std::vector<int64_t>& at) {
  Intervals whole, exposed;
  for (const Stretch& stretch : step.stretches) {
    if (!stretch.last_mark) continue;
    const int64_t from = at[stretch.first_mark], to = std::min(at[stretch.last_mark], at.back());
    whole.emplace_back(from, to);
    if (to == at.back() && !step.marks[stretch.last_mark].is_on_steps_stream &&
        at[stretch.last_mark] > to) {
      continue;  // the step did not wait for it
    }
    int64_t progress = from;
    for (size_t i = 0; i < at.size(); ++i) {
      if (step.marks[i].is_on_steps_stream && at[i] < to) progress = std::max(progress, at[i]);
    }
    exposed.emplace_back(progress, to);
  }
  const bool has_all = step.collectives_left >= 0;
  result.collective = has_all ? covered(whole, at.back()) : -1;
  result.exposed = covered(exposed, at.back());
}

inline Result read(Timeline& timeline, TimedStep& step) {
  const c10::DeviceIndex device = step.stream.device_index();
  void* const first = step.marks.front().event;
  std::vector<int64_t> at(step.marks.size());  // each mark's time since the first
  for (size_t i = 1; i < step.marks.size(); ++i) {
    const Mark& mark = step.marks[i];
    const bool has_run = mark.is_on_steps_stream || marks->backend->queryEvent(mark.event);
    at[i] = has_run ? between(first, mark.event, device) : kUnfinished;
  }
  Result result{.token = step.token, .duration = at.back()};
  const int64_t gap = timeline.last_end ? between(timeline.last_end, first, device) : 0;
  const int64_t start = result.start = start_on_host_clock(step, at, timeline.last_end_at + gap);
  result.gap = std::max<int64_t>(gap, 0);
  result.starved_before =
      std::clamp<int64_t>(step.marks[0].recorded_at - (start - gap), 0, result.gap);
  Intervals fetching, quiet, queued;
  queued.reserve(at.size());
  for (const Stretch& stretch : step.stretches) {
    if (stretch.kind == Stretch::kCollective) continue;
    quiet.emplace_back(at[stretch.first_mark], stretch.host_end - start);
    if (stretch.kind == Stretch::kFetch) fetching.push_back(quiet.back());
  }
  result.input = covered(fetching, at.back());
  result.paused = covered(quiet, at.back()) - result.input;
  for (size_t i = 0; i < at.size(); ++i) {
    const Mark& mark = step.marks[i];
    if (mark.is_on_steps_stream) queued.emplace_back(mark.recorded_at - start, at[i]);
  }
  add_collectives(result, step, at);
  result.queued = std::max<int64_t>(0, covered(queued, at.back()) - result.exposed);

  std::swap(timeline.last_end, step.marks.back().event);
  timeline.last_end_at = start + at.back();
  timeline.collectives_allowed = std::clamp<int64_t>(at.back() / limits.time_for_a_collective, 8, 256);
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
  step.marks.reserve(4);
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
