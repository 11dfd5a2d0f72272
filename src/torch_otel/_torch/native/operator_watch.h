// Tells whether a thread that begins no step, range or compiled call still runs operators.
// The callback taxes every operator, so it is registered only for as long as Python is asking.
#pragma once

#include "state.h"

namespace tap {

constexpr unsigned long kAnyThread = -1;

inline struct {
  std::atomic<unsigned long> thread{0};
  std::atomic<bool> has_seen_one{false};
  at::CallbackHandle handle = 0;
} operator_watch;

inline std::unique_ptr<at::ObserverContext> on_watched_operator(const at::RecordFunction& function) {
  // A loop that polls a flag in a tensor runs only these.
  const std::string_view name = function.name();
  if (name == "aten::item" || name == "aten::_local_scalar_dense" || name == "aten::is_nonzero") {
    return nullptr;
  }
  Thread& thread = this_thread();
  const unsigned long watched = operator_watch.thread;
  if (watched == kAnyThread || watched == thread.ident || is_autograd_thread(thread)) {
    operator_watch.has_seen_one = true;
  }
  return nullptr;
}

inline PyObject* watch_operators(PyObject*, PyObject* argument) {
  const unsigned long thread = PyLong_AsUnsignedLongMask(argument);
  if (PyErr_Occurred()) return nullptr;
  operator_watch.thread = thread;
  if (thread && !operator_watch.handle) {
    operator_watch.has_seen_one = false;
    operator_watch.handle = at::addGlobalCallback(
        at::RecordFunctionCallback(on_watched_operator).scopes({at::RecordScope::FUNCTION}));
  } else if (!thread && operator_watch.handle) {
    at::removeCallback(std::exchange(operator_watch.handle, 0));
  }
  return PyBool_FromLong(operator_watch.has_seen_one.exchange(false));
}

}  // namespace tap
