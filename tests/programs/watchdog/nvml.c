// Stands in for NVIDIA's library, beneath its real Python bindings. The GPU is hot from the start,
// and has an ECC error and an Xid error once the file `gpu-fails` exists.
#include <unistd.h>

struct Event {
  void* device;
  unsigned long long type, data;
};

static int fails(void) { return !access("gpu-fails", F_OK); }

int nvmlInitWithFlags(unsigned flags) { return 0; }
int nvmlDeviceGetHandleByUUID(const char* uuid, void** handle) { return *handle = (void*)8, 0; }
int nvmlEventSetCreate(void** set) { return *set = (void*)8, 0; }
int nvmlDeviceRegisterEvents(void* handle, unsigned long long types, void* set) { return 0; }

int nvmlDeviceGetTotalEccErrors(void* handle, int kind, int counter, unsigned long long* count) {
  return *count = 5 + 2 * fails(), 0;
}

int nvmlDeviceGetCurrentClocksThrottleReasons(void* handle, unsigned long long* reasons) {
  return *reasons = 0x20, 0;
}

int nvmlEventSetWait_v2(void* set, struct Event* event, unsigned timeout) {
  static int is_told;
  const int timed_out = 10;
  if (!fails() || is_told++) return timed_out;
  return event->data = 79, 0;
}
