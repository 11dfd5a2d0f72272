// The module's functions that ask the accelerator. Each lets go of the GIL while it does.
#pragma once

#include <c10/core/CachingDeviceAllocator.h>
#include <torch/csrc/api/include/torch/version.h>

#include "device_steps.h"
#include "steps.h"
#include "stream_watch.h"

namespace tap {

inline PyObject* time_device(PyObject*, PyObject* name) {
  const char* type = name == Py_None ? "" : PyUnicode_AsUTF8(name);
  if (!type) return nullptr;
  without_gil([&] {
    device::Marks& marks = *device::marks;
    device::guarded([&] {
      for (const auto& step : std::exchange(marks.open, {})) marks.recycle(step);
    });
    ++marks.starts;
    marks.is_on = *type;
    device::guarded([&] {
      marks.failure.clear();
      marks.driver = device::Driver::find();
      marks.backend = c10::impl::getDeviceGuardImpl(c10::Device(type).type());
      device::start_watching_stream(marks.backend->type());
    });
  });
  Py_RETURN_NONE;
}

inline PyObject* device_failure(PyObject*, PyObject*) {
  std::string failure;
  without_gil([&] {
    std::lock_guard lock(device::marks->mutex);
    failure = device::marks->failure;
  });
  return text(failure);
}

inline PyObject* set_capturing(PyObject*, PyObject* is_capturing) {
  without_gil([&] {
    std::lock_guard lock(device::marks->mutex);
    device::marks->is_capturing = is_capturing == Py_True;
  });
  Py_RETURN_NONE;
}

inline PyObject* start_on_device(PyObject*, PyObject* argument) {
  const uint64_t token = PyLong_AsUnsignedLongLongMask(argument);
  if (PyErr_Occurred()) return nullptr;
  std::vector<device::Result> results;
  without_gil([&] {
    device::guarded([&] {
      if (const auto stream = device::usable_stream()) {
        device::collect(*stream, results);
        if (token) device::begin_step(token, *stream);
      }
    });
  });
  return to_list(results, [](const device::Result& r) {
    return number_record(kDeviceStep, {static_cast<int64_t>(r.token), r.start, r.duration, r.gap,
                                       r.starved_before, r.input, r.paused, r.collective, r.exposed,
                                       r.queued, r.before_backward, r.queued_before_backward,
                                       r.backward, r.optimizer});
  });
}

inline PyObject* end_on_device(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  if (!has_arguments(count, 2)) return nullptr;
  const uint64_t token = PyLong_AsUnsignedLongLongMask(arguments[0]);
  if (PyErr_Occurred()) return nullptr;
  bool is_timed = false;
  without_gil([&] {
    device::guarded([&] { is_timed = device::end_step(token, arguments[1] == Py_True); });
  });
  return PyBool_FromLong(is_timed);
}

inline PyObject* call_marked(PyObject* self, PyObject* const* arguments, Py_ssize_t count,
                             PyObject* keywords) {
  uint64_t token = 0;
  int stretch = -1;
  if (device::marks->is_on) {
    Thread& thread = this_thread();
    std::unique_lock lock(state.mutex);
    const Step* step = own_step(lock, thread, true);
    if (!step) step = step_of_backward(thread);
    token = step ? step->token : 0;
  }
  if (token) {
    const auto kind = static_cast<device::Stretch::Kind>(PyLong_AsLong(PyTuple_GET_ITEM(self, 1)));
    without_gil([&] { stretch = device::begin_stretch(token, kind); });
  }
  PyObject* result = PyObject_Vectorcall(PyTuple_GET_ITEM(self, 0), arguments, count, keywords);
  if (stretch >= 0) without_gil([&] { device::end_stretch(token, stretch); });
  return result;
}

// A wrapper in Python would have a frame, and pybind11 tells from the calling frame whether a
// subclass's method is calling its base's. `super().wait()` would then call itself for ever.
inline PyObject* marked(PyObject*, PyObject* arguments) {
  static PyMethodDef definition = {
      "marked", reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(call_marked)),
      METH_FASTCALL | METH_KEYWORDS, nullptr};
  PyObject* original;
  int kind, is_method;
  if (!PyArg_ParseTuple(arguments, "Oip", &original, &kind, &is_method)) return nullptr;
  PyObject* function = PyCFunction_New(&definition, arguments);
  if (!function || !is_method) return function;
  PyObject* method = PyInstanceMethod_New(function);
  Py_DECREF(function);
  return method;
}

// Torch's own binding keeps the GIL while it queries the event of each open entry (2.8 to 2.16).
inline PyObject* dump_nccl_record(PyObject*, PyObject*) {
  std::optional<std::string> dump;
  without_gil([&] {
    try {
      const device::BesideCaptures beside(device::Driver::find());
      const auto read = device::loaded_function<std::string(bool, bool)>(
          "libtorch_cuda.so", "_ZN4c10d20dump_nccl_trace_jsonB5cxx11Ebb");
      if (read && _GLIBCXX_USE_CXX11_ABI) dump = read(true, false);
    } catch (const std::exception&) {  // the counts of collectives still tell who waits
    }
  });
  return dump ? PyBytes_FromStringAndSize(dump->data(), dump->size()) : Py_NewRef(Py_None);
}

// Torch's own binding keeps the GIL while it waits for the allocator's lock (2.8 to 2.14).
inline PyObject* device_memory(PyObject*, PyObject* arguments) {
#if TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 9
  const char* type;
  int index;
  if (!PyArg_ParseTuple(arguments, "si", &type, &index)) return nullptr;
  long long allocated = 0, reserved = 0;
  std::optional<std::string> failure;
  without_gil([&] {
    try {
      auto* allocator = c10::getDeviceAllocator(c10::Device(type).type());
      if (!allocator->initialized()) return;
      const auto stats = allocator->getDeviceStats(index);
      allocated = stats.allocated_bytes[0].current;
      reserved = stats.reserved_bytes[0].current;
    } catch (const std::exception& error) {
      failure = error.what();
    }
  });
  if (failure) return PyErr_Format(PyExc_RuntimeError, "%s", failure->c_str());
  return Py_BuildValue("(LL)", allocated, reserved);
#else
  Py_RETURN_NONE;
#endif
}

}  // namespace tap
