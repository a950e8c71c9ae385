//! The routes.

mod chosen;
mod control;
mod guard;
mod info;
mod linger;
mod respond;

use std::pin::pin;
use std::sync::Arc;
use std::time::Instant;

use axum::body::Body;
use axum::extract::State;
use axum::http::{Method, StatusCode};
use axum::response::Response;
use axum::routing::{get, post};
use axum::{Extension, Json, Router, middleware};
use futures_util::FutureExt;
use serde_json::{Value, json};
use tokio::sync::OwnedSemaphorePermit;

use crate::caller::Caller;
use crate::error::{ApiError, ApiResult};
use crate::prepare::{PreparedRequest, TokenizedJob, count_tokens, max_counted, prepare};
use crate::protocols::{ChatCompletions, Completions, Field, Infill, Messages, Protocol, Responses};
use crate::reply::Reply;
use crate::served_model::ServedModel;
use crate::state::{ServerState, SharedState};
use crate::{generation, request_body};
pub use chosen::ChosenModel;

const MAX_BYTES: usize = 32 << 20;

pub fn router(server: &Arc<ServerState>) -> Router {
    let mut routes = Router::new()
        .route(ChatCompletions::ROUTE, post(generate::<ChatCompletions>))
        .route("/chat/completions", post(generate::<ChatCompletions>))
        .route(Completions::ROUTE, post(generate::<Completions>))
        .route(Responses::ROUTE, post(generate::<Responses>))
        .route("/v1/responses/input_tokens", post(count::<Responses>))
        .route(Messages::ROUTE, post(generate::<Messages>))
        .route("/v1/messages/count_tokens", post(count::<Messages>))
        .route(Infill::ROUTE, post(generate::<Infill>))
        .route("/apply-template", post(info::apply_template))
        .route("/v1/models", get(info::models))
        .route("/models", get(info::models))
        .route("/v1/models/{*name}", get(info::model))
        .route("/props", get(info::props))
        .route("/slots", get(info::slots))
        .route("/metrics", get(info::metrics))
        .route("/metrics/prometheus", get(info::metrics))
        .route("/tokenize", post(info::tokenize))
        .route("/detokenize", post(info::detokenize))
        .route(control::UNLOAD_ROUTE, post(control::unload))
        .route(control::STOP_ROUTE, post(control::stop))
        .merge(crate::web::routes());
    for (paths, handler) in [
        (&guard::KEYLESS_ROUTES[..], get(info::health)),
        (&control::LOAD_ROUTES, post(control::load)),
        (&control::UNLOAD_IF_IDLE_ROUTES, post(control::unload_if_idle)),
    ] {
        routes = paths.iter().fold(routes, |routes, path| routes.route(path, handler.clone()));
    }
    routes
        .fallback(async || ApiError::new(StatusCode::NOT_FOUND, "there is no such route"))
        .method_not_allowed_fallback(async |method: Method| {
            ApiError::new(StatusCode::METHOD_NOT_ALLOWED, format!("this route does not take {method}"))
        })
        .layer(middleware::from_fn_with_state(Arc::clone(server), guard::guard))
        .layer(middleware::map_request(linger::linger))
        .with_state(Arc::clone(server))
}

/// A request that has its place in the queue.
struct Admitted<T> {
    /// What was made of its body.
    read: T,
    served: Arc<ServedModel>,
    permit: OwnedSemaphorePermit,
    /// The end of its upload.
    arrival: Instant,
}

/// Reads a request's body, takes a permit of the queue, opens the model that the body names, and runs `work` on a
/// blocking thread. The permit is taken only after the upload, or stalled uploads would fill the queue. It moves into
/// the blocking tasks, which keep running if the client disconnects.
async fn admitted<T: Send + 'static>(
    server: &Arc<ServerState>,
    body: Body,
    work: impl FnOnce(&Field, &ServedModel) -> ApiResult<T> + Send + 'static,
) -> ApiResult<Admitted<T>> {
    server.registry.check_started()?;
    let bytes = request_body::read(body, MAX_BYTES).await?;
    let arrival = Instant::now();
    let permit = server.admit()?;
    let (body, permit) = server.compute(move || Ok((request_body::parse(&bytes)?, permit))).await?;
    let index = server.registry.choose(Field::root(&body).get("model").text()?)?;
    let served = server.registry.served_in_queue(index).await?;
    server
        .compute(move || Ok(Admitted { read: work(&Field::root(&body), &served)?, served, permit, arrival }))
        .await
}

async fn generate<P: Protocol>(
    State(server): SharedState,
    Extension(caller): Extension<Caller>,
    body: Body,
) -> ApiResult<Response> {
    let work = |body: &Field, served: &ServedModel| {
        let (job, protocol) = P::read(body)?;
        let is_streamed = job.is_streamed;
        Ok((protocol, is_streamed, TokenizedJob::new(job, served, served.context())?))
    };
    let Admitted { read: (protocol, is_streamed, tokenized), served, permit, arrival } =
        admitted(&server, body, work).await?;
    let (prepared, permit) = prepare_in_queue(&server, tokenized, &served, caller, permit).await?;
    let reply = Reply::new(served.name.clone(), prepared.request.prompt.len());
    let events = generation::start(server, served, prepared, permit, P::ROUTE, arrival);
    let answer = respond::Answer { protocol, reply, events };
    Ok(if is_streamed { answer.stream() } else { answer.whole().await })
}

async fn prepare_in_queue(
    server: &ServerState,
    tokenized: TokenizedJob,
    served: &ServedModel,
    caller: Caller,
    permit: OwnedSemaphorePermit,
) -> ApiResult<(PreparedRequest, OwnedSemaphorePermit)> {
    let mut preparing = pin!(prepare(tokenized, served, &server.config, caller));
    Ok(match preparing.as_mut().now_or_never() {
        Some(prepared) => (prepared?, permit),
        // The request has to wait for images or a grammar, which have limits of their own. Its permit is free
        // meanwhile.
        None => {
            drop(permit);
            let prepared = preparing.await;
            server.freed.notify_one();
            (prepared?, server.admit()?)
        }
    })
}

async fn count<P: Protocol>(
    State(server): SharedState,
    Extension(caller): Extension<Caller>,
    body: Body,
) -> ApiResult<Json<Value>> {
    let work =
        |body: &Field, served: &ServedModel| TokenizedJob::new(P::read(body)?.0, served, max_counted(served));
    let Admitted { read: tokenized, served, permit, .. } = admitted(&server, body, work).await?;
    drop(permit);
    let tokens = count_tokens(tokenized, &served, &server.config, caller).await?;
    Ok(Json(json!({"object": "response.input_tokens", "input_tokens": tokens})))
}
