// What the tap remembers between calls from Python.
//
// Regions are touched only with the GIL. Ranges arrive without it, so whatever they touch is
// under `State::mutex`. Nothing may take the GIL, or run Python code, while holding that mutex.
#pragma once

#include <Python.h>

#include <ATen/record_function.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <cstring>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <utility>
#include <variant>
#include <vector>

#include "scheduling.h"

#ifdef Py_GIL_DISABLED
#error "the tap relies on the GIL"
#endif

namespace tap {

// These two mirror recorder.py.
constexpr size_t kBuckets = 19;
enum Result : int { kNoLookup = 0, kHit = 1, kEager = 2 };

// Python sets these; see `TAP_LIMITS` in recorder.py.
inline struct {
  long long first_calls, per_step, outside_steps, usage_interval, time_for_a_collective;
} limits{};

inline int64_t now() { return read_clock(CLOCK_MONOTONIC); }

// Bucket k holds durations of up to 2^k microseconds.
struct Histogram {
  int64_t sum = 0;
  int64_t least = INT64_MAX;
  std::array<uint64_t, kBuckets> buckets{};

  void add(int64_t nanoseconds) {
    nanoseconds = std::max<int64_t>(nanoseconds, 1);
    sum += nanoseconds;
    least = std::min(least, nanoseconds);
    const size_t bucket = std::bit_width(static_cast<uint64_t>(nanoseconds - 1) / 1000);
    ++buckets[std::min(bucket, kBuckets - 1)];
  }
};

struct Counts {
  uint64_t calls = 0, hits = 0, eager = 0;
  int64_t self_time = 0;
  Histogram lookups, pregraph;
};

// A class attribute, and the address that it had when the region last ran.
struct WatchedAttribute {
  PyObject* class_reference;
  PyObject* name;
  const void* seen;
};

struct Region {
  std::string id;
  std::string frame;  // the id without its last part: the same for all entries of one function
  long long runs = 0;
  bool ends_step = false;
  Counts counts;  // since Python last took them
  std::vector<WatchedAttribute> watched;
  long long next_hook_id = -1;
};

struct Call {
  int slot = 0;
  Result result = kNoLookup;
  int64_t lookup_start = 0, lookup_end = 0, start = 0, end = 0, pregraph_start = 0, pregraph_end = 0;
  long thread = 0;
  uint64_t step = 0;
  bool first = false;
  PyObject* context = nullptr;  // owned
};

struct Range {
  std::string name;
  int64_t start, end;
  long thread;
  bool cut;
};

struct Fold {
  uint64_t count = 0;
  int64_t time = 0, start = 0, end = 0;

  void add(int64_t from, int64_t to, int64_t duration) {
    start = count++ ? std::min(start, from) : from;
    end = std::max(end, to);
    time += duration;
  }
};

struct OpenRange;

// A step's entry in the memory shared with the courier; open_work.py has the whole layout.
struct SharedStep {
  std::atomic<int64_t> start;  // 0 while the entry is free
  int64_t token, number, epoch_and_source;
  uint64_t span_id, other_ids[3];
};
constexpr size_t kSharedStepsAt = 64 * 128 + 64, kSharedSteps = 64;
constexpr size_t kProgressAt = kSharedStepsAt + 128 * sizeof(SharedStep);
constexpr size_t kStepsBegunAt = kProgressAt + 8, kStreamReadingAt = kProgressAt + 16;
constexpr int kThreadShift = 40;  // the thread's id shares a word with the epoch

// The nanoseconds of a step by category. None is in two of them.
struct Ledger {
  int64_t input = 0, collective = 0, gc = 0, input_before = 0, collective_before = 0;
  int64_t paused = 0;               // in the categories that Python times
  int64_t accounted_at_pause = -1;  // -1 outside those
  int64_t passes = 0;               // batches fetched, and forward passes of DDP and FSDP
  int64_t waiting_since = 0, awake_then = 0;
  int64_t last_wait = 0, last_wait_end = 0;  // the latest addition to `collective`
  std::shared_ptr<Scheduling> thread;
  Usage usage;  // at the step's start
  int pause_on_device = -1;
};

using Readings = std::optional<std::array<long long, 10>>;  // as StepTimes in recorder.py

// What happened in one step.
struct Step {
  uint64_t token = 0;
  const void* task = nullptr;  // the address of the contextvars context that it was opened in
  Readings readings;
  unsigned long thread = 0;  // Python's ident of the thread that opened it
  bool is_automatic = false;
  SharedStep* shown = nullptr;
  uint64_t open_work_number = 0;
  uint32_t admitted = 0;
  bool has_first_call = false;
  Ledger ledger;
  std::vector<Call> calls;
  std::vector<Range> ranges;
  std::vector<std::shared_ptr<OpenRange>> open_ranges;  // of every thread
  // By a call's slot or a range's name, and by whether the call ran eagerly.
  std::map<std::pair<std::variant<int, std::string>, bool>, Fold> folds;
};

struct OpenCall {
  Call call;
  const void* owner;
  uint64_t generation;
  int64_t excluded;  // time in nested regions and compiles
  bool keep;
};

struct Thread {
  long id = syscall(SYS_gettid);
  unsigned long ident = PyThread_get_thread_ident();
  int64_t lookup_start = 0, lookup_end = 0;  // a lookup whose result is not known yet
  int64_t held_start = 0, held_end = 0;      // one that sent its frame to Dynamo
  const void* callback = nullptr;
  std::vector<OpenCall> open;
  std::vector<Call> nested;  // ended, and waiting for the call around them
  bool step_end_due = false;
  uint64_t context_version = 0, window = 0;
  int open_operators = 0;  // counted on a profiled thread only
  int is_autograd_thread = -1;
  int open_fetches = 0;
  int64_t input_between_steps = 0, collecting_since = 0;
  int64_t in_flight_at_last_step = -1;  // see `State::time_in_flight`
  std::shared_ptr<Scheduling> scheduling;
  uint64_t scheduling_generation = 0;
  Readings times;  // of the step that it closed last

  ~Thread();
};

// The function that eager calls from one place belong to.
struct EagerFunction {
  int slot;
  PyObject* callback_reference;  // weak: the callback holds the backend, and that may hold a model
};

struct State {
  std::atomic<bool> active{false};
  std::atomic<bool> muted{false};  // a profiler is recording the same events
  std::atomic<bool> has_device_collectives{false};
  uint64_t generation = 0;
  std::deque<Region> regions;
  std::unordered_map<std::string, int> slots;
  std::map<std::pair<const void*, std::string>, EagerFunction> eager_functions;
  int64_t allowance = 0;

  std::mutex mutex;
  std::vector<Step> steps;
  std::deque<Step> left_steps;  // the host has left these, and Python has not judged them
  // The thread of the automatic step, which an optimizer inside backward does not change.
  std::shared_ptr<Scheduling> stepping_thread;
  long stepping_thread_id = 0;
  std::deque<Call> loose;
  std::vector<PyObject*> unreleased;  // references that a thread still owned when it exited
  std::vector<std::weak_ptr<Scheduling>> schedulings;
  uint64_t forks = 0;
  int host_collectives = 0;  // in flight
  // The same without those in which a rank waits to be given work, and their time so far.
  std::vector<std::string> idle_collectives;
  int busy_collectives = 0;
  int64_t in_flight_since = 0, in_flight_before = 0;
  bool has_given_times = false;  // the first tell Python which categories are measured
  char* open_work = nullptr;
  uint64_t open_work_number = 0;  // a range can outlive the memory that it was shown in

  // Set once and kept for good: compiled code may still hold our functions.
  PyObject *set_eval_frame = nullptr, *pregraph_enter = nullptr, *pregraph_exit = nullptr,
           *profiler_globals = nullptr, *profiler_flag = nullptr, *token = nullptr,
           *context_variable = nullptr, *step_key = nullptr,
           *hook_class = nullptr, *hook_counter = nullptr, *on_step_end = nullptr,
           *record_types = nullptr;

  // The courier takes a count that stands still for a job that is stuck.
  void show_progress() {
    if (open_work) ++*reinterpret_cast<uint64_t*>(open_work + kProgressAt);
  }

  int64_t time_in_flight(int64_t time) const {
    return in_flight_before + (busy_collectives ? time - in_flight_since : 0);
  }

  Step* find_step(uint64_t token) {
    for (auto step = steps.rbegin(); token && step != steps.rend(); ++step) {
      if (step->token == token) return &*step;
    }
    return nullptr;
  }

  Step* latest_step_of(const Thread& opener) {
    for (auto step = steps.rbegin(); step != steps.rend(); ++step) {
      if (step->thread == opener.ident) return &*step;
    }
    return nullptr;
  }
};

// Never destroyed: torch's threads can outlive static destructors.
inline State& state = *new State;

// A thread has no GIL by now, so the next take_calls() releases these.
inline Thread::~Thread() {
  std::lock_guard lock(state.mutex);
  for (const OpenCall& call : open) state.unreleased.push_back(call.call.context);
  for (const Call& call : nested) state.unreleased.push_back(call.context);
}

inline bool is_profiling() {
  return PyDict_GetItem(state.profiler_globals, state.profiler_flag) == Py_True;
}

inline Thread& this_thread() {
  static thread_local Thread thread;
  return thread;
}

// Autograd's device threads work for the step that is open on the thread that called backward().
inline bool is_autograd_thread(Thread& thread) {
  if (thread.is_autograd_thread < 0) {
    char name[16] = "";
    pthread_getname_np(pthread_self(), name, sizeof name);
    thread.is_autograd_thread = std::string_view(name).starts_with("pt_autograd");
  }
  return thread.is_autograd_thread;
}

// On a thread of autograd's, the step that it works for, and otherwise null. Needs the mutex.
inline Step* step_of_backward(Thread& thread) {
  return !state.steps.empty() && is_autograd_thread(thread) ? &state.steps.back() : nullptr;
}

// Each asyncio task has a context of its own. A thread may read its own state without the GIL.
inline const void* this_task() {
  const PyThreadState* python = PyGILState_GetThisThreadState();
  return python ? python->context : nullptr;
}

// The token of the step that an OpenTelemetry context lies in, or 0. Needs the GIL.
inline uint64_t step_of(PyObject* context) {
  PyObject* token = context && PyDict_Check(context) ? PyDict_GetItem(context, state.step_key) : nullptr;
  return token ? PyLong_AsUnsignedLongLongMask(token) : 0;
}

// The step of this thread's task, or else the thread's automatic step. It lets go of the mutex
// while it takes the GIL, which it does only if it `may_ask` and the task did not open the step.
inline Step* own_step(std::unique_lock<std::mutex>& lock, const Thread& thread, bool may_ask) {
  Step* latest = state.latest_step_of(thread);
  const void* task = this_task();
  if (!latest || latest->is_automatic || !latest->task || latest->task == task) return latest;
  for (auto step = state.steps.rbegin(); step != state.steps.rend(); ++step) {
    if (step->thread == thread.ident && step->task == task) return &*step;
  }
  if (!may_ask || state.context_variable == Py_None) return latest;
  lock.unlock();
  const PyGILState_STATE gil = PyGILState_Ensure();
  PyObject* context = nullptr;
  PyContextVar_Get(state.context_variable, nullptr, &context);
  const uint64_t token = step_of(context);
  Py_XDECREF(context);
  PyGILState_Release(gil);
  lock.lock();
  return state.find_step(token);
}

// The address of a weak reference's object, or null once that has died.
inline PyObject* referent(PyObject* reference) {
#if PY_VERSION_HEX >= 0x030D0000
  PyObject* object = nullptr;
  PyWeakref_GetRef(reference, &object);
  Py_XDECREF(object);
  return object;
#else
  PyObject* object = PyWeakref_GET_OBJECT(reference);
  return object == Py_None ? nullptr : object;
#endif
}

template <typename Work>
void without_gil(Work work) {
  PyThreadState* python = PyEval_SaveThread();
  work();
  PyEval_RestoreThread(python);
}

inline void replace(PyObject*& slot, PyObject* value) {
  Py_XINCREF(value);
  Py_XDECREF(std::exchange(slot, value));
}

inline bool unpack(PyObject* arguments, std::initializer_list<PyObject**> slots) {
  if (PyTuple_GET_SIZE(arguments) != std::ssize(slots)) {
    return PyErr_Format(PyExc_TypeError, "expected %zd arguments", std::ssize(slots));
  }
  Py_ssize_t index = 0;
  for (PyObject** slot : slots) replace(*slot, PyTuple_GET_ITEM(arguments, index++));
  return true;
}

// Calls Python from a torch callback, which cannot pass an exception on. Our own errors are caught
// in Python, so one that gets here came from a signal handler and is raised again in the program.
inline void call_python(PyObject* function) {
  PyObject *type, *value, *traceback;
  PyErr_Fetch(&type, &value, &traceback);
  Py_INCREF(function);
  if (PyObject* result = PyObject_CallNoArgs(function)) {
    Py_DECREF(result);
  } else {
    auto* raised = new std::array<PyObject*, 3>;
    PyErr_Fetch(&(*raised)[0], &(*raised)[1], &(*raised)[2]);
    Py_AddPendingCall(
        [](void* pointer) {
          auto* raised = static_cast<std::array<PyObject*, 3>*>(pointer);
          PyErr_Restore((*raised)[0], (*raised)[1], (*raised)[2]);
          delete raised;
          return -1;
        },
        raised);
  }
  Py_DECREF(function);
  PyErr_Restore(type, value, traceback);
}

}  // namespace tap
