//! The routes that load and unload models and stop the server. No foreign web page may call them, whatever origins are
//! allowed.

use axum::Json;
use axum::body::Body;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode};
use serde_json::{Value, json};
use tokio::select;

use super::guard::is_same;
use crate::error::{ApiError, ApiResult};
use crate::protocols::Field;
use crate::registry::FIRST;
use crate::state::{ServerState, SharedState};
use crate::{request_body, stop_token};

/// llama.cpp's spelling, and then Strata's.
pub const LOAD_ROUTES: [&str; 3] = ["/models/load", "/load", "/v1/load"];
/// llama.cpp's, which waits for running requests.
pub const UNLOAD_ROUTE: &str = "/models/unload";
/// Strata's, which refuse while there are any.
pub const UNLOAD_IF_IDLE_ROUTES: [&str; 2] = ["/unload", "/v1/unload"];
pub const STOP_ROUTE: &str = "/stop";

/// These routes take no place in the queue, so their bodies are kept small.
const MAX_BYTES: usize = 1 << 20;

pub fn has_route(path: &str) -> bool {
    LOAD_ROUTES.iter().chain(&UNLOAD_IF_IDLE_ROUTES).chain(&[UNLOAD_ROUTE, STOP_ROUTE]).any(|&it| it == path)
}

/// The model that the body names, if there is a body and it names one. A mistyped name must not stand for another, nor a
/// mistyped field for all.
async fn named_model(server: &ServerState, body: Body) -> ApiResult<Option<usize>> {
    server.registry.check_started()?;
    let bytes = request_body::read(body, MAX_BYTES).await?;
    if bytes.trim_ascii().is_empty() {
        return Ok(None);
    }
    let body = request_body::parse(&bytes)?;
    let model = Field::root(&body).get("model");
    let has_other_fields = body.as_object().is_some_and(|it| !it.is_empty() && !it.contains_key("model"));
    if has_other_fields && server.registry.models.len() > 1 {
        return Err(model.error("it is missing; name the model in this field, or send no fields"));
    }
    model.text()?.map(|name| server.registry.find(name)).transpose()
}

/// The named model, or else all.
async fn models_to_unload(server: &ServerState, body: Body) -> ApiResult<Vec<usize>> {
    let named = named_model(server, body).await?;
    Ok(named.map_or_else(|| (0..server.registry.models.len()).collect(), |index| vec![index]))
}

async fn unless_ended<T>(server: &ServerState, work: impl Future<Output = ApiResult<T>>) -> ApiResult<T> {
    select! {
        outcome = work => outcome,
        cause = server.registry.ended() => Err(ApiError::unavailable(cause)),
    }
}

/// Answers once the model is loaded.
pub async fn load(State(server): SharedState, body: Body) -> ApiResult<Json<Value>> {
    let index = named_model(&server, body).await?.unwrap_or(FIRST);
    let served = server.registry.served(index).await?;
    let name = served.name.clone();
    unless_ended(&server, server.registry.preload(served)).await?;
    Ok(Json(json!({"success": true, "status": "loaded", "model": name})))
}

/// Answers once the memory is free.
pub async fn unload(State(server): SharedState, body: Body) -> ApiResult<Json<Value>> {
    unload_now(&server, &models_to_unload(&server, body).await?).await
}

pub async fn unload_if_idle(State(server): SharedState, body: Body) -> ApiResult<Json<Value>> {
    let indices = models_to_unload(&server, body).await?;
    if indices.iter().any(|&index| server.registry.view(index).idle.is_none()) {
        let message =
            format!("a request is running; try again later, or use {UNLOAD_ROUTE}, which waits for it");
        return Err(ApiError::new(StatusCode::CONFLICT, message).with_code("model_busy"));
    }
    unload_now(&server, &indices).await
}

async fn unload_now(server: &ServerState, indices: &[usize]) -> ApiResult<Json<Value>> {
    let views = indices.iter().map(|&index| server.registry.view(index));
    let in_memory = views.filter(|view| view.engine.is_some() || view.loading.is_some());
    let names: Vec<String> = in_memory.map(|view| view.name).collect();
    unless_ended(server, async {
        server.registry.unload(indices).await;
        Ok(Json(json!({"success": true, "status": "unloaded", "models": names})))
    })
    .await
}

/// Does what the first signal does.
pub async fn stop(State(server): SharedState, headers: HeaderMap) -> ApiResult<Json<Value>> {
    let offer = headers.get(stop_token::HEADER).and_then(|value| value.to_str().ok());
    if !offer.zip(server.stop_token.get()).is_some_and(|(offer, token)| is_same(offer, token)) {
        let message = "stopping needs the server's token; run `varve stop` as the user who started it";
        return Err(ApiError::new(StatusCode::FORBIDDEN, message));
    }
    server.stop.notify_one();
    Ok(Json(json!({"success": true})))
}
