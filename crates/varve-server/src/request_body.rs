//! Reads a request's JSON within limits of size, time and shape.

use std::borrow::Cow;
use std::time::Duration;

use axum::body::{Body, HttpBody};
use axum::http::StatusCode;
use futures_util::StreamExt;
use http_body_util::{BodyExt, LengthLimitError, Limited};
use serde_json::Value;
use tokio::time::{self, Instant};

use crate::error::{ApiError, ApiResult};

const MAX_DEPTH: usize = 100;
/// Bounds the memory of the parsed body, since a value takes many times the bytes of its JSON.
const MAX_VALUES: usize = 1 << 20;
const MAX_SILENCE: Duration = Duration::from_secs(30);
/// A body may take this long, and a second more for each `MIN_BYTES_PER_SECOND` that have arrived.
const BASE_TIME: Duration = Duration::from_secs(120);
const MIN_BYTES_PER_SECOND: usize = 16 << 10;

pub async fn read(body: Body, max_bytes: usize) -> ApiResult<Vec<u8>> {
    let too_large =
        || ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, format!("the body exceeds {} MiB", max_bytes >> 20));
    if body.size_hint().lower() > max_bytes as u64 {
        return Err(too_large());
    }
    let start = Instant::now();
    let mut chunks = Limited::new(body, max_bytes).into_data_stream();
    let mut bytes = Vec::new();
    loop {
        let allowed = BASE_TIME + Duration::from_secs((bytes.len() / MIN_BYTES_PER_SECOND) as u64);
        let time_left = allowed.saturating_sub(start.elapsed());
        let chunk = time::timeout(time_left.min(MAX_SILENCE), chunks.next()).await.map_err(|_| {
            let problem = if time_left < MAX_SILENCE {
                format!("the body arrives at less than {} KiB/s", MIN_BYTES_PER_SECOND >> 10)
            } else {
                format!("no byte of the body arrived for {} s", MAX_SILENCE.as_secs())
            };
            ApiError::new(StatusCode::REQUEST_TIMEOUT, problem)
        })?;
        let Some(chunk) = chunk else { return Ok(bytes) };
        let chunk = chunk.map_err(|cause| match cause.downcast_ref::<LengthLimitError>() {
            Some(_) => too_large(),
            None => ApiError::bad_request(format!("cannot read the body: {cause}")),
        })?;
        bytes.extend_from_slice(&chunk);
    }
}

/// Broken characters become U+FFFD. Clients make them by cutting a tool's output short, and then send them with
/// every later turn.
pub fn parse(bytes: &[u8]) -> ApiResult<Value> {
    let mut text = String::from_utf8_lossy(bytes);
    for at in scan(&text)? {
        Cow::to_mut(&mut text).replace_range(at..at + 6, "\\ufffd");
    }
    match serde_json::from_str(&text) {
        Ok(body @ Value::Object(_)) => Ok(body),
        Ok(_) => Err(ApiError::bad_request("the body must be a JSON object")),
        Err(cause) => Err(ApiError::bad_request(format!("the body is not valid JSON: {cause}"))),
    }
}

/// Checks the depth and the number of values, and finds the escapes that are half of a surrogate pair.
fn scan(text: &str) -> ApiResult<Vec<usize>> {
    let unit = |at: usize| u16::from_str_radix(text.get(at..at + 6)?.strip_prefix("\\u")?, 16).ok();
    let mut at = 0;
    let mut depth = 0usize;
    let mut values = 0;
    let mut in_string = false;
    let mut halves = Vec::new();
    while let Some(&byte) = text.as_bytes().get(at) {
        match (in_string, byte) {
            (_, b'"') => in_string = !in_string,
            (true, b'\\') => {
                match unit(at) {
                    Some(0xD800..0xDC00) if matches!(unit(at + 6), Some(0xDC00..0xE000)) => at += 6,
                    Some(0xD800..0xE000) => halves.push(at),
                    _ => {}
                }
                at += 1;
            }
            (false, b'[' | b'{') => {
                depth += 1;
                values += 1;
            }
            (false, b']' | b'}') => depth = depth.saturating_sub(1),
            (false, b',') => values += 1,
            _ => {}
        }
        if depth > MAX_DEPTH || values > MAX_VALUES {
            let limits =
                format!("the body may nest {MAX_DEPTH} levels deep and hold {MAX_VALUES} values at most");
            return Err(ApiError::bad_request(limits));
        }
        at += 1;
    }
    Ok(halves)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_slow_body_is_read_and_a_stalled_or_trickling_one_is_refused() {
        let upload = async |pause: u64, chunk_bytes: usize| {
            let chunks = futures_util::stream::iter(0..20).then(move |_| async move {
                time::sleep(Duration::from_secs(pause)).await;
                std::io::Result::Ok(vec![b' '; chunk_bytes])
            });
            let outcome = read(Body::from_stream(chunks), 32 << 20).await;
            outcome.map(|bytes| bytes.len()).map_err(|error| (error.status.as_u16(), error.message))
        };
        assert_eq!(upload(25, 500_000).await, Ok(10_000_000));
        assert_eq!(upload(31, 500_000).await, Err((408, "no byte of the body arrived for 30 s".into())));
        assert_eq!(upload(25, 1).await, Err((408, "the body arrives at less than 16 KiB/s".into())));
    }

    #[test]
    fn broken_characters_are_replaced_and_whole_ones_kept() {
        let body = parse(b"{\"a\": \"\\ud800 \\ud83c\\udf0a \\\\ud800 \\udc00 \xff\"}").unwrap();
        assert_eq!(body["a"], "\u{FFFD} 🌊 \\ud800 \u{FFFD} \u{FFFD}");
    }

    #[test]
    fn only_brackets_outside_strings_count_as_depth() {
        let nested = |depth: usize| format!("{{\"a\":{}{}}}", "[".repeat(depth - 1), "]".repeat(depth - 1));
        assert!(parse(nested(MAX_DEPTH).as_bytes()).is_ok());
        assert!(parse(nested(MAX_DEPTH + 1).as_bytes()).unwrap_err().message.contains("100 levels"));
        assert!(parse(format!("{{\"a\":\"\\\"{}\"}}", "[".repeat(500)).as_bytes()).is_ok());
    }
}
