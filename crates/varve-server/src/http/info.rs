//! The routes that generate nothing. Those outside `/v1` have llama.cpp's shapes.

use axum::Json;
use axum::body::Body;
use axum::extract::State;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};
use varve_engine::{Loading, Sampling, SlotStatus};
use varve_text::Tokenizer;

use super::admitted;
use crate::Config;
use crate::error::{ApiError, ApiResult, ErrorFormat};
use crate::prepare::{check_tokens, encode_within, max_counted};
use crate::protocols::Field;
use crate::served_model::ServedModel;
use crate::state::SharedState;

/// A server whose model is unloaded or coming back takes requests, so it counts as healthy. One whose model file was
/// overwritten does not.
pub async fn health(State(server): SharedState) -> Response {
    let loading = server.engine_holder.loading();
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
    let served = match server.served() {
        Ok(served) => served,
        Err(error) => return unhealthy("loading", error),
    };
    // This route needs no key, so the answer leaves out the file's path.
    if served.model.check_unchanged().is_err() {
        let error = ApiError::unavailable("the model's file was overwritten while in use; start varve again");
        return unhealthy("error", error);
    }
    Json(json!({
        "status": "ok",
        "model": served.name,
        "max_context": served.context,
        "images": served.image_loader.is_some(),
        "loaded": server.engine_holder.status().is_some(),
        "progress": progress,
    }))
    .into_response()
}

/// Holds the fields of OpenAI's and of Anthropic's model object, and each name under which clients seek the context.
fn describe(served: &ServedModel) -> Value {
    let program = &served.model.program;
    let created_at = jiff::Timestamp::from_second(served.created as i64).unwrap_or_default();
    json!({
        "id": served.name,
        "object": "model",
        "created": served.created,
        "owned_by": "varve",
        "type": "model",
        "lifecycle": "active",
        "display_name": served.name,
        "created_at": created_at.to_string(),
        "context_length": served.context,
        "max_model_len": served.context,
        "max_input_tokens": served.context,
        "meta": {"n_ctx": served.context, "n_ctx_train": program.context_length, "n_vocab": program.vocabulary()},
    })
}

pub async fn models(State(server): SharedState) -> ApiResult<Json<Value>> {
    let served = server.served()?;
    let data = [describe(&served)];
    let id = &served.name;
    Ok(Json(json!({"object": "list", "data": data, "has_more": false, "first_id": id, "last_id": id})))
}

/// Every name stands for the one model.
pub async fn model(State(server): SharedState) -> ApiResult<Json<Value>> {
    Ok(Json(describe(&*server.served()?)))
}

pub async fn props(State(server): SharedState) -> ApiResult<Json<Value>> {
    let served = server.served()?;
    let sampling = Sampling::from(served.model.sampling);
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
        "default_generation_settings": {"n_ctx": served.context, "params": params},
        "total_slots": served.slots,
        "model_alias": served.name,
        "model_path": served.name,
        "chat_template": served.chat.as_ref().map_or("", |(source, _)| source),
        "modalities": {"vision": served.image_loader.is_some(), "audio": false},
        "is_sleeping": server.engine_holder.status().is_none(),
        "build_info": concat!("varve ", env!("CARGO_PKG_VERSION")),
    })))
}

pub async fn slots(State(server): SharedState) -> ApiResult<Json<Value>> {
    let served = server.served()?;
    let slots = server.engine_holder.status().map_or_else(|| vec![None; served.slots], |status| status.slots);
    let describe = |(id, slot): (usize, Option<SlotStatus>)| {
        let mut entry = json!({"id": id, "n_ctx": served.context, "is_processing": slot.is_some()});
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
    let text = server.metrics.render(server.engine_holder.status());
    ([(header::CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], text)
        .into_response()
}

pub async fn tokenize(State(server): SharedState, body: Body) -> ApiResult<Json<Value>> {
    let work = |body: &Field, served: &ServedModel, _: &Config| {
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
    Ok(Json(admitted(&server, body, work).await?.0))
}

pub async fn detokenize(State(server): SharedState, body: Body) -> ApiResult<Json<Value>> {
    let work = |body: &Field, served: &ServedModel, _: &Config| {
        let tokens = body.get("tokens").tokens()?;
        check_tokens("tokens", tokens.iter().copied(), served)?;
        Ok(json!({"content": served.tokenizer.decode(&tokens)}))
    };
    Ok(Json(admitted(&server, body, work).await?.0))
}
