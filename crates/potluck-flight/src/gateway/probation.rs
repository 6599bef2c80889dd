//! Closes connections that do not show the token, so that they cannot lock real clients out.
//!
//! A connection is on probation until its first request with the token. It is closed if that takes
//! too long. If the connections on probation hold too many descriptors, the oldest is closed.

use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::pin::Pin;
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::task::{Context, Poll};
use std::time::Duration;

use futures::{Stream, stream};
use rustix::process::{Resource, getrlimit};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{Instant, sleep, timeout_at};
use tonic::Request;
use tonic::transport::server::Connected;

const MAX_ON_PROBATION: u64 = 4096;
const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(50);

/// While a connection is on probation, a copy of its socket through which it can be closed.
pub struct Probation(Mutex<Option<std::net::TcpStream>>);

impl Probation {
    fn end(&self) -> Option<std::net::TcpStream> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).take()
    }

    fn is_running(&self) -> bool {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).is_some()
    }
}

/// Lets the connection of a request that had the token stay.
pub fn keep(request: &Request<()>) {
    request.extensions().get::<Arc<Probation>>().map(|probation| probation.end());
}

/// The listener's connections. Each has `patience` to be [kept](keep).
pub fn accept(
    listener: TcpListener,
    patience: Duration,
) -> impl Stream<Item = io::Result<Connection>> {
    // Each connection on probation has two descriptors. Together they may take a quarter of the
    // process's limit.
    let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    let capacity = (limit / 8).clamp(1, MAX_ON_PROBATION) as usize;
    let acceptor = Acceptor { listener, patience, capacity, on_probation: VecDeque::new() };
    stream::unfold(acceptor, |mut acceptor| async { Some((Ok(acceptor.next().await), acceptor)) })
}

struct Acceptor {
    listener: TcpListener,
    patience: Duration,
    capacity: usize,
    /// The connections on probation, with their deadlines, oldest first.
    on_probation: VecDeque<(Instant, Weak<Probation>)>,
}

impl Acceptor {
    async fn next(&mut self) -> Connection {
        loop {
            // This lets the tasks of closed connections free their descriptors.
            tokio::task::yield_now().await;
            self.close_overdue();
            let deadline = self.on_probation.front().map(|(deadline, _)| *deadline);
            let deadline = deadline.unwrap_or_else(|| Instant::now() + self.patience);
            let Ok(accepted) = timeout_at(deadline, self.listener.accept()).await else { continue };
            match accepted.and_then(|(stream, _)| Connection::new(stream)) {
                Ok(connection) => {
                    let probation = Arc::downgrade(&connection.probation);
                    self.on_probation.push_back((Instant::now() + self.patience, probation));
                    return connection;
                }
                Err(_) => sleep(PAUSE_AFTER_ERROR).await,
            }
        }
    }

    fn close_overdue(&mut self) {
        self.on_probation.retain(|(_, it)| it.upgrade().is_some_and(|it| it.is_running()));
        while let Some((deadline, probation)) = self.on_probation.front()
            && (*deadline <= Instant::now() || self.on_probation.len() > self.capacity)
        {
            if let Some(socket) = probation.upgrade().and_then(|probation| probation.end()) {
                tracing::debug!("closing a connection that has not shown the token");
                let _ = socket.shutdown(Shutdown::Both);
            }
            self.on_probation.pop_front();
        }
    }
}

/// A TCP stream whose requests carry its [`Probation`].
pub struct Connection {
    stream: TcpStream,
    probation: Arc<Probation>,
}

impl Connection {
    fn new(stream: TcpStream) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        let copy = stream.as_fd().try_clone_to_owned()?.into();
        Ok(Self { stream, probation: Arc::new(Probation(Mutex::new(Some(copy)))) })
    }

    fn stream(self: Pin<&mut Self>) -> Pin<&mut TcpStream> {
        Pin::new(&mut self.get_mut().stream)
    }
}

impl Connected for Connection {
    type ConnectInfo = Arc<Probation>;

    fn connect_info(&self) -> Self::ConnectInfo {
        self.probation.clone()
    }
}

type Polled<T> = Poll<io::Result<T>>;

impl AsyncRead for Connection {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, into: &mut ReadBuf<'_>) -> Polled<()> {
        self.stream().poll_read(cx, into)
    }
}

impl AsyncWrite for Connection {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Polled<usize> {
        self.stream().poll_write(cx, bytes)
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Polled<usize> {
        self.stream().poll_write_vectored(cx, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Polled<()> {
        self.stream().poll_flush(cx)
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Polled<()> {
        self.stream().poll_shutdown(cx)
    }
}
