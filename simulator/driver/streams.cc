// The driver's calls for streams and events. Work is done before the call that submits it returns, so every stream
// is always idle and every event has always happened.
#include <memory>

#include "driver/driver.h"

using namespace sim;

// The streams of one capture share this. The graph becomes null when the capture ends.
using Capture = std::shared_ptr<CUgraph>;

struct CUstream_st {
  Capture capture;
};

struct CUevent_st {
  Capture capture;
};

namespace {

Capture capture_of(CUstream stream) {
  bool is_default = !stream || stream == CU_STREAM_LEGACY || stream == CU_STREAM_PER_THREAD;
  return is_default || !stream->capture || !*stream->capture ? nullptr : stream->capture;
}

CUresult synchronise() {
  note_synchronisation();
  return CUDA_SUCCESS;
}

}  // namespace

void sim::submit(CUstream stream, Work work) {
  if (Capture capture = capture_of(stream)) {
    add_captured_work(*capture, std::move(work));
  } else {
    work.run();
  }
}

CUresult cuStreamCreate(CUstream* stream, unsigned) {
  *stream = new CUstream_st;
  return CUDA_SUCCESS;
}

CUresult cuStreamCreateWithPriority(CUstream* stream, unsigned flags, int) { return cuStreamCreate(stream, flags); }

CUresult cuCtxGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -1;
  return CUDA_SUCCESS;
}

CUresult cuStreamDestroy(CUstream stream) {
  delete stream;
  return CUDA_SUCCESS;
}

CUresult cuStreamQuery(CUstream) { return CUDA_SUCCESS; }
CUresult cuEventQuery(CUevent) { return CUDA_SUCCESS; }
CUresult cuStreamSynchronize(CUstream) { return synchronise(); }
CUresult cuEventSynchronize(CUevent) { return synchronise(); }
CUresult cuCtxSynchronize() { return synchronise(); }

CUresult cuLaunchHostFunc(CUstream stream, CUhostFn function, void* data) {
  auto run = [=] {
    count("host_callbacks");
    function(data);
  };
  submit(stream, {CU_GRAPH_NODE_TYPE_HOST, run});
  return CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent* event, unsigned) {
  *event = new CUevent_st;
  return CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent event) {
  delete event;
  return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
  event->capture = capture_of(stream);
  return CUDA_SUCCESS;
}

// A stream joins a capture by waiting for one of its events.
CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned) {
  if (event->capture && *event->capture) stream->capture = event->capture;
  return CUDA_SUCCESS;
}

CUresult cuStreamBeginCaptureToGraph(CUstream stream, CUgraph graph, const CUgraphNode*, const CUgraphEdgeData*, size_t,
                                     CUstreamCaptureMode) {
  if (capture_of(stream)) fail("a stream begins a capture within another");
  stream->capture = std::make_shared<CUgraph>(graph);
  count("graph_captures");
  return CUDA_SUCCESS;
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
  CUgraph graph;
  cuGraphCreate(&graph, 0);
  return cuStreamBeginCaptureToGraph(stream, graph, nullptr, nullptr, 0, mode);
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
  if (!capture_of(stream)) fail("a stream ends a capture that it has not begun");
  *graph = *stream->capture;
  *stream->capture = nullptr;
  return CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  *status = capture_of(stream) ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
  return CUDA_SUCCESS;
}
