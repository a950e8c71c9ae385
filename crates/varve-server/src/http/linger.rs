//! Lingering close: reads and discards the rest of a refused request's body.
//!
//! Many clients send their whole request before they look for an answer. If the connection closed under them, they
//! would see a broken pipe in place of a refusal and its cause.

use std::mem;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use axum::body::{Body, Bytes, HttpBody};
use axum::extract::Request;
use futures_util::StreamExt;
use http_body::{Frame, SizeHint};
use tokio::runtime::Handle;
use tokio::time;

const MAX_TIME: Duration = Duration::from_secs(30);
/// A client that has read the refusal stops sending.
const MAX_SILENCE: Duration = Duration::from_secs(1);

pub async fn linger(request: Request) -> Request {
    request.map(|body| Body::new(Lingering(body)))
}

struct Lingering(Body);

impl HttpBody for Lingering {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        let frame = Pin::new(&mut self.0).poll_frame(context);
        if matches!(frame, Poll::Ready(None | Some(Err(_)))) {
            self.0 = Body::empty();
        }
        frame
    }

    fn size_hint(&self) -> SizeHint {
        self.0.size_hint()
    }
}

impl Drop for Lingering {
    fn drop(&mut self) {
        if !self.0.is_end_stream()
            && let Ok(runtime) = Handle::try_current()
        {
            let mut chunks = mem::take(&mut self.0).into_data_stream();
            runtime.spawn(time::timeout(MAX_TIME, async move {
                while let Ok(Some(Ok(_))) = time::timeout(MAX_SILENCE, chunks.next()).await {}
            }));
        }
    }
}
