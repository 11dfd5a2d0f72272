// The tap's Python module. recorder.py describes its functions, but for those that call_hooks.py
// installs it with. It takes readings and counts, and works out a step's times on the device from
// its events. Python decides which steps are slow, why, and what becomes a span.
#define PY_SSIZE_T_CLEAN
#include "calls.h"
#include "device.h"
#include "first_forward.h"
#include "operator_watch.h"
#include "ranges.h"
#include "steps.h"
#include "window.h"

namespace tap {
namespace {

at::CallbackHandle range_callback = 0;

Region* region_at(Py_ssize_t slot) {
  if (slot >= 0 && static_cast<size_t>(slot) < state.regions.size()) return &state.regions[slot];
  PyErr_SetString(PyExc_IndexError, "no such region");
  return nullptr;
}

// ---- Replacements for torch's functions

PyObject* set_eval_frame(PyObject*, PyObject* callback) {
  PyObject* prior = PyObject_CallOneArg(state.set_eval_frame, callback);
  // None to None changes nothing: torch clears the hook itself while it compiles.
  if (!prior || (callback == Py_None && prior == Py_None)) return prior;
  Thread& thread = this_thread();
  settle_lookup(thread);
  thread.callback = callback;
  enable(callback != Py_None && state.active);
  return prior;
}

PyObject* pregraph_enter(PyObject*, PyObject*) {
  PyObject* token = is_profiling() ? PyObject_CallNoArgs(state.pregraph_enter) : Py_NewRef(state.token);
  Thread& thread = this_thread();
  if (!thread.open.empty()) thread.open.back().call.pregraph_start = now();
  return token;
}

PyObject* pregraph_exit(PyObject*, PyObject* token) {
  Thread& thread = this_thread();
  if (!thread.open.empty() && thread.open.back().call.pregraph_start) {
    Call& call = thread.open.back().call;
    call.pregraph_end = now();
    if (window.number) {
      record_operator("Pregraph bytecode", call.pregraph_start, call.pregraph_end, false);
    }
  }
  if (token == state.token) Py_RETURN_NONE;
  return PyObject_CallOneArg(state.pregraph_exit, token);
}

// ---- Starting and stopping

PyObject* set_originals(PyObject*, PyObject* arguments) {
  if (!unpack(arguments, {&state.set_eval_frame, &state.pregraph_enter, &state.pregraph_exit})) {
    return nullptr;
  }
  Py_RETURN_NONE;
}

PyObject* set_limits(PyObject*, PyObject* arguments) {
  if (!PyArg_ParseTuple(arguments, "LLLLL", &limits.first_calls, &limits.per_step, &limits.outside_steps,
                        &limits.usage_interval, &limits.time_for_a_collective)) {
    return nullptr;
  }
  Py_RETURN_NONE;
}

PyObject* start(PyObject*, PyObject* arguments) {
  if (!unpack(arguments, {&state.profiler_globals, &state.profiler_flag, &state.token,
                          &state.hook_class, &state.hook_counter, &state.context_variable,
                          &state.step_key, &state.on_step_end, &state.record_types})) {
    return nullptr;
  }
  add_region("?");  // slot 0: eager calls of a function that cannot be named
  state.active = true;
  state.has_device_collectives = state.has_given_times = false;
  if (!range_callback) {
    range_callback = at::addGlobalCallback(at::RecordFunctionCallback(on_range_start, on_range_end)
                                               .scopes({at::RecordScope::USER_SCOPE}));
  }
  Py_RETURN_NONE;
}

PyObject* forget_events(PyObject*, PyObject*) {
  std::vector<PyObject*> references;
  {
    std::lock_guard lock(state.mutex);
    std::ranges::move(state.steps, std::back_inserter(state.left_steps));
    for (const Step& step : std::exchange(state.left_steps, {})) {
      for (const Call& call : step.calls) references.push_back(call.context);
    }
    for (const Call& call : state.loose) references.push_back(call.context);
    state.steps.clear();
    state.loose.clear();
    release_schedulings();
  }
  for (Region& region : state.regions) region.counts = {};
  state.muted = false;
  for (PyObject* reference : references) Py_XDECREF(reference);
  Py_RETURN_NONE;
}

PyObject* stop(PyObject* module, PyObject*) {
  state.active = false;
  ++state.generation;
  if (range_callback) at::removeCallback(std::exchange(range_callback, 0));
  enable(false);
  std::vector<PyObject*> references;
  for (const auto& [_, function] : state.eager_functions) {
    references.push_back(function.callback_reference);
  }
  for (const Region& region : state.regions) {
    for (const WatchedAttribute& attribute : region.watched) {
      references.insert(references.end(), {attribute.class_reference, attribute.name});
    }
  }
  state.regions.clear();
  state.slots.clear();
  state.eager_functions.clear();
  state.allowance = 0;
  for (PyObject* reference : references) Py_DECREF(reference);
  replace(state.on_step_end, Py_None);
  return forget_events(module, nullptr);
}

PyObject* set_open_work(PyObject*, PyObject* memory) {
  static Py_buffer held{};
  Py_buffer view{};
  if (memory != Py_None && PyObject_GetBuffer(memory, &view, PyBUF_WRITABLE) < 0) return nullptr;
  {
    std::lock_guard lock(state.mutex);
    state.open_work_number += state.open_work != view.buf;
    state.open_work = static_cast<char*>(view.buf);
  }
  std::swap(held, view);
  PyBuffer_Release(&view);
  Py_RETURN_NONE;
}

PyObject* mute(PyObject*, PyObject* muted) {
  state.muted = muted == Py_True;
  Py_RETURN_NONE;
}

// ---- Compiles

PyObject* hold_lookup(PyObject*, PyObject*) {
  Thread& thread = this_thread();
  thread.held_start = thread.lookup_start;
  thread.held_end = std::exchange(thread.lookup_end, 0);
  Py_RETURN_NONE;
}

PyObject* claim_miss(PyObject*, PyObject*) {
  Thread& thread = this_thread();
  if (!thread.held_end) Py_RETURN_NONE;
  return Py_BuildValue("(LL)", thread.held_start, std::exchange(thread.held_end, 0));
}

PyObject* resume(PyObject*, PyObject* arguments) {
  long long paused;
  PyObject* callback;
  if (!PyArg_ParseTuple(arguments, "LO", &paused, &callback)) return nullptr;
  Thread& thread = this_thread();
  if (!thread.open.empty()) thread.open.back().excluded += paused;
  if (callback != Py_None) {
    thread.callback = callback;
    enable(state.active);
  }
  Py_RETURN_NONE;
}

PyObject* register_region(PyObject*, PyObject* arguments) {
  const char* id;
  int ends_step;
  if (!PyArg_ParseTuple(arguments, "sp", &id, &ends_step)) return nullptr;
  const int slot = add_region(id);
  state.regions[slot].ends_step = ends_step;
  return PyLong_FromLong(slot);
}

PyObject* name_eager_calls(PyObject*, PyObject* arguments) {
  int slot;
  PyObject* callback;
  if (!PyArg_ParseTuple(arguments, "iO", &slot, &callback) || !region_at(slot)) return nullptr;
  PyObject* reference = PyWeakref_NewRef(callback, nullptr);
  if (!reference) return nullptr;
  EagerFunction& function = state.eager_functions[call_place(this_thread())];
  // Two functions past their limit in one place cannot be told apart.
  const bool is_taken = function.callback_reference && referent(function.callback_reference);
  function.slot = is_taken ? 0 : slot;
  Py_XDECREF(std::exchange(function.callback_reference, reference));
  Py_RETURN_NONE;
}

PyObject* watch(PyObject*, PyObject* arguments) {
  Py_ssize_t slot;
  PyObject* pairs;
  if (!PyArg_ParseTuple(arguments, "nO!", &slot, &PyList_Type, &pairs)) return nullptr;
  Region* region = region_at(slot);
  if (!region) return nullptr;
  for (Py_ssize_t i = 0; i < PyList_GET_SIZE(pairs); ++i) {
    PyObject *reference, *name;
    if (!PyArg_ParseTuple(PyList_GET_ITEM(pairs, i), "O!U", &_PyWeakref_RefType, &reference, &name)) {
      return nullptr;
    }
    region->watched.push_back({Py_NewRef(reference), Py_NewRef(name), nullptr});
  }
  note_last_run(*region);
  Py_RETURN_NONE;
}

PyObject* last_run(PyObject*, PyObject* slot) {
  const Region* region = region_at(PyLong_AsSsize_t(slot));
  if (!region) return nullptr;
  const auto address = [](const WatchedAttribute& attribute) {
    return PyLong_FromVoidPtr(const_cast<void*>(attribute.seen));
  };
  return record(kLastRun, "(NL)", to_list(region->watched, address), region->next_hook_id);
}

PyObject* region_id(PyObject*, PyObject* slot) {
  const Region* region = region_at(PyLong_AsSsize_t(slot));
  return region ? text(region->id) : nullptr;
}

// ---- Calls outside steps, and counts

PyObject* take_calls(PyObject*, PyObject* clock_offset) {
  const int64_t offset = PyLong_AsLongLong(clock_offset);
  if (PyErr_Occurred()) return nullptr;
  std::deque<Call> calls;
  std::vector<PyObject*> references;
  {
    std::lock_guard lock(state.mutex);
    if (!state.loose.empty()) calls.swap(state.loose);
    references.swap(state.unreleased);
  }
  for (PyObject* reference : references) Py_XDECREF(reference);
  return call_list(calls, offset);
}

PyObject* grant(PyObject*, PyObject* arguments) {
  long long calls, most;
  if (!PyArg_ParseTuple(arguments, "LL", &calls, &most)) return nullptr;
  state.allowance = std::min<int64_t>(state.allowance + calls, most);
  Py_RETURN_NONE;
}

PyObject* take_counts(PyObject*, PyObject*) {
  std::vector<std::pair<int, Counts>> taken;
  int slot = 0;
  for (Region& region : state.regions) {
    const Counts& counts = region.counts;
    if (counts.calls || counts.eager || counts.self_time) {
      taken.emplace_back(slot, std::exchange(region.counts, {}));
    }
    ++slot;
  }
  return to_list(taken, [](const auto& entry) {
    const auto& [slot, c] = entry;
    return record(kCounts, "(iKKKLNN)", slot, c.calls, c.hits, c.eager, c.self_time,
                  durations(c.lookups), durations(c.pregraph));
  });
}

// ---- Profile windows

PyObject* follow(PyObject*, PyObject* arguments) {
  PyObject* on_context_switch;
  if (!PyArg_ParseTuple(arguments, "OLp", &on_context_switch, &window.clock_offset,
                        &window.notes_waits)) {
    return nullptr;
  }
  PyObject* contexts = PyDict_New();
  if (!contexts) return nullptr;
  std::unordered_map<unsigned long, uint64_t> versions;
  std::vector<std::pair<unsigned long, PyObject*>> found;
  for (PyThreadState* python = PyInterpreterState_ThreadHead(PyInterpreterState_Get()); python;
       python = PyThreadState_Next(python)) {
    versions[python->thread_id] = python->context_ver;
    found.emplace_back(python->thread_id, Py_XNewRef(python->context));
  }
  // Copied only now: an allocation can run a finalizer, during which a thread may exit.
  for (const auto& [thread, context] : found) {
    PyObject* ident = PyLong_FromUnsignedLong(thread);
    PyObject* copy = context ? PyContext_Copy(context) : Py_NewRef(Py_None);
    if (!ident || !copy || PyDict_SetItem(contexts, ident, copy) < 0) PyErr_Clear();
    for (PyObject* reference : {ident, copy, context}) Py_XDECREF(reference);
  }
  {
    std::lock_guard lock(state.mutex);
    window.first_versions.swap(versions);
  }
  replace(window.on_context_switch, on_context_switch);
  window.call_wanted = false;
  window.profiled_thread = this_thread().id;
  window.number = ++window.count;
  if (!window.handle) {
    window.handle = at::addGlobalCallback(
        at::RecordFunctionCallback(on_operator_start, on_operator_end)
            .scopes({at::RecordScope::FUNCTION, at::RecordScope::BACKWARD_FUNCTION,
                     at::RecordScope::USER_SCOPE}));
  }
  return contexts;
}

PyObject* call_at_next_operator(PyObject*, PyObject*) {
  window.call_wanted = true;
  Py_RETURN_NONE;
}

PyObject* unfinished_events(PyObject*, PyObject*) {
  return PyLong_FromLongLong(window.unfinished);
}

PyObject* unfollow(PyObject*, PyObject*) {
  window.number = 0;
  if (window.handle) at::removeCallback(std::exchange(window.handle, 0));
  replace(window.on_context_switch, Py_None);
  std::string operators;
  uint64_t overflow;
  {
    std::lock_guard lock(state.mutex);
    operators.swap(window.operators);
    overflow = std::exchange(window.overflow, 0);
  }
  return Py_BuildValue("(y#K)", operators.data(), std::ssize(operators), overflow);
}

#define METHOD(name, flags) \
  {#name, reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(name)), flags, nullptr}

PyMethodDef methods[] = {
    METHOD(set_eval_frame, METH_O),
    METHOD(pregraph_enter, METH_NOARGS),
    METHOD(pregraph_exit, METH_O),
    METHOD(set_originals, METH_VARARGS),
    METHOD(start, METH_VARARGS),
    METHOD(forget_events, METH_NOARGS),
    METHOD(stop, METH_NOARGS),
    METHOD(set_open_work, METH_O),
    METHOD(mute, METH_O),
    METHOD(watch_operators, METH_O),
    METHOD(hold_lookup, METH_NOARGS),
    METHOD(claim_miss, METH_NOARGS),
    METHOD(resume, METH_VARARGS),
    METHOD(register_region, METH_VARARGS),
    METHOD(name_eager_calls, METH_VARARGS),
    METHOD(watch, METH_VARARGS),
    METHOD(last_run, METH_O),
    METHOD(region_id, METH_O),
    METHOD(open_step, METH_FASTCALL),
    METHOD(split_step, METH_VARARGS),
    METHOD(close_step, METH_FASTCALL),
    METHOD(take_times, METH_NOARGS),
    METHOD(leave_step, METH_FASTCALL),
    METHOD(set_limits, METH_VARARGS),
    METHOD(set_idle_collectives, METH_O),
    METHOD(add_past_pause, METH_VARARGS),
    METHOD(watch_for_training, METH_O),
    METHOD(time_device, METH_O),
    METHOD(device_failure, METH_NOARGS),
    METHOD(set_capturing, METH_O),
    METHOD(start_on_device, METH_O),
    METHOD(end_on_device, METH_FASTCALL),
    METHOD(marked, METH_VARARGS),
    METHOD(dump_nccl_record, METH_NOARGS),
    METHOD(device_memory, METH_VARARGS),
    METHOD(begin_pause, METH_O),
    METHOD(end_pause, METH_VARARGS),
    METHOD(on_collection, METH_FASTCALL),
    METHOD(defer_step_end, METH_NOARGS),
    METHOD(take_calls, METH_O),
    METHOD(grant, METH_VARARGS),
    METHOD(take_counts, METH_NOARGS),
    METHOD(follow, METH_VARARGS),
    METHOD(call_at_next_operator, METH_NOARGS),
    METHOD(unfinished_events, METH_NOARGS),
    METHOD(unfollow, METH_NOARGS),
    {},
};

PyModuleDef definition = {PyModuleDef_HEAD_INIT, "torch_otel_tap", nullptr, -1, methods};

}  // namespace
}  // namespace tap

PyMODINIT_FUNC PyInit_torch_otel_tap() {
  pthread_atfork([] { tap::state.mutex.lock(); }, [] { tap::state.mutex.unlock(); },
                 [] {
                   tap::state.open_work = nullptr;  // it describes the parent
                   ++tap::state.forks;
                   tap::device::marks = new tap::device::Marks;
                   tap::state.host_collectives = tap::state.busy_collectives = 0;
                   tap::this_thread().open_fetches = 0;
                   tap::this_thread().id = syscall(SYS_gettid);
                   tap::state.mutex.unlock();
                 });
  return PyModule_Create(&tap::definition);
}
