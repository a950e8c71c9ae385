// Streams, each a host thread; events; and graphs. One mutex guards all of them, but no running work.
#include <condition_variable>
#include <cstdlib>
#include <deque>
#include <memory>
#include <mutex>
#include <set>
#include <thread>
#include <vector>

#include "driver.h"

namespace sim {
namespace {

using Lock = std::unique_lock<std::mutex>;
using NodeSet = std::set<size_t>;

// Under Windows, the driver hands this many queued calls to the GPU by itself.
constexpr size_t BATCH = 64;

// A point in a stream's queue.
struct Marker {
    bool reached = false;
    u64 time_ns = 0;
    std::condition_variable changed;
    // Valid until the marker is reached.
    Stream* stream = nullptr;
};

// Queued work, and the markers that are reached when it ends.
struct Entry {
    Work work;
    std::vector<std::shared_ptr<Marker>> markers;
};

struct Node {
    Work work;
    NodeSet after;
};

struct Capture {
    std::vector<Node> nodes;
    // The first began the capture. Empty once it has ended.
    std::vector<Stream*> streams;
    bool invalid = false;
};

// Replays alternate between two orders that both respect the edges, so a missing edge changes the result.
struct Graph {
    std::vector<Node> nodes;
    std::vector<size_t> branches_swapped;
    size_t replays = 0;
};

struct Event {
    Gpu* gpu;
    bool timed;
    std::shared_ptr<Marker> marker;
    // Set instead of `marker` when it was recorded in a capture.
    std::shared_ptr<Capture> capture;
    NodeSet frontier;
};

}  // namespace

struct Stream {
    Gpu* gpu;
    // The front stays in the queue while it runs.
    std::deque<Entry> queue;
    std::condition_variable changed;
    bool destroyed = false;
    std::shared_ptr<Capture> capture;
    // The nodes that the next captured one follows.
    NodeSet frontier;
    // The entries at the end of the queue that wait for a flush.
    size_t held = 0;
};

namespace {

std::mutex mutex;
auto& streams = *new std::set<Stream*>;
thread_local Capture* own_capture = nullptr;
// What every call returns once the GPUs are lost.
std::atomic<Status> loss{SUCCESS};

void reach(Marker& marker) {
    marker.reached = true;
    marker.time_ns = clock_ns();
    marker.changed.notify_all();
}

void serve(Stream* stream) {
    Lock lock(mutex);
    for (;;) {
        stream->changed.wait(lock, [&] { return stream->queue.size() > stream->held || stream->destroyed; });
        if (stream->queue.empty()) break;
        const Entry& entry = stream->queue.front();
        lock.unlock();
        if (!loss) entry.work();
        lock.lock();
        for (const auto& marker : entry.markers) reach(*marker);
        stream->queue.pop_front();
    }
    streams.erase(stream);
    delete stream;
}

void flush(Stream& stream) {
    stream.held = 0;
    stream.changed.notify_one();
}

// Flushes the work that leads to a marker.
void flush(const Marker& marker) {
    if (!marker.reached) flush(*marker.stream);
}

void enqueue(Stream& stream, Work work) {
    stream.queue.push_back({std::move(work), {}});
    if (!is_windows() || ++stream.held == BATCH) flush(stream);
}

std::shared_ptr<Marker> mark(Stream& stream) {
    auto marker = std::make_shared<Marker>();
    marker->stream = &stream;
    if (stream.queue.empty()) reach(*marker);
    else stream.queue.back().markers.push_back(marker);
    return marker;
}

void await(Lock& lock, std::shared_ptr<Marker> marker) {
    if (!marker) return;
    flush(*marker);
    marker->changed.wait(lock, [&] { return marker->reached; });
}

Status invalidate(Capture& capture, Status status) {
    capture.invalid = true;
    return status;
}

// Whether `frontier` comes after every node, which holds when all branches were joined.
bool covers(const std::vector<Node>& nodes, NodeSet frontier) {
    for (size_t index = nodes.size(); index-- > 0;) {
        if (!frontier.count(index)) return false;
        frontier.insert(nodes[index].after.begin(), nodes[index].after.end());
    }
    return true;
}

// A topological order that always takes the ready node that was captured last.
std::vector<size_t> latest_first(const std::vector<Node>& nodes) {
    std::vector<std::vector<size_t>> followers(nodes.size());
    std::vector<size_t> unmet, order;
    NodeSet ready;
    for (size_t index = 0; index < nodes.size(); index++) {
        unmet.push_back(nodes[index].after.size());
        if (nodes[index].after.empty()) ready.insert(index);
        for (size_t earlier : nodes[index].after) followers[earlier].push_back(index);
    }
    while (!ready.empty()) {
        order.push_back(*ready.rbegin());
        ready.erase(order.back());
        for (size_t follower : followers[order.back()])
            if (--unmet[follower] == 0) ready.insert(follower);
    }
    return order;
}

}  // namespace

Gpu* gpu_of(const Stream* stream) { return stream->gpu; }

Status check_alive() {
    if (!loss && is_chosen("loss")) {
        loss = LAUNCH_FAILED;
        // The program that this process may go on to run gets working GPUs.
        unsetenv("FAULT_POINT");
    }
    return report_loss();
}

Status report_loss() {
    if (!loss && takes_reset()) loss = LAUNCH_FAILED;
    if (!loss) return SUCCESS;
    // A lost GPU touches no memory, so the work under way must be over before the host hears of it.
    Lock lock(mutex);
    std::vector<std::shared_ptr<Marker>> ends;
    for (Stream* stream : streams) ends.push_back(mark(*stream));
    for (const auto& end : ends) await(lock, end);
    return loss;
}

void time_out() { loss = LAUNCH_TIMEOUT; }

Status submit(Stream* stream, Work work) {
    if (Status status = check_alive()) return status;
    Lock lock(mutex);
    if (!stream->capture) {
        enqueue(*stream, std::move(work));
        return SUCCESS;
    }
    if (stream->capture->invalid) return CAPTURE_INVALIDATED;
    auto& nodes = stream->capture->nodes;
    nodes.push_back({std::move(work), stream->frontier});
    stream->frontier = {nodes.size() - 1};
    return SUCCESS;
}

Status check_outside_capture() {
    if (!current_gpu) return INVALID_CONTEXT;
    if (Status status = check_alive()) return status;
    Lock lock(mutex);
    return own_capture ? invalidate(*own_capture, CAPTURE_UNSUPPORTED) : SUCCESS;
}

Status synchronize_gpu() {
    if (Status status = check_outside_capture()) return status;
    Lock lock(mutex);
    std::vector<std::shared_ptr<Marker>> ends;
    for (Stream* stream : streams)
        if (stream->gpu == current_gpu) ends.push_back(mark(*stream));
    for (const auto& end : ends) await(lock, end);
    return SUCCESS;
}

void finish_unless_captured(Stream* stream) {
    Lock lock(mutex);
    if (!stream->capture) await(lock, mark(*stream));
}

// ---- Streams ----

API cuStreamCreate(Stream** stream, unsigned) {
    if (!current_gpu) return INVALID_CONTEXT;
    Lock lock(mutex);
    *stream = *streams.insert(new Stream{current_gpu, {}, {}, false, {}, {}}).first;
    std::thread(serve, *stream).detach();
    return SUCCESS;
}

API cuStreamDestroy_v2(Stream* stream) {
    Lock lock(mutex);
    if (stream->capture) return invalidate(*stream->capture, CAPTURE_UNSUPPORTED);
    stream->destroyed = true;
    flush(*stream);
    return SUCCESS;
}

API cuStreamSynchronize(Stream* stream) {
    if (Status status = check_outside_capture()) return status;
    Lock lock(mutex);
    if (stream->capture) return invalidate(*stream->capture, CAPTURE_UNSUPPORTED);
    await(lock, mark(*stream));
    return loss == LAUNCH_TIMEOUT ? LAUNCH_TIMEOUT : SUCCESS;
}

API cuStreamQuery(Stream* stream) {
    if (Status status = check_alive()) return status;
    Lock lock(mutex);
    if (stream->capture) return invalidate(*stream->capture, CAPTURE_UNSUPPORTED);
    flush(*stream);
    return stream->queue.empty() ? SUCCESS : NOT_READY;
}

// Not a call of the driver: tells a test how many queued calls wait for a flush.
extern "C" SIM_EXPORT size_t sim_held_calls() {
    Lock lock(mutex);
    size_t held = 0;
    for (const Stream* stream : streams) held += stream->held;
    return held;
}

// ---- Events ----

API cuEventCreate(Event** event, unsigned flags) {
    constexpr unsigned DISABLE_TIMING = 2;
    if (!current_gpu) return INVALID_CONTEXT;
    *event = new Event{current_gpu, !(flags & DISABLE_TIMING), {}, {}, {}};
    return SUCCESS;
}

API cuEventDestroy_v2(Event* event) {
    Lock lock(mutex);
    delete event;
    return SUCCESS;
}

API cuEventRecord(Event* event, Stream* stream) {
    if (Status status = check_alive()) return status;
    if (event->gpu != stream->gpu) return INVALID_HANDLE;
    Lock lock(mutex);
    event->capture = stream->capture;
    event->frontier = stream->frontier;
    event->marker = stream->capture ? nullptr : mark(*stream);
    return SUCCESS;
}

API cuStreamWaitEvent(Stream* stream, Event* event, unsigned) {
    if (Status status = check_alive()) return status;
    Lock lock(mutex);
    if (!event->capture) {
        if (!event->marker) return SUCCESS;
        if (stream->capture) return invalidate(*stream->capture, CAPTURE_ISOLATION);
        enqueue(*stream, [marker = event->marker] {
            Lock lock(mutex);
            await(lock, marker);
        });
        return SUCCESS;
    }
    if (event->capture->streams.empty()) return CAPTURED_EVENT;
    if (!stream->capture) {
        stream->capture = event->capture;
        stream->capture->streams.push_back(stream);
    }
    if (stream->capture != event->capture) return invalidate(*stream->capture, CAPTURE_ISOLATION);
    stream->frontier.insert(event->frontier.begin(), event->frontier.end());
    return SUCCESS;
}

API cuEventSynchronize(Event* event) {
    if (Status status = check_outside_capture()) return status;
    Lock lock(mutex);
    if (event->capture) return CAPTURED_EVENT;
    await(lock, event->marker);
    return loss == LAUNCH_TIMEOUT ? LAUNCH_TIMEOUT : SUCCESS;
}

API cuEventQuery(Event* event) {
    if (Status status = check_alive()) return status;
    Lock lock(mutex);
    if (event->capture) return CAPTURED_EVENT;
    if (event->marker) flush(*event->marker);
    return !event->marker || event->marker->reached ? SUCCESS : NOT_READY;
}

API cuEventElapsedTime(float* milliseconds, Event* start, Event* end) {
    Lock lock(mutex);
    if (!start->timed || !end->timed || !start->marker || !end->marker) return INVALID_HANDLE;
    if (!start->marker->reached || !end->marker->reached) return NOT_READY;
    *milliseconds = static_cast<long long>(end->marker->time_ns - start->marker->time_ns) / 1e6;
    return SUCCESS;
}

// ---- Graphs ----

API cuStreamBeginCapture_v2(Stream* stream, int) {
    Lock lock(mutex);
    if (stream->capture || own_capture) return ILLEGAL_STATE;
    stream->capture = std::make_shared<Capture>();
    stream->capture->streams = {stream};
    own_capture = stream->capture.get();
    return SUCCESS;
}

API cuStreamEndCapture(Stream* stream, Graph** graph) {
    Lock lock(mutex);
    const auto capture = stream->capture;
    if (!capture || capture.get() != own_capture || capture->streams[0] != stream) return ILLEGAL_STATE;
    const bool joined = covers(capture->nodes, stream->frontier);
    for (Stream* member : capture->streams) {
        member->capture = nullptr;
        member->frontier.clear();
    }
    capture->streams.clear();
    own_capture = nullptr;
    if (capture->invalid) return CAPTURE_INVALIDATED;
    if (!joined) return CAPTURE_UNJOINED;
    *graph = new Graph{std::move(capture->nodes), {}, 0};
    return SUCCESS;
}

API cuGraphDestroy(Graph* graph) {
    delete graph;
    return SUCCESS;
}

// Queued replays share the graph, so that it may be destroyed before they run.
API cuGraphInstantiateWithFlags(std::shared_ptr<Graph>** executable, Graph* graph, u64) {
    if (is_chosen("allocation")) return OUT_OF_MEMORY;
    *executable = new std::shared_ptr<Graph>(new Graph{graph->nodes, latest_first(graph->nodes), 0});
    return SUCCESS;
}

API cuGraphExecDestroy(std::shared_ptr<Graph>* executable) {
    delete executable;
    return SUCCESS;
}

API cuGraphUpload(std::shared_ptr<Graph>*, Stream*) { return SUCCESS; }

API cuGraphLaunch(std::shared_ptr<Graph>* executable, Stream* stream) {
    if (Status status = check_alive()) return status;
    Lock lock(mutex);
    if (stream->capture) return invalidate(*stream->capture, CAPTURE_UNSUPPORTED);
    enqueue(*stream, [graph = *executable, swapped = (*executable)->replays++ % 2] {
        for (size_t step = 0; step < graph->nodes.size() && loss != LAUNCH_TIMEOUT; step++)
            graph->nodes[swapped ? graph->branches_swapped[step] : step].work();
    });
    return SUCCESS;
}

HIP_TWIN(hipStreamCreateWithFlags, cuStreamCreate)
HIP_TWIN(hipStreamDestroy, cuStreamDestroy_v2)
HIP_TWIN(hipStreamSynchronize, cuStreamSynchronize)
HIP_TWIN(hipStreamQuery, cuStreamQuery)
HIP_TWIN(hipStreamWaitEvent, cuStreamWaitEvent)
HIP_TWIN(hipEventCreateWithFlags, cuEventCreate)
HIP_TWIN(hipEventDestroy, cuEventDestroy_v2)
HIP_TWIN(hipEventRecord, cuEventRecord)
HIP_TWIN(hipEventSynchronize, cuEventSynchronize)
HIP_TWIN(hipEventQuery, cuEventQuery)
HIP_TWIN(hipEventElapsedTime, cuEventElapsedTime)
HIP_TWIN(hipStreamBeginCapture, cuStreamBeginCapture_v2)
HIP_TWIN(hipStreamEndCapture, cuStreamEndCapture)
HIP_TWIN(hipGraphDestroy, cuGraphDestroy)
HIP_TWIN(hipGraphInstantiateWithFlags, cuGraphInstantiateWithFlags)
HIP_TWIN(hipGraphExecDestroy, cuGraphExecDestroy)
HIP_TWIN(hipGraphUpload, cuGraphUpload)
HIP_TWIN(hipGraphLaunch, cuGraphLaunch)

}  // namespace sim
