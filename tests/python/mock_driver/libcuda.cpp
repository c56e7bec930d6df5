// Stands in for libcuda.so.1, with the version in MOCK_VERSION and a GPU for each number in MOCK_GPUS. It runs nothing.
#include <cstdio>
#include <cstdlib>
#include <sstream>
#include <vector>

namespace {

constexpr int kInvalidContext = 201;
constexpr int kNoDevice = 100;

struct Gpu {
  int capability;
  bool has_context = false;
};

std::vector<Gpu> gpus = [] {
  std::vector<Gpu> listed;
  std::istringstream numbers(std::getenv("MOCK_GPUS"));
  for (int capability = 0; numbers >> capability;) listed.push_back({capability});
  return listed;
}();

std::vector<Gpu*> contexts;  // the current one is last

template <class T>
int answer(T* place, T value) {
  *place = value;
  return 0;
}

}  // namespace

extern "C" {

int cuInit(unsigned /*flags*/) { return gpus.empty() ? kNoDevice : 0; }
int cuDriverGetVersion(int* version) { return answer(version, std::atoi(std::getenv("MOCK_VERSION"))); }
int cuGetErrorString(int status, const char** text) { return answer(text, status == kNoDevice ? "no device" : "?"); }
int cuDeviceGetCount(int* count) { return answer(count, static_cast<int>(gpus.size())); }
int cuDeviceGet(int* device, int index) { return answer(device, index); }

int cuDeviceGetName(char* name, int bytes, int device) {
  std::snprintf(name, bytes, "Mock %d", gpus.at(device).capability);
  return 0;
}

int cuDeviceGetAttribute(int* value, int attribute, int device) {
  constexpr int kMajor = 75;
  return answer(value, attribute == kMajor ? gpus.at(device).capability / 10 : gpus.at(device).capability % 10);
}

int cuDevicePrimaryCtxRetain(Gpu** context, int device) {
  gpus.at(device).has_context = true;
  return answer(context, &gpus.at(device));
}

int cuCtxGetDevice(int* device) {
  return contexts.empty() ? kInvalidContext : answer(device, static_cast<int>(contexts.back() - gpus.data()));
}

int cuCtxPushCurrent_v2(Gpu* context) {
  contexts.push_back(context);
  return 0;
}

int cuCtxPopCurrent_v2(Gpu** context) {
  *context = contexts.back();
  contexts.pop_back();
  return 0;
}

int mock_has_context(int device) { return gpus.at(device).has_context ? 1 : 0; }
}
