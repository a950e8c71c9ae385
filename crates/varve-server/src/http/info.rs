//! The routes that generate nothing. Those outside `/v1` have llama.cpp's shapes.

use axum::Json;
use axum::body::Body;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use axum::http::header;
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};
use varve_engine::{Loading, Sampling, SlotStatus};
use varve_text::Tokenizer;

use super::{ChosenModel, admitted};
use crate::error::{ApiError, ApiResult, ErrorFormat};
use crate::monitor::ModelState;
use crate::prepare::{TokenizedJob, check_tokens, encode_within, max_counted};
use crate::protocols::{ChatCompletions, Field, Protocol};
use crate::registry::{FIRST, ModelView};
use crate::served_model::ServedModel;
use crate::state::{ServerState, SharedState};

/// Tells of the first model. A server whose models are unloaded or coming back takes requests, so it counts as healthy.
/// One whose model files have all been overwritten does not.
pub async fn health(State(server): SharedState) -> Response {
    // This comes first, so that a server which counts as started has its first model described.
    let started = server.registry.check_started();
    let views = server.registry.views();
    let first = &views[FIRST];
    let loading = views.iter().find_map(|view| view.loading);
    let progress =
        loading.map(|Loading { task, done, total }| json!({"task": task, "done": done, "total": total}));
    let unhealthy = |status: &str, error: ApiError| {
        let mut body = error.body(ErrorFormat::OpenAi);
        body["status"] = status.into();
        body["loaded"] = false.into();
        body["progress"] = progress.clone().into();
        let (head, _) = error.response(ErrorFormat::OpenAi).into_parts();
        (head, Json(body)).into_response()
    };
    if let Err(error) = started {
        return unhealthy("loading", error);
    }
    let is_overwritten =
        |view: &ModelView| view.served.as_ref().is_some_and(|it| it.model.check_unchanged().is_err());
    // This route needs no key, so the answer leaves out the file's path.
    if views.iter().all(is_overwritten) {
        let error = ApiError::unavailable("the model's file was overwritten while in use; start varve again");
        return unhealthy("error", error);
    }
    Json(json!({
        "status": "ok",
        "model": first.name,
        "max_context": first.description.map(|it| it.context),
        "images": first.description.is_some_and(|it| it.reads_images),
        "loaded": views.iter().any(|view| view.engine.is_some()),
        "progress": progress,
    }))
    .into_response()
}

/// Holds the fields of OpenAI's and of Anthropic's model object, each name under which clients seek the context, and
/// llama.cpp's `status`.
fn describe(server: &ServerState, view: &ModelView) -> Value {
    let created_at = jiff::Timestamp::from_second(server.created as i64).unwrap_or_default();
    let context = view.description.map(|it| it.context);
    let state = if view.state == ModelState::Unloading { ModelState::Unloaded } else { view.state };
    json!({
        "id": view.name,
        "object": "model",
        "created": server.created,
        "owned_by": "varve",
        "type": "model",
        "lifecycle": "active",
        "display_name": view.name,
        "created_at": created_at.to_string(),
        "context_length": context,
        "max_model_len": context,
        "max_input_tokens": context,
        "meta": view.description.map(|it| json!({"n_ctx": it.context, "n_ctx_train": it.trained_context, "n_vocab": it.vocabulary})),
        "status": {"value": state, "failed": view.failure.is_some()},
    })
}

pub async fn models(State(server): SharedState) -> ApiResult<Json<Value>> {
    server.registry.await_descriptions().await?;
    let data: Vec<Value> = server.registry.views().iter().map(|view| describe(&server, view)).collect();
    let [first, last] = [data.first(), data.last()].map(|model| model.map(|model| &model["id"]));
    Ok(Json(json!({"object": "list", "data": data, "has_more": false, "first_id": first, "last_id": last})))
}

/// The model that a request for this name would get.
pub async fn model(
    State(server): SharedState,
    name: Result<Path<String>, PathRejection>,
) -> ApiResult<Json<Value>> {
    server.registry.await_descriptions().await?;
    let index = server.registry.choose(name.ok().as_deref().map(String::as_str))?;
    Ok(Json(describe(&server, &server.registry.view(index))))
}

pub async fn props(State(server): SharedState, chosen: ChosenModel) -> ApiResult<Json<Value>> {
    let served = server.registry.served(chosen.or_first()).await?;
    let view = server.registry.view(served.index);
    let sampling = Sampling::from(served.model.sampling).with(served.defaults.sampling);
    let params = json!({
        "temperature": sampling.temperature,
        "top_k": sampling.top_k,
        "top_p": sampling.top_p,
        "min_p": sampling.min_p,
        "repeat_penalty": sampling.repeat_penalty,
        "repeat_last_n": sampling.repeat_window,
        "presence_penalty": sampling.presence_penalty,
        "frequency_penalty": sampling.frequency_penalty,
        "n_predict": -1,
    });
    Ok(Json(json!({
        "default_generation_settings": {"n_ctx": served.context(), "params": params},
        "total_slots": view.description.map(|it| it.slots),
        "model_alias": served.name,
        "model_path": served.name,
        "chat_template": served.chat.as_ref().map_or("", |(source, _)| source),
        "modalities": {"vision": served.image_loader.is_some(), "audio": false},
        "is_sleeping": view.engine.is_none(),
        "build_info": concat!("varve ", env!("CARGO_PKG_VERSION")),
    })))
}

pub async fn slots(State(server): SharedState, chosen: ChosenModel) -> ApiResult<Json<Value>> {
    server.registry.check_started()?;
    let ModelView { engine, description, .. } = server.registry.view(chosen.or_first());
    let unused = || vec![None; description.map_or(0, |it| it.slots)];
    let slots = engine.map_or_else(unused, |engine| engine.status().slots);
    let context = description.map(|it| it.context);
    let describe = |(id, slot): (usize, Option<SlotStatus>)| {
        let mut entry = json!({"id": id, "n_ctx": context, "is_processing": slot.is_some()});
        if let Some(slot) = slot {
            entry["n_prompt_tokens"] = slot.prompt_tokens.into();
            entry["n_prompt_tokens_cache"] = slot.reused_tokens.into();
            entry["n_prompt_tokens_processed"] = slot.read_tokens.saturating_sub(slot.reused_tokens).into();
            entry["next_token"] = json!([{"has_next_token": true, "n_decoded": slot.generated_tokens}]);
        }
        entry
    };
    Ok(Json(slots.into_iter().enumerate().map(describe).collect()))
}

pub async fn metrics(State(server): SharedState) -> Response {
    let text = server.metrics.render(&server.registry.views(), server.registry.cache_status());
    ([(header::CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], text)
        .into_response()
}

pub async fn tokenize(State(server): SharedState, body: Body) -> ApiResult<Json<Value>> {
    let work = |body: &Field, served: &ServedModel| {
        let tokenizer = &served.tokenizer;
        let encode = match (body.get("parse_special").flag()?, body.get("add_special").flag()?) {
            (Some(false), _) => Tokenizer::encode_text,
            (_, Some(true)) => Tokenizer::encode_prompt,
            _ => Tokenizer::encode,
        };
        let tokens = encode_within(body.get("content").required_text()?, max_counted(served), |text| {
            encode(tokenizer, text)
        })?;
        if body.get("with_pieces").flag()? != Some(true) {
            return Ok(json!({"tokens": tokens}));
        }
        let piece = |&id: &u32| {
            let bytes = tokenizer.bytes(id);
            json!({"id": id, "piece": str::from_utf8(bytes).map_or_else(|_| json!(bytes), Value::from)})
        };
        Ok(json!({"tokens": tokens.iter().map(piece).collect::<Value>()}))
    };
    Ok(Json(admitted(&server, body, work).await?.read))
}

pub async fn detokenize(State(server): SharedState, body: Body) -> ApiResult<Json<Value>> {
    let work = |body: &Field, served: &ServedModel| {
        let tokens = body.get("tokens").tokens()?;
        check_tokens("tokens", tokens.iter().copied(), served)?;
        Ok(json!({"content": served.tokenizer.decode(&tokens)}))
    };
    Ok(Json(admitted(&server, body, work).await?.read))
}

/// The prompt that the same body would get from Chat Completions, as text.
pub async fn apply_template(State(server): SharedState, body: Body) -> ApiResult<Json<Value>> {
    let work = |body: &Field, served: &ServedModel| {
        let tokenized = TokenizedJob::new(ChatCompletions::read(body)?.0, served, max_counted(served))?;
        Ok(json!({"prompt": served.tokenizer.decode(tokenized.tokens())}))
    };
    Ok(Json(admitted(&server, body, work).await?.read))
}
