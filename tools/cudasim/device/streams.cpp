// Streams and events. Every stream is taken to be non-blocking, as torch's are.
#include <unistd.h>

#include "state.h"

namespace cudasim {

double cost_us(double bytes) { return 2 + bytes / 3e6; }

void trace(int device, const void* stream, const char* what) {
  static FILE* file = getenv("CUDASIM_TRACE") ? fopen(getenv("CUDASIM_TRACE"), "a") : nullptr;
  if (file) fprintf(file, "pid %d cuda:%d stream %p %s\n", getpid(), device, stream, what), fflush(file);
}

bool is_capturing(cudaStream_t stream) { return bool(stream_of(stream).capture); }

cudaError_t submit(cudaStream_t handle, const std::string& name, const Work& work, const Work& replay) {
  TRY(enter());
  Stream& stream = stream_of(handle);
  if (stream.capture && stream.capture->invalidated) return fail(cudaErrorStreamCaptureInvalidated);
  trace(stream.device, handle, (stream.capture ? name + " (captured)" : name).c_str());
  double us = (Simulating(), work());
  LOCK;
  if (stream.capture) {
    stream.capture->graph->nodes.emplace_back(name, replay ? replay : work);
  } else {
    stream.clock_us += us;
    for (auto& capture : state.captures) capture->uncaptured.push_back(replay ? replay : work);
  }
  return cudaSuccess;
}

}  // namespace cudasim

using namespace cudasim;

extern "C" {

double cudasim_simulating_seconds() { return simulating_seconds; }

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  return *least = 0, *greatest = -5, cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* handle, unsigned, int priority) {
  TRY(enter());
  LOCK;
  state.streams.push_back(new Stream{context, priority});
  return *handle = reinterpret_cast<cudaStream_t>(state.streams.back()), cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* handle, unsigned flags) {
  return cudaStreamCreateWithPriority(handle, flags, 0);
}

cudaError_t cudaStreamCreate(cudaStream_t* handle) { return cudaStreamCreateWithPriority(handle, 0, 0); }
cudaError_t cudaStreamDestroy(cudaStream_t) { return cudaSuccess; }

cudaError_t cudaStreamGetPriority(cudaStream_t handle, int* priority) {
  return *priority = stream_of(handle).priority, cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t handle) {
  TRY(enter());
  if (auto capture = stream_of(handle).capture) return fail(invalidate(*capture));
  return fail(require_no_capture());
}

cudaError_t cudaStreamQuery(cudaStream_t handle) { return cudaStreamSynchronize(handle); }

cudaError_t cudaDeviceSynchronize() {
  TRY(enter());
  LOCK;
  double latest = stream_of(nullptr).clock_us;
  for (Stream* stream : state.streams) {
    if (stream->device != context) continue;
    if (stream->capture) return fail(invalidate(*stream->capture));
    latest = std::max(latest, stream->clock_us);
  }
  stream_of(nullptr).clock_us = latest;
  for (Stream* stream : state.streams)
    if (stream->device == context) stream->clock_us = latest;
  return cudaSuccess;
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void* data) {
  return submit(stream, "host function", [=] { return function(data), 0.0; });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* handle, unsigned flags) {
  TRY(enter());
  return *handle = reinterpret_cast<cudaEvent_t>(new Event{context, !(flags & cudaEventDisableTiming)}),
         cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t* handle) { return cudaEventCreateWithFlags(handle, 0); }
cudaError_t cudaEventDestroy(cudaEvent_t handle) {
  return delete reinterpret_cast<Event*>(handle), cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t handle, cudaStream_t on, unsigned) {
  TRY(enter());
  LOCK;
  Event& event = *reinterpret_cast<Event*>(handle);
  Stream& stream = stream_of(on);
  if (event.device != stream.device) return fail(cudaErrorInvalidResourceHandle);
  event.recorded = true, event.clock_us = stream.clock_us, event.capture = stream.capture;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return cudaEventRecordWithFlags(event, stream, 0);
}

cudaError_t cudaEventSynchronize(cudaEvent_t handle) {
  TRY(enter());
  if (auto capture = reinterpret_cast<Event*>(handle)->capture)
    return fail(invalidate(*capture, cudaErrorCapturedEvent));
  return fail(require_no_capture());
}

cudaError_t cudaEventQuery(cudaEvent_t handle) { return cudaEventSynchronize(handle); }

cudaError_t cudaEventElapsedTime(float* ms, cudaEvent_t first, cudaEvent_t second) {
  TRY(enter());
  Event &start = *reinterpret_cast<Event*>(first), &end = *reinterpret_cast<Event*>(second);
  for (Event* event : {&start, &end})
    if (!event->has_timing || !event->recorded || event->capture || event->device != start.device)
      return fail(cudaErrorInvalidResourceHandle);
  return *ms = (end.clock_us - start.clock_us) / 1e3, cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t handle, cudaEvent_t awaited, unsigned) {
  TRY(enter());
  LOCK;
  Stream& stream = stream_of(handle);
  Event& event = *reinterpret_cast<Event*>(awaited);
  if (event.capture && std::ranges::count(state.captures, event.capture)) {
    if (is_default(handle)) return fail(invalidate(*event.capture, cudaErrorStreamCaptureImplicit));
    if (stream.capture && stream.capture != event.capture)
      return fail(invalidate(*event.capture, cudaErrorStreamCaptureMerge));
    stream.capture = event.capture;
  } else if (stream.capture && event.recorded) {
    return fail(invalidate(*stream.capture, cudaErrorStreamCaptureIsolation));
  }
  stream.clock_us = std::max(stream.clock_us, event.clock_us);
  return cudaSuccess;
}

}  // extern "C"
