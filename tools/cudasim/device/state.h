// What the simulated runtime and driver remember, and the checks that most of their functions share.
#pragma once

#include <cuda.h>
#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstring>
#include <map>
#include <memory>
#include <mutex>
#include <unordered_map>
#include <utility>
#include <vector>

#include "device.h"

namespace cudasim {

constexpr int MOST_DEVICES = 8, SMS = 132, CLOCK_KHZ = 1755000, SHARED_BYTES = 227 * 1024;
constexpr int DEFAULT_SHARED_BYTES = 48 * 1024;
constexpr int POISON = 0xff;  // A NaN in every float format.

struct Graph {
  std::vector<std::pair<std::string, Work>> nodes;
};

// Captured work runs as any other does, since its results' shapes are needed. The end of the capture undoes
// it.
struct Capture {
  unsigned long long id;
  cudaStreamCaptureMode mode;
  pthread_t thread;
  cudaStream_t origin;
  bool invalidated = false;
  Graph* graph = new Graph;
  std::map<uintptr_t, std::string> memory_before;
  std::vector<Work> uncaptured;  // What other streams did meanwhile, which must not be undone.
};

struct Stream {
  int device = 0, priority = 0;
  double clock_us = 0;
  std::shared_ptr<Capture> capture;
};

struct Event {
  int device;
  bool has_timing, recorded = false;
  double clock_us = 0;
  std::shared_ptr<Capture> capture;
};

struct Device {
  bool has_context = false;
  Stream default_stream;
  std::map<uintptr_t, size_t> segments;
};

// kernels.py's functions, which parse and execute PTX.
using Loader = int (*)(const char* image, size_t bytes, int* threads, int* parameter_bytes, int room);
using Executor = int (*)(int id, int device, void* stream, const unsigned* grid, unsigned shared_bytes,
                         const uint64_t* parameters, double* us);

struct State {
  std::recursive_mutex mutex;  // Never held while work runs, since work may wait for Python's lock.
  Device devices[MOST_DEVICES];
  std::vector<Stream*> streams;
  std::vector<std::shared_ptr<Capture>> captures;
  std::map<uintptr_t, size_t> pinned;
  std::unordered_map<const void*, const char*> native_names;
  unsigned long long captures_begun = 0;
  pid_t owner = 0;
  int count = 0;
  size_t memory_bytes = setting("CUDASIM_MEMORY_MB", 80 * 1024) * (1 << 20);
  std::atomic<cudaError_t> sticky{cudaSuccess};
  std::atomic<bool> is_dry_run{false};
  Loader load = nullptr;
  Executor execute = nullptr;
};

inline State& state = *new State;  // Never destroyed: torch calls in while the process exits.
#define LOCK std::lock_guard<std::recursive_mutex> lock(state.mutex)

inline thread_local int context = -1;  // The device whose primary context is current. A new thread has none.
inline thread_local cudaError_t last_error = cudaSuccess;
inline thread_local cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;
inline thread_local double simulating_seconds = 0;

inline cudaError_t fail(cudaError_t error) { return error ? last_error = error : error; }
#define TRY(call) \
  if (cudaError_t error = (call)) return fail(error)
#define TRY_DRIVER(call) \
  if (cudaError_t error = (call)) return CUresult(error)

// Keeps count of the time that this thread spends on the device's work.
struct Simulating {
  std::chrono::steady_clock::time_point began = std::chrono::steady_clock::now();
  double before = simulating_seconds;
  ~Simulating() {
    simulating_seconds =
        before + std::chrono::duration<double>(std::chrono::steady_clock::now() - began).count();
  }
};

inline uintptr_t arena(int device) { return uintptr_t(device + 1) << ARENA_BITS; }
inline int current_device() { return std::max(context, 0); }

// Adds a line to the file that CUDASIM_TRACE names, which all processes share.
void trace(int device, const void* stream, const char* what);

// As with a real driver, the child of a fork cannot use what its parent has initialised.
cudaError_t initialise();

// What most of the runtime's functions do first.
cudaError_t enter();

// For the calls that CUDA deems unsafe during a capture, whatever their stream.
cudaError_t require_no_capture();

inline bool is_default(cudaStream_t handle) { return uintptr_t(handle) <= uintptr_t(cudaStreamPerThread); }

inline Stream& stream_of(cudaStream_t handle) {
  return is_default(handle) ? state.devices[current_device()].default_stream
                            : *reinterpret_cast<Stream*>(handle);
}

inline cudaError_t invalidate(Capture& capture, cudaError_t error = cudaErrorStreamCaptureUnsupported) {
  capture.invalidated = true;
  return error;
}

}  // namespace cudasim
