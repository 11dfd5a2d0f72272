// Marks: timed events on the accelerator's streams, through the interface behind torch.accelerator.
//
// Nothing here waits for the device or destroys an event, since either can hang. A record can block
// while the launch queue is full, so `Marks::mutex` is taken with neither the GIL nor the tap's mutex.
#pragma once

#include <ATen/Context.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "driver.h"
#include "state.h"

namespace tap::device {

constexpr size_t kMaxEvents = 16384, kMaxMarksOfAStep = 1152;

struct Mark {
  void* event;
  int64_t recorded_at;
  bool is_on_steps_stream;
};

// A part of a step that begins with a mark. `Stretch` in recorder.py mirrors the first two kinds.
struct Stretch {
  enum Kind {
    kWait,        // the step's stream is told to wait for a collective, and is given nothing else
    kBackward,
    kOptimizer,
    kMayWait,     // FSDP has it wait for a collective, among some small kernels
    kCollective,  // its marks are on the thread's stream, which may be the backend's own
    kFetch,       // while the host fetches or pauses it launches nothing, so these need no last mark
    kPause,
  } kind;
  size_t first_mark;
  size_t last_mark = 0;
  int64_t host_end = 0;
};

struct TimedStep {
  uint64_t token;
  c10::Stream stream;
  std::vector<Mark> marks;  // the first is the step's start, and the last its end
  std::vector<Stretch> stretches;
  int collectives_left;  // and waits for them
  int64_t seen_unfinished_at = 0;
  bool has_ddp = false;
};

// One device.
struct Timeline {
  bool has_context = false;
  size_t events_made = 0;
  std::vector<void*> free_events;
  std::deque<TimedStep> waiting;  // the host has left these
  void* last_end = nullptr;       // of the step that was read last
  int64_t last_end_at = 0;        // on the host's clock
  int collectives_allowed = 512;
};

struct Marks {
  std::atomic<bool> is_on{false};
  std::mutex mutex;
  const c10::impl::DeviceGuardImplInterface* backend = nullptr;
  Driver driver;
  std::atomic<bool> is_capturing{false}, can_ask_streams{true};
  std::atomic<uint64_t> starts{0};     // how often the marks have been turned on or off
  std::atomic<int> watched_device{-1};  // that of the latest step, if it is on the default stream
  std::string failure;
  std::map<c10::DeviceIndex, Timeline> timelines;
  std::vector<TimedStep> open;

  TimedStep* find(uint64_t token) {
    const auto found = std::ranges::find(open, token, &TimedStep::token);
    return found == open.end() ? nullptr : &*found;
  }

  void recycle(const TimedStep& step) {
    auto& free_events = timelines[step.stream.device_index()].free_events;
    for (const Mark& mark : step.marks) {
      if (mark.event) free_events.push_back(mark.event);
    }
  }
};

// A forked child gets a new one, and never touches its parent's events.
inline Marks* marks = new Marks;

// Needs the mutex. After one error from the device, nothing more is asked of it.
inline void give_up(const std::exception& error) {
  marks->is_on = false;
  marks->failure = error.what();
}

template <typename Work>
void guarded(Work work) {
  std::lock_guard lock(marks->mutex);
  if (!marks->is_on) return;
  try {
    const BesideCaptures beside(marks->driver);
    work();
  } catch (const std::exception& error) {
    give_up(error);
  }
}

// Torch has this question from 2.13, and a backend may leave it unanswered. CUDA raises an error
// for the default stream while another stream that synchronises with it is being captured.
template <typename Backend>
bool is_being_captured(const Backend& backend, const c10::Stream& stream) {
  if constexpr (requires { backend.isStreamCapturing(stream); }) {
    try {
      if (marks->can_ask_streams) return backend.isStreamCapturing(stream);
    } catch (const c10::Error& error) {
      if (std::strstr(error.what_without_backtrace(), "depend on a capturing")) return true;
      marks->can_ask_streams = false;
    }
  }
  return marks->driver.is_capturing(stream);
}

// This thread's stream, if it may be used now. An event would give an unused device a context.
inline std::optional<c10::Stream> usable_stream() {
  if (marks->is_capturing) return std::nullopt;
  const c10::Device current = marks->backend->getDevice();
  bool& has_context = marks->timelines[current.index()].has_context;
  has_context = has_context || at::globalContext()
                                   .getAcceleratorHooksInterface(current.type())
                                   .hasPrimaryContext(current.index());
  if (!has_context) return std::nullopt;
  const c10::Stream stream = marks->backend->getStream(current);
  if (is_being_captured(*marks->backend, stream)) return std::nullopt;
  return stream;
}

inline bool add_mark(TimedStep& step, const c10::Stream& stream) {
  Timeline& timeline = marks->timelines[stream.device_index()];
  void* event = nullptr;
  if (!timeline.free_events.empty()) {
    event = timeline.free_events.back();
    timeline.free_events.pop_back();
  } else if (timeline.events_made < kMaxEvents) {
    ++timeline.events_made;
  } else {
    return false;
  }
  const int64_t time = now();
  marks->backend->record(&event, stream, stream.device_index(), c10::EventFlag::BACKEND_DEFAULT);
  step.marks.push_back({event, time, stream == step.stream});
  return true;
}

inline bool add_inner_mark(TimedStep& step, Stretch::Kind kind) {
  const auto stream = step.marks.size() < kMaxMarksOfAStep ? usable_stream() : std::nullopt;
  if (!stream || stream->device() != step.stream.device()) return false;
  if (kind == Stretch::kCollective || *stream == step.stream) return add_mark(step, *stream);
  // Another stream's wait does not hold up the step's.
  return kind != Stretch::kWait && !is_being_captured(*marks->backend, step.stream) &&
         add_mark(step, step.stream);
}

// Returns a number for `end_stretch`, or -1.
inline int begin_stretch(uint64_t token, Stretch::Kind kind) {
  int number = -1;
  guarded([&] {
    TimedStep* step = marks->find(token);
    const bool is_rationed =
        kind == Stretch::kCollective || kind == Stretch::kWait || kind == Stretch::kMayWait;
    if (!step || (is_rationed && --step->collectives_left < 0)) return;
    if (!add_inner_mark(*step, kind)) return;
    number = step->stretches.size();
    step->stretches.push_back({kind, step->marks.size() - 1});
  });
  return number;
}

inline void end_stretch(uint64_t token, int number) {
  guarded([&] {
    TimedStep* step = marks->find(token);
    if (!step || number >= std::ssize(step->stretches)) return;
    Stretch& stretch = step->stretches[number];
    stretch.host_end = now();
    if (stretch.kind < Stretch::kFetch && add_inner_mark(*step, stretch.kind)) {
      stretch.last_mark = step->marks.size() - 1;
    }
  });
}

inline void note_ddp(uint64_t token) {
  std::lock_guard lock(marks->mutex);
  if (TimedStep* step = marks->find(token)) step->has_ddp = true;
}

}  // namespace tap::device
