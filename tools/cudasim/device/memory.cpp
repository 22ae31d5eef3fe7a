// The cards' memory, pinned memory, and copies.
#include <sys/mman.h>

#include "state.h"

namespace cudasim {
namespace {

constexpr size_t PAGE = 2 << 20, MOST_POISONED_BYTES = 4 << 20;

bool contains(const std::map<uintptr_t, size_t>& ranges, const void* pointer) {
  auto after = ranges.upper_bound(uintptr_t(pointer));
  return after != ranges.begin() && uintptr_t(pointer) - std::prev(after)->first < std::prev(after)->second;
}

// Or -1.
int device_holding(const void* pointer) {
  LOCK;
  int device = int(uintptr_t(pointer) >> ARENA_BITS) - 1;
  return device >= 0 && device < state.count && contains(state.devices[device].segments, pointer) ? device
                                                                                                  : -1;
}

void* reachable(const void* pointer) {
  return device_holding(pointer) < 0 ? const_cast<void*>(pointer) : host_address(pointer);
}

}  // namespace

}  // namespace cudasim

using namespace cudasim;

extern "C" {

// From the start of a device's memory to the end of its last allocation.
size_t cudasim_extent(int device) {
  LOCK;
  auto& segments = state.devices[device].segments;
  return segments.empty() ? 0 : segments.rbegin()->first + segments.rbegin()->second - arena(device);
}

cudaError_t cudaMalloc(void** pointer, size_t bytes) {
  TRY(enter());
  TRY(require_no_capture());
  if (!bytes) return *pointer = nullptr, cudaSuccess;
  Simulating simulating;
  LOCK;
  auto& segments = state.devices[context].segments;
  uintptr_t start = arena(context);
  for (auto [taken, size] : segments) {
    if (start + bytes <= taken) break;
    start = (taken + size + PAGE - 1) / PAGE * PAGE;
  }
  if (start + bytes > arena(context) + state.memory_bytes) return fail(cudaErrorMemoryAllocation);
  segments[start] = bytes;
  *pointer = reinterpret_cast<void*>(start);
  memset(host_address(*pointer), POISON, std::min(bytes, MOST_POISONED_BYTES));
  return cudaSuccess;
}

cudaError_t cudaFree(void* pointer) {
  TRY(enter());
  if (!pointer) return cudaSuccess;
  TRY(require_no_capture());
  LOCK;
  int device = device_holding(pointer);
  if (device < 0 || !state.devices[device].segments.count(uintptr_t(pointer)))
    return fail(cudaErrorInvalidValue);
  size_t bytes = state.devices[device].segments.extract(uintptr_t(pointer)).mapped();
  madvise(host_address(pointer), bytes, MADV_DONTNEED);
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  TRY(enter());
  LOCK;
  *free = *total = state.memory_bytes;
  for (auto [start, bytes] : state.devices[context].segments) *free -= bytes;
  return cudaSuccess;
}

cudaError_t cudaHostRegister(void* pointer, size_t bytes, unsigned) {
  TRY(enter());
  LOCK;
  return state.pinned[uintptr_t(pointer)] = bytes, cudaSuccess;
}

cudaError_t cudaHostUnregister(void* pointer) {
  LOCK;
  return state.pinned.erase(uintptr_t(pointer)), cudaSuccess;
}

cudaError_t cudaHostAlloc(void** pointer, size_t bytes, unsigned flags) {
  TRY(require_no_capture());
  if (posix_memalign(pointer, 4096, bytes)) return fail(cudaErrorMemoryAllocation);
  return cudaHostRegister(*pointer, bytes, flags);
}

cudaError_t cudaFreeHost(void* pointer) { return cudaHostUnregister(pointer), free(pointer), cudaSuccess; }

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* facts, const void* pointer) {
  TRY(initialise());
  LOCK;
  *facts = {};
  int device = device_holding(pointer);
  facts->device = std::max(device, 0);
  if (device >= 0)
    facts->type = cudaMemoryTypeDevice, facts->devicePointer = const_cast<void*>(pointer);
  else if (contains(state.pinned, pointer))
    facts->type = cudaMemoryTypeHost, facts->hostPointer = const_cast<void*>(pointer);
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind, cudaStream_t stream) {
  return submit(stream, "memcpy", [to = reachable(to), from = reachable(from), bytes] {
    return memmove(to, from, bytes), cost_us(2.0 * bytes);
  });
}

cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t bytes, cudaStream_t stream) {
  return cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream);
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  TRY(require_no_capture());
  return cudaMemcpyAsync(to, from, bytes, kind, nullptr);
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t stream) {
  return submit(stream, "memset",
                [=, to = reachable(to)] { return memset(to, value, bytes), cost_us(bytes); });
}

cudaError_t cudaMemset(void* to, int value, size_t bytes) {
  return cudaMemsetAsync(to, value, bytes, nullptr);
}

CUresult cuPointerGetAttribute(void* result, CUpointer_attribute which, CUdeviceptr pointer) {
  if (which != CU_POINTER_ATTRIBUTE_DEVICE_POINTER) return CUDA_ERROR_NOT_SUPPORTED;
  if (device_holding(reinterpret_cast<void*>(pointer)) < 0) return CUDA_ERROR_INVALID_VALUE;
  return *static_cast<CUdeviceptr*>(result) = pointer, CUDA_SUCCESS;
}

}  // extern "C"
