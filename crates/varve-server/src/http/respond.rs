//! Sends a request's events to its client, as a stream or added up.

use std::convert::Infallible;
use std::time::Duration;

use axum::Json;
use axum::body::Body;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use futures_util::stream;
use serde_json::Value;
use tokio::time::{self, Instant};

use crate::error::{ApiError, ApiResult, ErrorFormat};
use crate::generation::Events;
use crate::protocols::Protocol;
use crate::reply::{Event, Reply};

/// The interval between keep-alives while there is nothing to send.
const KEEP_ALIVE: Duration = Duration::from_secs(10);
/// How long a response that is not streamed holds back its status. Gateways commonly time out after 60 s.
const MAX_HEADER_DELAY: Duration = Duration::from_secs(45);

pub struct Answer<P> {
    pub protocol: P,
    pub reply: Reply,
    pub events: Events,
}

/// Some of a body, and whether it is the last.
type Chunk = (String, bool);

impl<P: Protocol> Answer<P> {
    pub fn stream(self) -> Response {
        let chunks = stream::unfold(Some(self), async |answer| {
            let mut answer = answer?;
            let chunk = answer.next_frames().await;
            Some(answer.after(chunk))
        });
        let headers = [
            (header::CONTENT_TYPE.as_str(), "text/event-stream"),
            (header::CACHE_CONTROL.as_str(), "no-cache"),
            ("x-accel-buffering", "no"),
        ];
        (headers, Body::from_stream(chunks)).into_response()
    }

    /// Sends the reply as one JSON body. A slow one starts with status 200 and white space, which JSON parsers ignore;
    /// a later error then shows only in the body.
    pub async fn whole(mut self) -> Response {
        match time::timeout(MAX_HEADER_DELAY, self.sum()).await {
            Ok(Ok(body)) => Json(body).into_response(),
            Ok(Err(error)) => error.response(ErrorFormat::of_path(P::ROUTE)),
            Err(_) => {
                let chunks = stream::unfold(Some(self), async |answer| {
                    let mut answer = answer?;
                    let chunk = answer.next_blank().await;
                    Some(answer.after(chunk))
                });
                ([(header::CONTENT_TYPE, "application/json")], Body::from_stream(chunks)).into_response()
            }
        }
    }

    /// The next item of a body, and the state for the one after it.
    fn after(self, (text, is_last): Chunk) -> (Result<String, Infallible>, Option<Self>) {
        (Ok(text), (!is_last).then_some(self))
    }

    async fn next_event(&mut self) -> ApiResult<Event> {
        let lost = || Err(ApiError::internal("the request ended without a result"));
        self.events.recv().await.unwrap_or_else(lost).inspect(|event| self.reply.apply(event))
    }

    async fn sum(&mut self) -> ApiResult<Value> {
        while self.reply.outcome.is_none() {
            self.next_event().await?;
        }
        Ok(self.protocol.body(&self.reply))
    }

    async fn next_blank(&mut self) -> Chunk {
        match time::timeout(KEEP_ALIVE, self.sum()).await {
            Ok(body) => {
                (body.unwrap_or_else(|error| error.body(ErrorFormat::of_path(P::ROUTE))).to_string(), true)
            }
            Err(_) => (" ".to_owned(), false),
        }
    }

    async fn next_frames(&mut self) -> Chunk {
        let deadline = Instant::now() + KEEP_ALIVE;
        loop {
            let frames = match time::timeout_at(deadline, self.next_event()).await {
                Ok(Ok(event)) => self.protocol.frames(&self.reply, &event),
                Ok(Err(error)) => return (self.protocol.failure(&self.reply, &error), true),
                Err(_) => self.protocol.keep_alive(&self.reply),
            };
            if !frames.is_empty() {
                return (frames, self.reply.outcome.is_some());
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use axum::http::StatusCode;
    use serde_json::json;
    use tokio::sync::mpsc;

    use super::*;
    use crate::protocols::{ChatCompletions, Field, Messages, Responses};

    /// The status and body of a request that is silent for `seconds` of the test's own clock, and then fails.
    async fn failing_after<P: Protocol>(seconds: u64, is_streamed: bool) -> (StatusCode, String) {
        let body = json!({"messages": [{"role": "user", "content": "Hi"}], "input": "Hi"});
        let (sender, events) = mpsc::unbounded_channel();
        tokio::spawn(async move {
            time::sleep(Duration::from_secs(seconds)).await;
            sender.send(Err(ApiError::internal("the GPU is lost"))).unwrap();
        });
        let protocol = P::read(&Field::root(&body)).unwrap().1;
        let answer = Answer { protocol, reply: Reply::new(String::new(), 1), events };
        let (head, body) = if is_streamed { answer.stream() } else { answer.whole().await }.into_parts();
        let bytes = axum::body::to_bytes(body, usize::MAX).await.unwrap();
        (head.status, String::from_utf8(bytes.to_vec()).unwrap())
    }

    #[tokio::test(start_paused = true)]
    async fn a_silent_stream_is_kept_alive_and_fails_in_its_own_shape() {
        let streams = [
            (failing_after::<ChatCompletions>(35, true).await.1, ": keep-alive", "data: {\"error\""),
            (failing_after::<Messages>(35, true).await.1, "event: ping", "event: error"),
            (
                failing_after::<Responses>(35, true).await.1,
                "event: response.in_progress",
                "event: response.failed",
            ),
        ];
        for (text, keep_alive, failure) in streams {
            let frames: Vec<_> = text.split_terminator("\n\n").collect();
            assert!(
                frames.len() == 4 && frames[..3].iter().all(|frame| frame.starts_with(keep_alive)),
                "{text}"
            );
            assert!(frames[3].starts_with(failure) && frames[3].contains("the GPU is lost"), "{text}");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_plain_reply_keeps_its_status_open_for_a_while_and_then_sends_blanks() {
        let (status, error) = failing_after::<Messages>(40, false).await;
        assert_eq!(status, 500);
        assert_eq!(failing_after::<Messages>(70, false).await, (StatusCode::OK, format!("  {error}")));
    }
}
