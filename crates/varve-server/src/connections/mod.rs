//! Accepts connections, and serves each with hyper under the deadlines and bounds of the [`Registry`].

mod registry;
mod tracking;

use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use hyper::server::conn::http1;
use hyper::service::{Service as _, service_fn};
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};
use tokio::{select, time};

use crate::http;
use crate::state::ServerState;
use registry::{Connection, Registry};
use tracking::{ResponseBody, Socket, UploadBody};

const BACKLOG: u32 = 1024;
/// How many connections may be open in addition to `--queue`.
const MAX_CONNECTIONS: usize = 4096;
/// Connections leave this many descriptors to the model, the driver, saved conversations and downloads of images.
const SPARE_DESCRIPTORS: usize = 256;
/// The size of hyper's buffers, and so the most that a request's line and headers may take.
const MAX_HEAD_BYTES: usize = 64 << 10;
/// Left to itself, the kernel's buffer grows to megabytes, and wakes a writer only when a third of it is free. A client
/// that reads slowly would then look for minutes like one that does not read.
const SEND_BUFFER_BYTES: u32 = 64 << 10;
/// How often deadlines are checked.
const SWEEP_INTERVAL: Duration = Duration::from_millis(250);
/// The pause before trying again when there is no room for a connection.
const RETRY_INTERVAL: Duration = Duration::from_millis(50);

pub fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    // On Windows this option would let two servers share the port.
    socket.set_reuseaddr(cfg!(unix))?;
    // Accepted sockets inherit this.
    socket.set_send_buffer_size(SEND_BUFFER_BYTES)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}

/// Serves until the sender of `stop` is dropped. Then closes the port, and returns when the last connection has ended.
pub async fn serve(listener: TcpListener, state: Arc<ServerState>, mut stop: watch::Receiver<()>) {
    let capacity = capacity(MAX_CONNECTIONS + state.config.queue);
    let acceptor = Acceptor {
        router: http::router(&state),
        registry: Arc::new(Registry::new(state.config.queue)),
        permits: Arc::new(Semaphore::new(capacity)),
        stop: stop.clone(),
        state,
    };
    let accept_and_drain = async {
        select! {
            () = acceptor.accept(listener) => {}
            _ = stop.changed() => {}
        }
        acceptor.registry.stop();
        drop(acceptor.permits.acquire_many(capacity as u32).await);
    };
    let sweep = async {
        loop {
            time::sleep(SWEEP_INTERVAL).await;
            acceptor.registry.sweep();
        }
    };
    select! {
        () = accept_and_drain => {}
        () = sweep => {}
    }
}

/// Raises the limit on descriptors, and returns how many of the `wanted` connections it allows.
fn capacity(wanted: usize) -> usize {
    match varve_os::raise_descriptor_limit(wanted + SPARE_DESCRIPTORS) {
        Some(limit) => wanted.min(limit - SPARE_DESCRIPTORS.min(limit / 2)),
        None => wanted,
    }
}

#[derive(Clone)]
struct Acceptor {
    state: Arc<ServerState>,
    router: Router,
    registry: Arc<Registry>,
    /// Has a permit for each connection that may still be opened.
    permits: Arc<Semaphore>,
    stop: watch::Receiver<()>,
}

impl Acceptor {
    async fn accept(&self, listener: TcpListener) {
        loop {
            // An error concerns one client that has left, or a shortage that passes.
            let Ok((stream, _)) = listener.accept().await else {
                time::sleep(RETRY_INTERVAL).await;
                continue;
            };
            let permit = self.make_room().await;
            let connection = self.registry.open();
            let acceptor = self.clone();
            tokio::spawn(async move {
                acceptor.serve_connection(stream, connection).await;
                drop(permit);
            });
        }
    }

    async fn make_room(&self) -> OwnedSemaphorePermit {
        loop {
            if self.permits.available_permits() == 0 {
                self.registry.close_most_silent();
            }
            if let Ok(Ok(permit)) =
                time::timeout(RETRY_INTERVAL, Arc::clone(&self.permits).acquire_owned()).await
            {
                return permit;
            }
        }
    }

    async fn serve_connection(mut self, stream: TcpStream, connection: Arc<Connection>) {
        // A token should leave at once; a socket that refuses is only slower.
        drop(stream.set_nodelay(true));
        let router = TowerToHyperService::new(self.router);
        let answer = service_fn(|request: hyper::Request<_>| {
            let response = router.call(request.map(|body| UploadBody::new(body, Arc::clone(&connection))));
            let connection = Arc::clone(&connection);
            async move { Ok::<_, Infallible>(response.await?.map(|body| ResponseBody::new(body, connection))) }
        });
        let socket = TokioIo::new(Socket::new(stream, Arc::clone(&connection)));
        let mut builder = http1::Builder::new();
        // The registry has the deadline for headers, which must not start while a response is still being sent.
        builder.header_read_timeout(None).max_buf_size(MAX_HEAD_BYTES);
        let mut exchange = pin!(builder.serve_connection(socket, answer));
        let serve = async {
            select! {
                _ = &mut exchange => return,
                _ = self.stop.changed() => {}
            }
            exchange.as_mut().graceful_shutdown();
            // An error is the client's, and nobody is left to hear of it.
            drop(exchange.await);
        };
        select! {
            () = serve => {}
            () = connection.closed() => {}
        }
        if connection.is_blocked() {
            // A response that was not read may have been large.
            self.state.freed.notify_one();
        }
        self.registry.remove(&connection);
    }
}
