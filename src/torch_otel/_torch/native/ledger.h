// Where a step's time goes: input, collectives, garbage collection and waiting for a CPU.
// Everything here but the module's functions needs the mutex.
#pragma once

#include "device_marks.h"
#include "state.h"
#include "values.h"

namespace tap {

inline const Usage& recent_usage(Scheduling& thread, int64_t time) {
  if (time - thread.latest.at >= limits.usage_interval) {
    thread.latest = thread.read(time);
    thread.latest.process_cpu = read_clock(CLOCK_PROCESS_CPUTIME_ID);
  }
  return thread.latest;
}

inline void start_waiting(Ledger& ledger, int64_t time) {
  ledger.waiting_since = time;
  ledger.awake_then = ledger.thread ? ledger.thread->awake() : 0;
}

// Gloo works on threads of its own, beside backward. Only the step's sleep meanwhile is a wait.
inline void settle_wait(Ledger& ledger, int64_t time, bool goes_on) {
  const int64_t since = std::exchange(ledger.waiting_since, 0), awake_then = ledger.awake_then;
  if (!since) return;
  start_waiting(ledger, goes_on ? time : 0);
  ledger.last_wait = std::max<int64_t>(0, time - since - (ledger.awake_then - awake_then));
  ledger.last_wait_end = time;
  ledger.collective += ledger.last_wait;
}

inline int64_t accounted(Ledger& ledger, int64_t time) {
  settle_wait(ledger, time, true);
  return ledger.input + ledger.collective + ledger.gc + ledger.paused;
}

inline void open_ledger(Ledger& ledger, std::shared_ptr<Scheduling> thread, int64_t start) {
  ledger.thread = std::move(thread);
  ledger.usage = recent_usage(*ledger.thread, start);
  if (state.host_collectives) start_waiting(ledger, now());
}

inline void open_ledger(Ledger& ledger, Thread& thread, int64_t start) {
  if (!thread.scheduling || thread.scheduling_generation != state.generation + state.forks) {
    thread.scheduling = std::make_shared<Scheduling>();
    thread.scheduling_generation = state.generation + state.forks;
    std::erase_if(state.schedulings, [](const auto& known) { return known.expired(); });
    state.schedulings.push_back(thread.scheduling);
  }
  open_ledger(ledger, thread.scheduling, start);
  ledger.input_before = std::exchange(thread.input_between_steps, 0);
  const int64_t earlier = std::exchange(thread.in_flight_at_last_step, -1);
  if (earlier >= 0) ledger.collective_before = state.time_in_flight(start) - earlier;
}

inline void close_ledger(Step& step, int64_t end) {
  Ledger& ledger = step.ledger;
  settle_wait(ledger, end, false);
  this_thread().in_flight_at_last_step = state.time_in_flight(end);
  const Usage then = ledger.usage, latest = ledger.thread ? recent_usage(*ledger.thread, end) : then;
  const bool is_eventful = ledger.input | ledger.collective | ledger.gc | ledger.input_before |
                           ledger.collective_before;
  if (std::exchange(state.has_given_times, true) && latest.at == then.at && !is_eventful) return;
  const int64_t cpu = latest.cpu - then.cpu, delay = latest.run_delay - then.run_delay;
  const bool is_known = ledger.thread && ledger.thread->is_readable();
  step.readings = {{ledger.input, ledger.collective, ledger.gc, is_known ? delay : -1,
                    ledger.input_before, ledger.collective_before, step.admitted + ledger.passes,
                    latest.at - then.at - cpu - delay, latest.process_cpu - then.process_cpu - cpu,
                    latest.wakeups - then.wakeups}};
}

inline void release_schedulings() {
  state.stepping_thread = nullptr;
  for (const auto& known : std::exchange(state.schedulings, {})) {
    if (const auto scheduling = known.lock()) scheduling->release();
  }
}

inline PyObject* take_times(PyObject*, PyObject*) {
  const Readings taken = std::exchange(this_thread().times, std::nullopt);
  if (!taken) Py_RETURN_NONE;
  const auto& t = *taken;
  return number_record(kStepTimes, {t[0], t[1], t[2], t[3], t[4], t[5], t[6], t[7], t[8], t[9],
                                    state.has_device_collectives});
}

inline PyObject* set_idle_collectives(PyObject*, PyObject* names) {
  std::vector<std::string> copied;
  for (Py_ssize_t i = 0; i < PyTuple_Size(names); ++i) {
    if (const char* name = PyUnicode_AsUTF8(PyTuple_GET_ITEM(names, i))) copied.push_back(name);
  }
  if (PyErr_Occurred()) return nullptr;
  std::lock_guard lock(state.mutex);
  state.idle_collectives.swap(copied);
  Py_RETURN_NONE;
}

inline PyObject* add_past_pause(PyObject*, PyObject* arguments) {
  unsigned long long token;
  long long start, end;
  if (!PyArg_ParseTuple(arguments, "KLL", &token, &start, &end)) return nullptr;
  std::lock_guard lock(state.mutex);
  if (Step* step = state.find_step(token)) {
    Ledger& ledger = step->ledger;
    settle_wait(ledger, end, true);
    const int64_t overlap = std::clamp<int64_t>(ledger.last_wait_end - start, 0, ledger.last_wait);
    ledger.collective -= overlap;
    ledger.last_wait -= overlap;
    ledger.paused += end - start;
  }
  Py_RETURN_NONE;
}

inline PyObject* begin_pause(PyObject*, PyObject* argument) {
  const uint64_t token = PyLong_AsUnsignedLongLongMask(argument);
  if (PyErr_Occurred()) return nullptr;
  int on_device = -1;
  if (device::marks->is_on) {
    without_gil([&] { on_device = device::begin_stretch(token, device::Stretch::kPause); });
  }
  std::lock_guard lock(state.mutex);
  if (Step* step = state.find_step(token)) {
    step->ledger.accounted_at_pause = accounted(step->ledger, now());
    step->ledger.pause_on_device = on_device;
  }
  Py_RETURN_NONE;
}

inline PyObject* end_pause(PyObject*, PyObject* arguments) {
  unsigned long long token;
  long long elapsed;
  if (!PyArg_ParseTuple(arguments, "KL", &token, &elapsed)) return nullptr;
  int on_device = -1;
  {
    std::lock_guard lock(state.mutex);
    Step* step = state.find_step(token);
    if (step && step->ledger.accounted_at_pause >= 0) {
      Ledger& ledger = step->ledger;
      const int64_t inside = accounted(ledger, now()) - std::exchange(ledger.accounted_at_pause, -1);
      ledger.paused += elapsed = std::max<int64_t>(0, elapsed - inside);
      on_device = std::exchange(ledger.pause_on_device, -1);
    }
  }
  if (on_device >= 0) without_gil([&] { device::end_stretch(token, on_device); });
  return PyLong_FromLongLong(elapsed);
}

// For gc.callbacks. One in Python would swallow what a signal handler raises after a collection.
inline PyObject* on_collection(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  if (count < 1 || !PyUnicode_Check(arguments[0]) || !state.active) Py_RETURN_NONE;
  Thread& thread = this_thread();
  if (PyUnicode_CompareWithASCIIString(arguments[0], "start") == 0) {
    thread.collecting_since = now();
  } else if (const int64_t since = std::exchange(thread.collecting_since, 0)) {
    std::unique_lock lock(state.mutex);
    Step* step = own_step(lock, thread, true);
    if (!step) step = step_of_backward(thread);
    if (step && step->ledger.accounted_at_pause < 0) step->ledger.gc += now() - since;
  }
  Py_RETURN_NONE;
}

}  // namespace tap
