// Dynamo's cache lookups and compiled regions. All of this runs with the GIL.
#pragma once

#include "state.h"

namespace tap {

constexpr std::string_view kLookupName = "TorchDynamo Cache Lookup";
constexpr std::string_view kRegionPrefix = "Torch-Compiled Region: ";

inline int add_region(const std::string& id) {
  Region& region = state.regions.emplace_back();
  region.id = id;
  region.frame = id.substr(0, id.rfind('/'));
  return state.slots[id] = static_cast<int>(state.regions.size()) - 1;
}

// All that an eager call shows of itself: its torch.compile() wrapper, and the region around it.
inline std::pair<const void*, std::string> call_place(const Thread& thread) {
  const bool nested = !thread.open.empty() && thread.open.back().generation == state.generation;
  return {thread.callback, nested ? state.regions[thread.open.back().call.slot].frame : ""};
}

// Finds the call's context and step, and decides whether it may become a span.
inline bool admit(Thread& thread, Call& call) {
  if (state.muted) return false;
  if (state.steps.empty() && state.allowance <= 0 && !call.first && thread.open.empty()) {
    return false;
  }
  if (state.context_variable != Py_None) {
    PyContextVar_Get(state.context_variable, nullptr, &call.context);
  }
  const uint64_t token = step_of(call.context);
  call.thread = thread.id;

  std::lock_guard lock(state.mutex);
  state.show_progress();
  Step* step = state.find_step(token);
  if (Step* own = step ? nullptr : state.latest_step_of(thread); own && own->is_automatic) step = own;
  if (!step) step = step_of_backward(thread);
  if (step) {
    call.step = step->token;
    step->has_first_call |= call.first;
    return step->admitted++ < limits.per_step || call.first;
  }
  // A call inside a kept call is kept too, on credit, so that a trace shows the whole of it.
  const bool wanted = thread.open.empty() ? state.allowance > 0
                                          : thread.open.back().keep && state.allowance > -limits.per_step;
  state.allowance -= wanted;
  return wanted || call.first;
}

inline void store(Thread& thread, Call& call, bool keep, int64_t duration) {
  if (keep) {
    thread.nested.push_back(call);
  } else {
    if (call.step) {
      std::lock_guard lock(state.mutex);
      if (Step* step = state.find_step(call.step)) {
        const int64_t start = call.result ? call.lookup_start : call.start;
        step->folds[{call.slot, call.result == kEager}].add(
            start, std::max(call.end, call.lookup_end), duration);
      }
    }
    Py_XDECREF(call.context);
  }
  // Python must not see a nested call before the one that is its parent.
  const bool has_parent = !thread.open.empty() && thread.open.back().keep &&
                          thread.open.back().call.step == call.step;
  if (thread.nested.empty() || (has_parent && std::ssize(thread.nested) < limits.outside_steps)) return;
  std::vector<PyObject*> unwanted;
  {
    std::lock_guard lock(state.mutex);
    for (const Call& ended : thread.nested) {
      if (Step* step = state.find_step(ended.step)) {
        step->calls.push_back(ended);
      } else if (state.active && std::ssize(state.loose) < limits.outside_steps &&
                 static_cast<size_t>(ended.slot) < state.regions.size()) {
        state.loose.push_back(ended);
      } else {
        unwanted.push_back(ended.context);
      }
    }
    thread.nested.clear();
  }
  for (PyObject* context : unwanted) Py_XDECREF(context);
}

// A lookup that neither a region nor Dynamo followed ran its frame eagerly.
inline void settle_lookup(Thread& thread) {
  if (!thread.lookup_end) return;
  Call call{.result = kEager, .lookup_start = thread.lookup_start, .lookup_end = thread.lookup_end};
  thread.lookup_end = 0;
  if (!state.active) return;
  const auto named = state.eager_functions.find(call_place(thread));
  if (named != state.eager_functions.end() && referent(named->second.callback_reference)) {
    call.slot = named->second.slot;
  }
  Region& region = state.regions[call.slot];
  const int64_t duration = call.lookup_end - call.lookup_start;
  call.first = region.runs++ < limits.first_calls;
  ++region.counts.eager;
  region.counts.lookups.add(duration);
  const bool keep = admit(thread, call);
  store(thread, call, keep, duration);
}

inline void note_last_run(Region& region) {
  for (WatchedAttribute& attribute : region.watched) {
    PyObject* type = referent(attribute.class_reference);
    if (type && PyType_Check(type)) {
      attribute.seen = _PyType_Lookup(reinterpret_cast<PyTypeObject*>(type), attribute.name);
    }
  }
  auto* hooks = reinterpret_cast<PyTypeObject*>(state.hook_class);
  PyObject* counter = _PyType_Lookup(hooks, state.hook_counter);
  if (counter && PyLong_CheckExact(counter)) region.next_hook_id = PyLong_AsLongLong(counter);
}

inline void begin_region(Thread& thread, const void* owner, const std::string& id) {
  const auto known = state.slots.find(id);
  Call call{.slot = known == state.slots.end() ? add_region(id) : known->second};
  Region& region = state.regions[call.slot];
  call.first = region.runs++ < limits.first_calls;
  ++region.counts.calls;
  if (thread.lookup_end) {
    call.result = kHit;
    call.lookup_start = thread.lookup_start;
    call.lookup_end = std::exchange(thread.lookup_end, 0);
    ++region.counts.hits;
    region.counts.lookups.add(call.lookup_end - call.lookup_start);
  }
  if (region.next_hook_id >= 0) note_last_run(region);
  thread.step_end_due |= region.ends_step;
  const bool keep = admit(thread, call);
  call.start = now();
  thread.open.push_back({call, owner, state.generation, 0, keep});
}

inline void end_region(Thread& thread, size_t index) {
  const int64_t end = now();
  settle_lookup(thread);
  OpenCall open = thread.open[index];
  thread.open.erase(thread.open.begin() + index);
  Call& call = open.call;
  call.end = end;
  if (!state.active || open.generation != state.generation) {
    Py_XDECREF(call.context);
    return;
  }
  const int64_t self_time = std::max<int64_t>(0, end - call.start - open.excluded);
  Counts& counts = state.regions[call.slot].counts;
  counts.self_time += self_time;
  if (call.pregraph_end) counts.pregraph.add(call.pregraph_end - call.pregraph_start);
  if (index) thread.open[index - 1].excluded += end - (call.result ? call.lookup_start : call.start);
  store(thread, call, open.keep, self_time);
  if (thread.open.empty() && std::exchange(thread.step_end_due, false)) {
    call_python(state.on_step_end);
  }
}

inline bool enable(bool wanted);

inline std::unique_ptr<at::ObserverContext> on_function_start(const at::RecordFunction& function) {
  const char* name = function.name();
  if (name[0] != 'T' && name[0] != '\0') return nullptr;
  if (!state.active) {  // uninstrument() came in the middle of this thread's call
    enable(false);
    return nullptr;
  }
  const std::string_view text(name);
  Thread& thread = this_thread();
  if (text == kLookupName) {
    settle_lookup(thread);
    thread.lookup_start = now();
  } else if (text.starts_with(kRegionPrefix)) {
    begin_region(thread, &function, name + kRegionPrefix.size());
  } else if (text.empty() && PyGILState_Check()) {  // a precompiled entry has no name
    begin_region(thread, &function, "");
  }
  return nullptr;
}

inline void on_function_end(const at::RecordFunction& function, at::ObserverContext*) {
  const char* name = function.name();
  if (name[0] != 'T' && name[0] != '\0') return;
  Thread& thread = this_thread();
  if (name == kLookupName) {
    if (state.active) thread.lookup_end = now();
    return;
  }
  // The last one, unless greenlets have interleaved two calls on this thread.
  for (size_t index = thread.open.size(); index--;) {
    if (thread.open[index].owner == &function) return end_region(thread, index);
  }
}

// Returns whether the callback was on. Nothing is cached: autograd saves and restores the
// thread's callbacks, which changes their flags and deletes one that was added during backward.
inline bool enable(bool wanted) {
  for (const auto& entry : at::get_record_function_tls_().sorted_tls_callbacks_) {
    if (entry.callback_.start() != on_function_start) continue;
    const bool was = entry.enabled_;
    if (was != wanted) (wanted ? at::reenableCallback : at::disableCallback)(entry.handle_);
    return was;
  }
  if (wanted) {
    at::addThreadLocalCallback(at::RecordFunctionCallback(on_function_start, on_function_end)
                                   .scopes({at::RecordScope::FUNCTION}));
  }
  return false;
}

}  // namespace tap
