// What the tap has recorded, as the named tuples of recorder.py.
#pragma once

#include "state.h"

namespace tap {

// Positions in RECORD_TYPES.
enum RecordType {
  kCall, kRange, kFold, kStepEvents, kDurations, kCounts, kLastRun, kStepTimes, kDeviceStep
};

// Does what NamedTuple._make does, without its Python frame.
template <typename... Fields>
PyObject* record(RecordType type, const char* format, Fields... fields) {
  PyObject* arguments = Py_BuildValue("(N)", Py_BuildValue(format, fields...));
  if (!arguments) return nullptr;
  auto* wanted = reinterpret_cast<PyTypeObject*>(PyTuple_GET_ITEM(state.record_types, type));
  PyObject* made = PyTuple_Type.tp_new(wanted, arguments, nullptr);
  Py_DECREF(arguments);
  return made;
}

// The same for whole numbers alone, in a third of the time.
inline PyObject* number_record(RecordType type, std::initializer_list<int64_t> fields) {
  auto* wanted = reinterpret_cast<PyTypeObject*>(PyTuple_GET_ITEM(state.record_types, type));
  PyObject* made = wanted->tp_alloc(wanted, std::ssize(fields));
#if PY_VERSION_HEX >= 0x030E0000
  if (made) reinterpret_cast<PyTupleObject*>(made)->ob_hash = -1;
#endif
  for (Py_ssize_t i = 0; made && i < std::ssize(fields); ++i) {
    PyObject* number = PyLong_FromLongLong(fields.begin()[i]);
    PyTuple_SET_ITEM(made, i, number);
    if (!number) Py_CLEAR(made);
  }
  return made;
}

template <typename Items, typename Convert>
PyObject* to_list(const Items& items, Convert convert) {
  PyObject* list = PyList_New(0);
  for (const auto& item : items) {
    PyObject* converted = list ? convert(item) : nullptr;
    if (!converted || PyList_Append(list, converted) < 0) Py_CLEAR(list);
    Py_XDECREF(converted);
  }
  return list;
}

inline PyObject* text(const std::string& value) {
  return PyUnicode_DecodeUTF8(value.data(), value.size(), "replace");
}

// Hands each call's reference to its context over to the list.
template <typename Calls>
PyObject* call_list(const Calls& calls, int64_t clock_offset) {
  const auto at = [=](int64_t time) { return time ? time + clock_offset : 0; };
  return to_list(calls, [&](const Call& call) {
    return record(kCall, "(iiLLLLLLlN)", call.slot, call.result, at(call.lookup_start),
                  at(call.lookup_end), at(call.start), at(call.end), at(call.pregraph_start),
                  at(call.pregraph_end), call.thread,
                  call.context ? call.context : Py_NewRef(Py_None));
  });
}

inline PyObject* durations(const Histogram& histogram) {
  if (!histogram.sum) Py_RETURN_NONE;
  return record(kDurations, "(LLN)", histogram.sum, histogram.least,
                to_list(histogram.buckets, PyLong_FromUnsignedLongLong));
}

}  // namespace tap
