//! A server in this process, which has no socket.

use std::sync::LazyLock;

use axum::Router;
use axum::body::{Body, Bytes, to_bytes};
use axum::http::{Request, StatusCode};
use tokio::runtime::{Builder, Runtime};
use tower_service::Service;
use varve_model::testing::Blueprint;
use varve_server::fuzzing::Server;
use varve_server::{Config, ModelConfig, ModelOpener};

use crate::chat_formats::ChatFormat;
use crate::{on_cpu, shrunk};

const CONTEXT: usize = 2048;

pub static RUNTIME: LazyLock<Runtime> =
    LazyLock::new(|| Builder::new_current_thread().enable_time().build().unwrap());

/// Without a `format`, the model reads images and writes calls as JSON.
pub fn start(format: Option<&'static ChatFormat>) -> Server {
    let blueprint =
        Blueprint { context_length: CONTEXT, images: format.is_none(), ..shrunk(Blueprint::qwen4exp()) };
    let mut engine = on_cpu(CONTEXT);
    engine.plan.prefill = Some(32);
    let open: ModelOpener = Box::new(move |_| {
        let mut file = blueprint.file();
        format.inspect(|format| format.apply(&mut file.metadata));
        Ok((file.to_gguf(), blueprint.model()))
    });
    RUNTIME
        .block_on(Server::start(Config { queue: 64, ..Config::for_tests() }, ModelConfig::new(open, engine)))
}

/// The response's body. No request may make the server fail.
pub async fn post(router: &Router, route: &str, body: &[u8]) -> Bytes {
    let request = Request::post(route).body(Body::from(body.to_vec())).unwrap();
    let (head, body) = router.clone().call(request).await.unwrap().into_parts();
    let body = to_bytes(body, usize::MAX).await.unwrap();
    assert_ne!(head.status, StatusCode::INTERNAL_SERVER_ERROR, "{route}: {body:?}");
    body
}
