//! Submits one prepared request to the engine, forwards its events, and cancels it if the client disconnects.

use std::future::poll_fn;
use std::sync::Arc;
use std::time::Instant;

use tokio::select;
use tokio::sync::OwnedSemaphorePermit;
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};

use crate::error::{ApiError, ApiResult};
use crate::prepare::PreparedRequest;
use crate::reply::{Event, Outcome, Progress};
use crate::served_model::ServedModel;
use crate::state::ServerState;

/// Ends with [`Event::Finished`] or an error. Dropping it cancels the request.
///
/// It has no bound, so that a slow reader never holds a slot; the context limits what can pile up.
pub type Events = UnboundedReceiver<ApiResult<Event>>;

/// Starts the request in a task of its own, which holds the queue's `permit` until the end. `route` is for the log.
/// The request's time in the queue counts from its `arrival`, so it includes a wait for the model to be loaded.
pub fn start(
    server: Arc<ServerState>,
    served: Arc<ServedModel>,
    prepared: PreparedRequest,
    permit: OwnedSemaphorePermit,
    route: &'static str,
    arrival: Instant,
) -> Events {
    let (sender, events) = mpsc::unbounded_channel();
    tokio::spawn(async move {
        let client = Client(sender);
        let model = served.name.clone();
        client.send([Event::Queued]);
        let outcome = select! {
            outcome = run(&server, served, prepared, &client, arrival) => outcome,
            cause = server.registry.ended() => Err(ApiError::unavailable(cause)),
        };
        drop(permit);
        server.freed.notify_one();
        match outcome {
            Ok(Some(outcome)) => {
                server.metrics.finished(route, &model, &outcome);
                client.send([Event::Finished(outcome)]);
            }
            Ok(None) => tracing::info!("{route}: abandoned while the model was loading"),
            Err(error) => {
                server.metrics.failed(route, &model, &error);
                drop(client.0.send(Err(error)));
            }
        }
    });
    events
}

struct Client(UnboundedSender<ApiResult<Event>>);

impl Client {
    fn send(&self, events: impl IntoIterator<Item = Event>) {
        // That the client has left is noticed in `run`.
        events.into_iter().for_each(|event| drop(self.0.send(Ok(event))));
    }
}

/// Returns `None` if the client disconnected while the model was loading.
async fn run(
    server: &ServerState,
    served: Arc<ServedModel>,
    prepared: PreparedRequest,
    client: &Client,
    arrival: Instant,
) -> ApiResult<Option<Outcome>> {
    let PreparedRequest { request, mut output } = prepared;
    let lease = select! {
        // With an engine at hand, a client that has already left is logged and counted like one that leaves later.
        biased;
        lease = server.registry.lease(served) => lease?,
        () = client.0.closed() => return Ok(None),
    };
    let failure = |error: varve_engine::Error| {
        lease.report(&error);
        ApiError::from(error)
    };
    let time_before_engine = arrival.elapsed();
    let mut response = lease.engine().and_then(|engine| engine.generate(request)).map_err(failure)?;
    let canceller = response.canceller();
    let mut has_left = false;
    let mut admission = None;
    loop {
        let event = select! {
            event = poll_fn(|context| response.poll_next(context)) => event,
            () = client.0.closed(), if !has_left => {
                has_left = true;
                canceller.cancel();
                continue;
            }
        };
        match event.unwrap_or(Err(varve_engine::Error::Stopped)).map_err(failure)? {
            varve_engine::Event::Prompt { done, .. } => {
                // The first report comes at admission, when only the tokens from the prefix cache are done.
                let &mut (cached, since) = admission.get_or_insert((done, Instant::now()));
                client.send([Event::Progress(Progress { cached, done, elapsed: since.elapsed() })]);
            }
            varve_engine::Event::Token { token, logprobs } => {
                client.send(output.push(token, logprobs));
                if output.is_over() {
                    canceller.cancel();
                }
            }
            varve_engine::Event::Finished(mut summary) => {
                summary.queue_time += time_before_engine;
                let (events, outcome) = output.finish(summary);
                client.send(events);
                return Ok(Some(outcome));
            }
            varve_engine::Event::Logits(_) | varve_engine::Event::DraftLogits(_) => {}
        }
    }
}
