// record_function ranges: DataLoader, DDP, optimizers, collectives and the user's own.
// These arrive on any thread, and mostly without the GIL.
#pragma once

#include "ledger.h"

namespace tap {

// One entry of the memory shared with the courier; open_work.py has the whole layout.
struct SharedRange {
  std::atomic<int64_t> start;  // 0 while the entry is free
  int64_t thread;
  uint64_t step;  // in the first entry, which holds the last collective: how many there have been
  char name[104];
};
static_assert(sizeof(SharedRange) == 128);
constexpr size_t kSharedRanges = 64;
constexpr size_t kMaxName = 256, kMaxFoldedNames = 32;

struct OpenRange {
  std::string name;
  int64_t start = 0;
  long thread = 0;
  uint64_t step = 0;
  SharedRange* posted = nullptr;
  uint64_t open_work_number = 0;
  bool is_host_collective = false, is_busy_collective = false, is_fetch = false;
  int64_t accounted_before = 0;  // in its step's ledger, for a fetch
  uint64_t forks = 0;
  int on_device = -1;  // its number among its step's stretches
};

// As in adapters/calls/ranges.py. A gloo or MPI range lasts until the collective is done.
inline bool is_host_collective(std::string_view name) {
  return name.starts_with("gloo:") || name.starts_with("mpi:");
}

inline bool is_device_collective(std::string_view name) {
  const auto is_word = [](unsigned char c) { return std::isalnum(c) || c == '_'; };
  const std::string_view backend(name.begin(), std::ranges::find_if_not(name, is_word));
  const std::string_view rest = name.substr(backend.size());
  return (backend.ends_with("ccl") || backend == "ucc") && rest.size() > 1 && rest[0] == ':' &&
         is_word(rest[1]);
}

struct RangeContext : at::ObserverContext {
  std::shared_ptr<OpenRange> range;
  uint64_t first_step = 0;  // the range's own can change, and so needs the mutex
};

inline void post(SharedRange& entry, const OpenRange& range, uint64_t step) {
  entry.thread = range.thread;
  entry.step = step;
  std::memset(entry.name, 0, sizeof entry.name);
  range.name.copy(entry.name, sizeof entry.name);
  entry.start.store(range.start, std::memory_order_release);
}

// Needs the mutex. A range is `cut` when its step ends first. Gloo wakes the thread that waits for
// a collective before it ends the range, so on a busy machine that happens to finished ones too.
inline void record_range(Step& step, const OpenRange& range, int64_t end, bool cut) {
  if (state.muted) return;
  if (std::ssize(step.ranges) < limits.per_step) {
    step.ranges.push_back({range.name, range.start, end, range.thread, cut});
  } else {
    const bool fits = step.folds.size() < kMaxFoldedNames || step.folds.contains({range.name, false});
    step.folds[{fits ? range.name : "other ranges", false}].add(range.start, end, end - range.start);
  }
}

inline void enter_in_ledger(OpenRange& range, Step* step, Thread& thread) {
  range.forks = state.forks;
  if (range.is_host_collective) {
    ++state.host_collectives;
    const auto is_its_name = [&](const std::string& name) { return range.name.ends_with(":" + name); };
    range.is_busy_collective = std::ranges::none_of(state.idle_collectives, is_its_name);
    if (range.is_busy_collective && !state.busy_collectives++) state.in_flight_since = range.start;
    if (step && !step->ledger.waiting_since) start_waiting(step->ledger, range.start);
  } else if (range.is_fetch) {
    ++thread.open_fetches;
    if (step) range.accounted_before = accounted(step->ledger, range.start);
  }
  if (step && (range.is_fetch || range.name == "DistributedDataParallel.forward" ||
               range.name == "FSDP::root_pre_forward")) {
    ++step->ledger.passes;
  }
}

inline void leave_in_ledger(const OpenRange& range, Step* step, int64_t end) {
  if (range.is_busy_collective && range.forks == state.forks && !--state.busy_collectives) {
    state.in_flight_before += end - state.in_flight_since;
  }
  if (range.is_host_collective && range.forks == state.forks && --state.host_collectives == 0) {
    for (Step& open : state.steps) settle_wait(open.ledger, end, false);
  }
  Thread& thread = this_thread();
  // A dataset may read from a DataLoader of its own, whose fetches are inside this one.
  if (!range.is_fetch || range.thread != thread.id || --thread.open_fetches > 0) return;
  if (!range.step) {
    thread.input_between_steps += end - range.start;
  } else if (step && step->ledger.accounted_at_pause < 0) {
    const int64_t inside = accounted(step->ledger, end) - range.accounted_before;
    step->ledger.input += std::max<int64_t>(0, end - range.start - inside);
  }
}

inline std::unique_ptr<RangeContext> open_range(std::string_view name) {
  // Torch 2.8 repeats compile steps as "(dynamo_timed)" ranges; the others are the profiler's own.
  if (name.ends_with("(dynamo_timed)") || name.starts_with("ProfilerStep#") ||
      name.starts_with("## Call CompiledFxGraph")) {
    return nullptr;
  }
  const bool collective = is_host_collective(name) || is_device_collective(name);
  const bool is_fetch = name.starts_with("enumerate(DataLoader)");
  Thread& thread = this_thread();
  std::unique_lock lock(state.mutex);
  state.show_progress();
  if (collective && !is_host_collective(name)) state.has_device_collectives = true;
  // A collective's range may begin under a lock of torch's, where the GIL must not be taken.
  Step* step = own_step(lock, thread, !collective);
  if (!step && !state.steps.empty() && (collective || is_autograd_thread(thread))) step = &state.steps.back();
  if (!step && !collective && !(is_fetch && thread.scheduling)) return nullptr;

  auto context = std::make_unique<RangeContext>();
  OpenRange& range = *(context->range = std::make_shared<OpenRange>());
  range = {std::string(name.substr(0, kMaxName)), now(), thread.id, step ? step->token : 0};
  range.is_host_collective = is_host_collective(name);
  range.is_fetch = is_fetch;
  context->first_step = range.step;
  enter_in_ledger(range, step, thread);
  auto* entries = reinterpret_cast<SharedRange*>(state.open_work);
  if (entries && collective) post(entries[0], range, entries[0].step + 1);
  // NCCL and its ports end this range only when its Work is freed (torch 2.8 to 2.14).
  if (collective && !range.is_host_collective && name.ends_with(":coalesced")) {
    if (step) record_range(*step, range, range.start, false);
    return nullptr;
  }
  if (step) step->open_ranges.push_back(context->range);
  if (entries) {
    range.open_work_number = state.open_work_number;
    const auto free = std::find_if(entries + 1, entries + kSharedRanges,
                                   [](const SharedRange& entry) { return entry.start == 0; });
    if (free != entries + kSharedRanges) post(*(range.posted = free), range, range.step);
  }
  return context;
}

// The ranges in which FSDP makes the step's stream wait for a collective (torch 2.8 to 2.16).
constexpr std::string_view kFsdpWaits[] = {
    "FSDP::all_gather_copy_out", "FSDP::post_backward_rs_wait", "FSDP::post_backward_reduce",
    "FSDP::root_post_backward_callback", "FullyShardedDataParallel._pre_backward_hook"};

inline std::optional<device::Stretch::Kind> kind_on_device(const OpenRange& range) {
  const auto begins_name = [&](std::string_view start) { return range.name.starts_with(start); };
  if (range.is_fetch) return device::Stretch::kFetch;
  if (is_device_collective(range.name)) return device::Stretch::kCollective;
  if (begins_name("Optimizer.step")) return device::Stretch::kOptimizer;
  if (std::ranges::any_of(kFsdpWaits, begins_name) ||
      range.name == "FullyShardedDataParallel._pre_forward") {
    return device::Stretch::kMayWait;
  }
  return std::nullopt;
}

inline std::unique_ptr<at::ObserverContext> on_range_start(const at::RecordFunction& function) {
  auto context = open_range(function.name());
  if (context && device::marks->is_on) {
    OpenRange& range = *context->range;
    if (const auto kind = kind_on_device(range)) {
      range.on_device = device::begin_stretch(context->first_step, *kind);
    } else if (range.name == "DistributedDataParallel.forward") {
      device::note_ddp(context->first_step);
    }
  }
  return context;
}

inline void on_range_end(const at::RecordFunction&, at::ObserverContext* context) {
  if (!context) return;
  const int64_t end = now();
  const auto& range = static_cast<RangeContext*>(context)->range;
  const uint64_t first_step = static_cast<RangeContext*>(context)->first_step;
  if (range->on_device >= 0) device::end_stretch(first_step, range->on_device);
  std::lock_guard lock(state.mutex);
  if (range->posted && state.open_work && range->open_work_number == state.open_work_number) {
    range->posted->start = 0;
  }
  Step* step = state.find_step(range->step);
  leave_in_ledger(*range, step, end);
  if (step && std::erase(step->open_ranges, range)) record_range(*step, *range, end, false);
}

}  // namespace tap
