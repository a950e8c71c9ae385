//! Launches a step's graphs, while the miss server answers their requests.

use std::time::{Duration, Instant};
use std::{hint, thread};

use varve_device::mailbox::MissServer;

use crate::Result;
use crate::driver::{Event, Graph, Stream};
use crate::lower::MissPath;
use crate::stage::LoadedStage;

/// How often the server is polled between two looks at the stream.
const POLLS: u32 = 256;
/// A wait that lasts this long is one for a slow disk, and goes on in naps that leave the core to the readers.
const SPIN_TIME: Duration = Duration::from_millis(2);
const NAP: Duration = Duration::from_micros(50);

/// Runs the segments in order, and waits for the last.
pub fn replay(stage: &mut LoadedStage, segments: &[Graph]) -> Result<()> {
    let LoadedStage { miss_server, queue, layout, .. } = stage;
    let Some(server) = miss_server else {
        segments.iter().try_for_each(|graph| graph.launch(&queue.stream))?;
        return queue.finish();
    };
    if layout.miss_path == MissPath::OnHost {
        return server.answering(|answer| {
            answer_between_segments(segments, &queue.stream, answer)?;
            queue.finish()
        });
    }
    // Each segment but the last posts one request.
    let accepted_before = server.accepted();
    server.during(|| {
        let launched = (0..).zip(segments).try_for_each(|(requests, graph)| {
            await_accepted(server, accepted_before.wrapping_add(requests), &queue.stream)?;
            Ok(graph.launch(&queue.stream)?)
        });
        // The server must go on answering until the GPU has stopped, even after a failure.
        let finished = queue.finish();
        launched.and(finished)
    })
}

/// The segments are a pair for each layer with experts, and one more. The first of a pair ends with the routing, and the
/// second has the GPU's own experts.
fn answer_between_segments(segments: &[Graph], stream: &Stream, answer: &dyn Fn()) -> Result<()> {
    let routed = Event::new(stream.context())?;
    let (layers, rest) = segments.as_chunks();
    for [routing, experts] in layers {
        routing.launch(stream)?;
        stream.record(&routed)?;
        experts.launch(stream)?;
        stream.flush()?;
        routed.synchronize()?;
        answer();
    }
    Ok(rest.iter().try_for_each(|graph| graph.launch(stream))?)
}

fn await_accepted(server: &MissServer, wanted: u32, stream: &Stream) -> Result<()> {
    let start = Instant::now();
    while server.accepted() != wanted {
        // This also finds out if the GPU has been lost, and will never post the request.
        stream.flush()?;
        for _ in (0..POLLS).take_while(|_| server.accepted() != wanted) {
            hint::spin_loop();
        }
        if start.elapsed() < SPIN_TIME { thread::yield_now() } else { thread::sleep(NAP) }
    }
    Ok(())
}
