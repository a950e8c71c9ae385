//! The web page, and the routes that it needs beyond the APIs. Its source is in `web/page`.

mod assets;
mod markdown;

use std::net::SocketAddr;
use std::sync::Arc;

use axum::body::Body;
use axum::extract::State;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use serde::Serialize;
use serde_json::{Value, json};
use tokio::task;

use crate::client_settings::{Client, DEFAULT_EFFORT, Endpoint, Shell, codex};
use crate::error::{ApiError, ApiResult};
use crate::http::ChosenModel;
use crate::monitor::{self, Report};
use crate::protocols::Field;
use crate::request_body;
use crate::state::{ServerState, SharedState};
pub use assets::is_public;

/// These routes take no place in the queue, so their bodies are kept small.
const MAX_BYTES: usize = 1 << 20;

pub fn routes() -> Router<Arc<ServerState>> {
    let routes = Router::new()
        .route("/monitor", get(monitor))
        .route("/web/abilities", get(abilities))
        .route("/web/connect", post(connect))
        .route(codex::CATALOG_ROUTE, get(codex_catalog))
        .route("/web/markdown", post(markdown))
        .route("/web/markdown/batch", post(markdown_batch))
        .route("/web/models", post(models));
    assets::FILES.iter().fold(routes, |routes, &(path, text)| {
        routes.route(path, get(async move || assets::response(path, text)))
    })
}

fn uncached(body: impl Serialize) -> Response {
    ([(header::CACHE_CONTROL, "no-store")], Json(body)).into_response()
}

/// Works and serialises off the threads that serve connections, whether or not the model is loaded.
async fn in_background<T: Serialize>(work: impl FnOnce() -> T + Send + 'static) -> ApiResult<Response> {
    task::spawn_blocking(|| uncached(work())).await.map_err(|panic| ApiError::internal(panic.to_string()))
}

/// Takes no lease: watching must not keep an idle model loaded.
async fn monitor(State(server): SharedState, ChosenModel(chosen): ChosenModel) -> ApiResult<Response> {
    in_background(move || Report::of(&server, chosen)).await
}

async fn markdown(State(server): SharedState, body: Body) -> ApiResult<Response> {
    let bytes = request_body::read(body, MAX_BYTES).await?;
    server
        .markdown_parsers
        .run(move |_| Ok(uncached(markdown::parse(&String::from_utf8_lossy(&bytes)))))
        .await
}

/// A long chat opens with a few of these, in place of a request for each message.
async fn markdown_batch(State(server): SharedState, body: Body) -> ApiResult<Response> {
    let body = request_body::parse(&request_body::read(body, MAX_BYTES).await?)?;
    let texts = Field::root(&body).get("texts").required_items()?;
    let texts: Vec<String> =
        texts.iter().map(|text| Ok(text.required_text()?.to_owned())).collect::<ApiResult<_>>()?;
    server.markdown_parsers.run(move |_| Ok(uncached(markdown::parse_all(&texts)))).await
}

/// The page polls this. It is a POST, with which a browser states its origin, so the page learns at once if the server
/// would refuse its messages.
async fn models(State(server): SharedState) -> ApiResult<Response> {
    server.registry.check_started()?;
    in_background(move || json!({"started": server.created, "models": monitor::models(&server, &server.registry.views())})).await
}

async fn abilities(State(server): SharedState, chosen: ChosenModel) -> ApiResult<Json<Value>> {
    let served = server.registry.served(chosen.or_first()).await?;
    let thinks = served.chat.as_ref().is_some_and(|(_, format)| format.thinks());
    Ok(Json(json!({"thinks": thinks})))
}

/// The page states the address and the key, as only it knows how the server is reached.
async fn connect(State(server): SharedState, chosen: ChosenModel, body: Body) -> ApiResult<Json<Value>> {
    let served = server.registry.served(chosen.or_first()).await?;
    let body = request_body::parse(&request_body::read(body, MAX_BYTES).await?)?;
    let body = Field::root(&body);
    // The page may still hold the key of an earlier start.
    let has_keys = !server.config.api_keys.is_empty();
    let endpoint = Endpoint {
        url: body.get("url").required_text()?.trim_end_matches('/').to_owned(),
        key: body.get("key").text()?.filter(|key| has_keys && !key.is_empty()).map(str::to_owned),
        model: served.name.clone(),
        context: served.context() as u64,
        reads_images: served.image_loader.is_some(),
        effort: DEFAULT_EFFORT.to_owned(),
    };
    let shell = if body.get("powershell").is_set()? { Shell::PowerShell } else { Shell::Posix };
    let snippet = |client: Client| {
        let warning = client.program().and(endpoint.context_warning());
        json!({"title": client.title(), "text": endpoint.settings(client, shell), "warning": warning})
    };
    Ok(Json(Client::ALL.map(snippet).into_iter().collect()))
}

async fn codex_catalog(State(server): SharedState, chosen: ChosenModel) -> ApiResult<Json<Value>> {
    let served = server.registry.served(chosen.or_first()).await?;
    Ok(Json(codex::catalog(&served.name, served.context() as u64, served.image_loader.is_some())))
}

/// Shows the page of the server that listens at `address` in the user's browser.
pub fn open_in_browser(address: SocketAddr) {
    let url = match address.ip().is_unspecified() {
        true => format!("http://localhost:{}/", address.port()),
        false => format!("http://{address}/"),
    };
    if let Err(error) = open::that_detached(&url) {
        tracing::warn!("cannot open {url} in a browser: {error}");
    }
}
