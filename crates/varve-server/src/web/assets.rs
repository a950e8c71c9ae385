//! The page's files, which are part of the binary.

use axum::http::header;
use axum::response::{IntoResponse, Response};

/// Nothing but the server's own files runs or is fetched, and no string can become markup.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; \
    img-src 'self' data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'; trusted-types 'none'";

macro_rules! files {
    ($($name:literal),* $(,)?) => {
        &[
            ("/", include_str!("../../web/page/index.html")),
            $((concat!("/page/", $name), include_str!(concat!("../../web/page/", $name)))),*
        ]
    };
}

/// Each file's path and text.
pub const FILES: &[(&str, &str)] = files![
    "api.js",
    "base.css",
    "chat/answer.js",
    "chat/attachments.js",
    "chat/chat.css",
    "chat/chats.js",
    "chat/composer.js",
    "chat/draft.js",
    "chat/highlight.js",
    "chat/markdown.css",
    "chat/markdown.js",
    "chat/maths.js",
    "chat/merge.js",
    "chat/message.js",
    "chat/request.js",
    "chat/search.js",
    "chat/settings.js",
    "chat/sidebar.js",
    "chat/store.js",
    "chat/unsaved.js",
    "chat/view.js",
    "connect.js",
    "dom.js",
    "format.js",
    "icon.svg",
    "main.js",
    "models.js",
    "monitor/charts.js",
    "monitor/heat-map.js",
    "monitor/monitor.css",
    "monitor/tables.js",
    "monitor/view.js",
    "preferences.js",
    "refusals.js",
    "session.js",
];

/// The files hold nothing of the server's state, and the page must load before it can ask for a key.
pub fn is_public(path: &str) -> bool {
    FILES.iter().any(|&(known, _)| known == path)
}

pub fn response(path: &str, text: &'static str) -> Response {
    let kind = match path.rsplit_once('.') {
        Some((_, "js")) => "text/javascript; charset=utf-8",
        Some((_, "css")) => "text/css; charset=utf-8",
        Some((_, "svg")) => "image/svg+xml",
        _ => "text/html; charset=utf-8",
    };
    let headers = [
        (header::CONTENT_TYPE, kind),
        (header::CONTENT_SECURITY_POLICY, POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::REFERRER_POLICY, "same-origin"),
        (header::CACHE_CONTROL, "no-cache"),
    ];
    (headers, text).into_response()
}
