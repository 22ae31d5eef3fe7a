// The cards: what they say of themselves, their contexts, and their errors.
#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <sstream>

#include "state.h"

namespace cudasim {
namespace {

// The cards that CUDA_VISIBLE_DEVICES leaves, by their own numbers.
std::vector<int> visible_cards() {
  int all = std::min<int>(setting("CUDASIM_DEVICES", 1), MOST_DEVICES);
  std::vector<int> cards;
  if (const char* list = getenv("CUDA_VISIBLE_DEVICES")) {
    std::stringstream words(list);
    for (std::string word; getline(words, word, ',') && isdigit(word[0]) && atoi(word.c_str()) < all;)
      cards.push_back(atoi(word.c_str()));
  } else {
    for (int card = 0; card < all; card++) cards.push_back(card);
  }
  return cards;
}

cudaError_t create_context(int device) {
  if (cudaError_t error = initialise()) return error;
  if (device < 0 || device >= state.count) return cudaErrorInvalidDevice;
  if (state.devices[device].has_context) return cudaSuccess;
  LOCK;
  if (std::exchange(state.devices[device].has_context, true)) return cudaSuccess;
  trace(device, nullptr, "new context");
  auto start = reinterpret_cast<void*>(arena(device));
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED_NOREPLACE;
  if (mmap(start, state.memory_bytes, PROT_NONE, flags, -1, 0) == MAP_FAILED ||
      mmap(host_address(start), state.memory_bytes, PROT_READ | PROT_WRITE, flags, -1, 0) == MAP_FAILED) {
    perror("cudasim: cannot reserve the device's addresses");
    abort();
  }
  return cudaSuccess;
}

int l2_bytes() { return setting("CUDASIM_L2_KB", 64) * 1024; }

// The runtime and the driver number these alike.
int attribute(int which) {
  switch (which) {
    case cudaDevAttrMaxThreadsPerBlock: return 1024;
    case cudaDevAttrMaxSharedMemoryPerBlock: return DEFAULT_SHARED_BYTES;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return SHARED_BYTES;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return SHARED_BYTES + 1024;
    case cudaDevAttrMaxRegistersPerBlock:
    case cudaDevAttrMaxRegistersPerMultiprocessor: return 65536;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return 2048;
    case cudaDevAttrMaxBlocksPerMultiprocessor: return 32;
    case cudaDevAttrReservedSharedMemoryPerBlock: return 1024;
    case cudaDevAttrWarpSize: return 32;
    case cudaDevAttrMultiProcessorCount: return SMS;
    case cudaDevAttrClockRate: return CLOCK_KHZ;
    case cudaDevAttrMemoryClockRate: return 2619000;
    case cudaDevAttrGlobalMemoryBusWidth: return 5120;
    case cudaDevAttrL2CacheSize: return l2_bytes();
    case cudaDevAttrComputeCapabilityMajor: return 9;
    default: return 0;
  }
}

CUresult not_supported() { return CUDA_ERROR_NOT_SUPPORTED; }

}  // namespace

double setting(const char* name, double otherwise) {
  const char* text = getenv(name);
  return text && *text ? atof(text) : otherwise;
}

cudaError_t initialise() {
  if (!state.owner) {
    LOCK;
    state.count = visible_cards().size();
    for (int device = 0; device < MOST_DEVICES; device++)
      state.devices[device].default_stream.device = device;
    state.owner = getpid();
  }
  return state.owner != getpid() ? cudaErrorInitializationError
         : state.count           ? cudaSuccess
                                 : cudaErrorNoDevice;
}

cudaError_t enter() {
  if (cudaError_t error = create_context(current_device())) return error;
  context = current_device();
  return state.sticky;
}

}  // namespace cudasim

using namespace cudasim;

extern "C" {

// ---- Runtime: devices and errors

cudaError_t cudaDriverGetVersion(int* version) { return *version = CUDART_VERSION, cudaSuccess; }
cudaError_t cudaRuntimeGetVersion(int* version) { return *version = CUDART_VERSION, cudaSuccess; }
cudaError_t cudaPeekAtLastError() { return state.sticky ? state.sticky.load() : last_error; }

cudaError_t cudaGetLastError() {
  cudaError_t error = cudaPeekAtLastError();
  return last_error = cudaSuccess, error;
}

cudaError_t cudaGetDeviceCount(int* count) {
  TRY(initialise());
  return *count = state.count, cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  TRY(initialise());
  return *device = current_device(), cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  TRY(create_context(device));
  return context = device, cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int) {
  return *value = attribute(which), cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* card, int device) {
  TRY(initialise());
  if (device < 0 || device >= state.count) return fail(cudaErrorInvalidDevice);
  *card = {};
  strcpy(card->name, "Simulated H100");  // tconv knows by this name that its times are no timings.
  memset(card->uuid.bytes, 0xc0 + visible_cards().at(device), sizeof card->uuid.bytes);
  card->major = 9, card->multiProcessorCount = SMS, card->warpSize = 32;
  card->totalGlobalMem = state.memory_bytes, card->l2CacheSize = l2_bytes(), card->memoryBusWidth = 5120;
  card->sharedMemPerBlock = DEFAULT_SHARED_BYTES, card->sharedMemPerBlockOptin = SHARED_BYTES;
  card->sharedMemPerMultiprocessor = SHARED_BYTES + 1024;
  card->regsPerBlock = card->regsPerMultiprocessor = 65536;
  card->maxThreadsPerBlock = card->maxThreadsDim[0] = card->maxThreadsDim[1] = 1024,
  card->maxThreadsDim[2] = 64;
  card->maxThreadsPerMultiProcessor = 2048, card->maxBlocksPerMultiProcessor = 32;
  card->maxGridSize[0] = INT32_MAX, card->maxGridSize[1] = card->maxGridSize[2] = 65535;
  card->unifiedAddressing = 1, card->pciBusID = device;
  return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) { return *can = 0, cudaSuccess; }

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult* status) {
  // torch insists on finding many functions that it then never calls.
  void* own = dlsym(RTLD_DEFAULT, name);
  *function = own ? own : reinterpret_cast<void*>(not_supported);
  if (status) *status = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

// ---- Driver: contexts. A context's handle is its device's number plus 1. Errors have the runtime's numbers.

CUresult cuInit(unsigned) { return CUresult(initialise()); }
CUresult cuDriverGetVersion(int* version) { return *version = CUDART_VERSION, CUDA_SUCCESS; }
CUresult cuDeviceGetCount(int* count) { return CUresult(cudaGetDeviceCount(count)); }
CUresult cuDeviceGet(CUdevice* device, int number) { return *device = number, CUresult(initialise()); }
CUresult cuCtxGetLimit(size_t* value, CUlimit) { return *value = 0, CUDA_SUCCESS; }
CUresult cuCtxSetLimit(CUlimit, size_t) { return CUDA_SUCCESS; }
CUresult cuCtxSetCurrent(CUcontext handle) { return context = int(uintptr_t(handle)) - 1, CUDA_SUCCESS; }

CUresult cuCtxGetCurrent(CUcontext* handle) {
  return *handle = reinterpret_cast<CUcontext>(uintptr_t(context + 1)), CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice* device) {
  return *device = context, context < 0 ? CUDA_ERROR_INVALID_CONTEXT : CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* handle, CUdevice device) {
  return *handle = reinterpret_cast<CUcontext>(uintptr_t(device + 1)), CUresult(create_context(device));
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
  return *flags = 0, *active = state.devices[device].has_context, CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice) {
  return *value = attribute(which), CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult error, const char** text) {
  auto of_runtime = reinterpret_cast<const char* (*)(int)>(dlsym(RTLD_DEFAULT, "cudaGetErrorString"));
  return *text = of_runtime ? of_runtime(error) : "an error of the simulated device", CUDA_SUCCESS;
}

}  // extern "C"
