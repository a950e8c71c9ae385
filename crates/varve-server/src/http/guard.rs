//! The middleware of every route: checks the host, the origin and the API key, and writes errors in the route's format.

use std::net::IpAddr;

use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderName, HeaderValue, Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use super::control;
use crate::caller::Caller;
use crate::error::{ApiError, ApiResult, ErrorFormat};
use crate::state::SharedState;
use crate::{Config, web};

pub const KEYLESS_ROUTES: [&str; 2] = ["/health", "/v1/health"];
const MAX_LOGGED_SEGMENTS: usize = 8;
const MAX_LOGGED_LETTERS: usize = 100;

pub async fn guard(State(server): SharedState, mut request: Request, next: Next) -> Response {
    let config = &server.config;
    let caller = identify(request.headers(), config);
    if let Some(caller) = caller {
        request.extensions_mut().insert(caller);
    }
    let uri = request.uri().clone();
    let path = uri.path();
    let headers = request.headers();
    // The page's own files tell nothing of the server, and the page can only say why it is refused once it has loaded.
    let origin = match web::is_public(path) {
        true => Ok(None),
        false => check_host(headers, config).and_then(|()| check_origin(headers, config)),
    };
    // The token of the stop route is a better proof than a key.
    let needs_key = !(KEYLESS_ROUTES.contains(&path) || web::is_public(path) || path == control::STOP_ROUTE);
    let mut response = match &origin {
        Err(error) => error.clone().into_response(),
        Ok(Some(_)) if control::has_route(path) => {
            let message = "a web page from elsewhere cannot load or unload models or stop the server";
            ApiError::new(StatusCode::FORBIDDEN, message).with_code("foreign_origin").into_response()
        }
        Ok(Some(_)) if request.method() == Method::OPTIONS => preflight(headers),
        Ok(_) if !needs_key || caller.is_some() => next.run(request).await,
        Ok(_) => {
            let error = ApiError::new(StatusCode::UNAUTHORIZED, "the API key is missing or wrong");
            error.with_code("invalid_api_key").into_response()
        }
    };
    if let Some(error) = response.extensions_mut().remove::<ApiError>() {
        server.metrics.refused(&loggable(path, config), &error);
        response = error.response(ErrorFormat::of_path(path));
    }
    if let Ok(Some(origin)) = origin {
        response.headers_mut().insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, origin);
        response.headers_mut().insert(header::VARY, HeaderValue::from_static("origin"));
    }
    response
}

/// Some clients put their key into the URL. The query is no part of `path`, but one that was escaped or joined with the
/// wrong sign is, so the path is cut where it stops looking like a route.
fn loggable(path: &str, config: &Config) -> String {
    let is_plain = |letter: &char| letter.is_ascii_alphanumeric() || "/._-".contains(*letter);
    let plain: String = path.chars().take_while(is_plain).collect();
    let is_key = |segment: &str| config.api_keys.iter().any(|key| is_same(segment, key));
    let segments = plain
        .split('/')
        .take(MAX_LOGGED_SEGMENTS)
        .map(|segment| if is_key(segment) { "***" } else { segment });
    segments.collect::<Vec<_>>().join("/").chars().take(MAX_LOGGED_LETTERS).collect()
}

fn text(headers: &HeaderMap, name: HeaderName) -> Option<&str> {
    headers.get(name).map(|value| value.to_str().unwrap_or_default())
}

fn is_listed(list: &[String], name: &str) -> bool {
    list.iter().any(|entry| entry == "*" || entry.trim_end_matches('/').eq_ignore_ascii_case(name))
}

/// A web page can point its own domain at this machine, and would then count as the server's own origin.
/// An address or `localhost` cannot be somebody else's.
fn check_host(headers: &HeaderMap, config: &Config) -> ApiResult<()> {
    let Some(host) = text(headers, header::HOST) else { return Ok(()) };
    let authority = host.parse::<Authority>().ok().filter(|_| !host.contains('@'));
    let name = authority.as_ref().map_or("", Authority::host);
    let is_address = name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok();
    if is_address || name.eq_ignore_ascii_case("localhost") || is_listed(&config.allowed_hosts, name) {
        return Ok(());
    }
    let message = format!("the host {name:?} is not allowed; see --allow-host");
    Err(ApiError::new(StatusCode::FORBIDDEN, message).with_code("host_not_allowed"))
}

/// Gives the origin if it is a foreign one that is allowed.
fn check_origin(headers: &HeaderMap, config: &Config) -> ApiResult<Option<HeaderValue>> {
    let Some(origin) = text(headers, header::ORIGIN) else { return Ok(None) };
    let authority = origin.strip_prefix("http://").or(origin.strip_prefix("https://"));
    if authority.is_some() && authority == text(headers, header::HOST) {
        return Ok(None);
    }
    if is_listed(&config.allowed_origins, origin) {
        return Ok(headers.get(header::ORIGIN).cloned());
    }
    let message = format!("the origin {origin:?} is not allowed; see --allow-origin");
    Err(ApiError::new(StatusCode::FORBIDDEN, message).with_code("origin_not_allowed"))
}

fn preflight(request: &HeaderMap) -> Response {
    let mut headers = HeaderMap::new();
    headers.insert(header::ACCESS_CONTROL_ALLOW_METHODS, HeaderValue::from_static("GET, POST"));
    headers.insert(header::ACCESS_CONTROL_MAX_AGE, HeaderValue::from_static("600"));
    if let Some(asked) = request.get(header::ACCESS_CONTROL_REQUEST_HEADERS) {
        headers.insert(header::ACCESS_CONTROL_ALLOW_HEADERS, asked.clone());
    }
    (StatusCode::NO_CONTENT, headers).into_response()
}

/// Returns `None` if the server has keys and the request gives none of them.
fn identify(headers: &HeaderMap, config: &Config) -> Option<Caller> {
    if config.api_keys.is_empty() {
        return Some(Caller::default());
    }
    let scheme_and_token = text(headers, header::AUTHORIZATION).and_then(|value| value.split_once(' '));
    let bearer =
        scheme_and_token.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map(|(_, token)| token);
    let offers = bearer.into_iter().chain(text(headers, HeaderName::from_static("x-api-key")));
    let mut caller = None;
    // Every pair is compared, so the time does not tell which key matched.
    for offer in offers {
        for (index, key) in config.api_keys.iter().enumerate() {
            if is_same(offer.trim(), key) {
                caller.get_or_insert_with(|| Caller::with_key(index, key));
            }
        }
    }
    caller
}

/// Compares in constant time. The digests have one length, so the time does not reveal the key's length either.
pub fn is_same(offer: &str, key: &str) -> bool {
    Sha256::digest(offer)[..].ct_eq(&Sha256::digest(key)[..]).into()
}
