// The capture and the replay of graphs.
#include "state.h"

namespace cudasim {
namespace {

void undo(const Capture& capture) {
  for (int device = 0; device < state.count; device++)
    for (auto [start, bytes] : state.devices[device].segments) {
      void* data = host_address(reinterpret_cast<void*>(start));
      auto before = capture.memory_before.find(start);
      if (before == capture.memory_before.end())
        memset(data, POISON, bytes);
      else
        memcpy(data, before->second.data(), std::min(bytes, before->second.size()));
    }
}

}  // namespace

cudaError_t require_no_capture() {
  LOCK;
  if (thread_mode == cudaStreamCaptureModeRelaxed) return cudaSuccess;
  for (auto& capture : state.captures) {
    bool is_own = pthread_equal(capture->thread, pthread_self());
    bool is_global =
        capture->mode == cudaStreamCaptureModeGlobal && thread_mode == cudaStreamCaptureModeGlobal;
    if (is_own ? capture->mode != cudaStreamCaptureModeRelaxed : is_global) return invalidate(*capture);
  }
  return cudaSuccess;
}

}  // namespace cudasim

using namespace cudasim;

extern "C" {

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  return std::swap(*mode, thread_mode), cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t handle, cudaStreamCaptureMode mode) {
  TRY(enter());
  Simulating simulating;
  LOCK;
  if (is_default(handle)) return fail(cudaErrorStreamCaptureUnsupported);
  if (stream_of(handle).capture) return fail(cudaErrorIllegalState);
  auto capture = std::make_shared<Capture>(Capture{++state.captures_begun, mode, pthread_self(), handle});
  for (int device = 0; device < state.count; device++)
    for (auto [start, bytes] : state.devices[device].segments)
      capture->memory_before[start].assign(static_cast<char*>(host_address(reinterpret_cast<void*>(start))),
                                           bytes);
  state.captures.push_back(stream_of(handle).capture = capture);
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t handle, cudaGraph_t* graph) {
  TRY(enter());
  Simulating simulating;
  auto capture = stream_of(handle).capture;
  if (!capture) return fail(cudaErrorIllegalState);
  if (capture->origin != handle) return fail(cudaErrorStreamCaptureUnmatched);
  {
    LOCK;
    for (Stream* stream : state.streams)
      if (stream->capture == capture) stream->capture = nullptr;
    std::erase(state.captures, capture);
    undo(*capture);
    capture->memory_before.clear();
  }
  for (const Work& work : std::exchange(capture->uncaptured, {})) work();
  *graph = capture->invalidated ? nullptr : reinterpret_cast<cudaGraph_t>(capture->graph);
  return fail(capture->invalidated ? cudaErrorStreamCaptureInvalidated : cudaSuccess);
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t handle, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* graph,
                                     const cudaGraphNode_t** dependencies, const cudaGraphEdgeData** edges,
                                     size_t* count) {
  TRY(enter());
  auto capture = stream_of(handle).capture;
  *status = !capture               ? cudaStreamCaptureStatusNone
            : capture->invalidated ? cudaStreamCaptureStatusInvalidated
                                   : cudaStreamCaptureStatusActive;
  if (id) *id = capture ? capture->id : 0;
  if (graph) *graph = capture ? reinterpret_cast<cudaGraph_t>(capture->graph) : nullptr;
  if (dependencies) *dependencies = nullptr;
  if (edges) *edges = nullptr;
  if (count) *count = 0;
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t handle, cudaStreamCaptureStatus* status) {
  return cudaStreamGetCaptureInfo(handle, status);
}

CUresult cuStreamIsCapturing(CUstream handle, CUstreamCaptureStatus* status) {
  cudaStreamCaptureStatus found;
  cudaError_t error = cudaStreamIsCapturing(handle, &found);
  return *status = CUstreamCaptureStatus(found), CUresult(error);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t* nodes, size_t* count) {
  if (nodes) return fail(cudaErrorNotSupported);
  return *count = reinterpret_cast<Graph*>(graph)->nodes.size(), cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* copy, cudaGraph_t graph, unsigned long long) {
  return *copy = reinterpret_cast<cudaGraphExec_t>(new Graph(*reinterpret_cast<Graph*>(graph))), cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t stream) {
  for (const auto& [name, work] : reinterpret_cast<Graph*>(graph)->nodes) TRY(submit(stream, name, work));
  return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  return delete reinterpret_cast<Graph*>(graph), cudaSuccess;
}
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graph) {
  return delete reinterpret_cast<Graph*>(graph), cudaSuccess;
}

}  // extern "C"
