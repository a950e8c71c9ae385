//! The OpenAI, Anthropic and llama.cpp HTTP APIs over the engine.
//!
//! A request flows one way. A module under `protocols` parses it into a `Job`. `prepare` tokenizes it and compiles its
//! grammar, `generation` submits it to the engine, and `output_processor` turns the sampled tokens into reply events,
//! which the same protocol writes out. A response that is not streamed is the sum of those events. The `registry`
//! says which model a request is for, and has that model loaded.

mod caller;
pub mod client_settings;
mod config;
mod connections;
mod constrained;
mod error;
#[cfg(any(test, fuzzing))]
pub mod fuzzing;
mod generation;
mod gpu_watch;
mod grammar_limits;
mod http;
mod images;
mod infill;
mod job;
mod logprob_alignment;
mod metrics;
pub mod monitor;
mod output_processor;
mod prepare;
mod protocols;
mod recent_requests;
mod registry;
pub mod repetition;
mod reply;
mod request_body;
pub mod sandbox;
mod served_model;
mod signals;
mod state;
pub mod stop_token;
#[cfg(test)]
mod tests;
mod truncation;
mod web;
mod workers;

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::{runtime, select, time};

pub use config::{Config, ModelConfig, ModelOpener, RequestDefaults, StartHook};
pub use constrained::reasoning_guard;
pub use error::Error;
use signals::{Signals, Stop};
use state::ServerState;
use stop_token::TokenFile;

/// How long the errors of requests that are ended at shutdown get to reach their clients.
const FINAL_FLUSH_TIME: Duration = Duration::from_secs(1);

/// Opens the port at once, loads the first model, and serves until it is told to stop or a GPU is lost.
pub fn serve(config: Config, models: Vec<ModelConfig>) -> Result<(), Error> {
    config.check()?;
    if models.is_empty() {
        return Err(Error::Load("there is no model to serve".to_owned()));
    }
    // Requests are prepared on blocking threads, so two are enough to move bytes.
    let mut builder = runtime::Builder::new_multi_thread();
    let runtime =
        builder.worker_threads(2).max_blocking_threads(8).enable_all().build().map_err(Error::System)?;
    let server = Arc::new(ServerState::new(config, models));
    let mut signals = runtime.block_on(async { Signals::new() }).map_err(Error::System)?;
    let mut token_file = None;
    let outcome = runtime.block_on(run(&server, &mut signals, &mut token_file));
    server.registry.shut_down();
    let is_asked_to_stop = runtime.block_on(signals.has_come());
    runtime.shutdown_background();
    outcome.map_err(|error| if is_asked_to_stop { Error::WhileStopping(Box::new(error)) } else { error })
}

/// The `token_file` goes to the caller, since it must last until the conversations are saved.
async fn run(
    server: &Arc<ServerState>,
    signals: &mut Signals,
    token_file: &mut Option<TokenFile>,
) -> Result<(), Error> {
    let address = server.config.address;
    let listener = connections::listen(address).map_err(|cause| Error::Listen { address, cause })?;
    let address = listener.local_addr().map_err(Error::System)?;
    if let Some(folder) = &server.config.token_folder {
        match TokenFile::create(folder, address) {
            Ok(file) => _ = server.stop_token.set(token_file.insert(file).token.clone()),
            Err(error) => {
                tracing::warn!("`varve stop` will not work: cannot write to {}: {error}", folder.display())
            }
        }
    }
    tracing::info!("listening on http://{address}");
    if server.config.opens_page {
        web::open_in_browser(address);
    }
    let (close, closed) = watch::channel(());
    let mut acceptor = tokio::spawn(connections::serve(listener, Arc::clone(server), closed));
    tokio::spawn(Arc::clone(server).return_memory());
    tokio::spawn(gpu_watch::run(Arc::clone(server)));

    // This goes on during the drain, in which a request may be waiting for its model to come back.
    let mut fault = pin!(async {
        select! {
            error = server.registry.manage(&server.config) => error,
            cause = server.registry.ended() => Error::Engine(cause),
        }
    });
    let (mut outcome, stop) = select! {
        error = &mut fault => (Err(error), None),
        stop = signals.next() => (Ok(()), Some(stop)),
        () = server.stop.notified() => {
            signals.note_request();
            (Ok(()), Some(Stop::Drain))
        }
    };
    drop(close);
    if stop == Some(Stop::Drain) {
        tracing::info!("stopping: open requests have {} s to finish", server.config.drain.as_secs());
        select! {
            biased;
            error = fault => outcome = Err(error),
            _ = &mut acceptor => return Ok(()),
            () = time::sleep(server.config.drain) => {}
            _ = signals.next() => {}
        }
    }
    server.registry.end("the server is shutting down".to_owned());
    drop(time::timeout(FINAL_FLUSH_TIME, acceptor).await);
    outcome
}
