//! `potluck metrics`: an HTTP server for Prometheus.
//!
//! Other users of a host can reach loopback too. So a request is answered only if it comes from
//! this user's own socket, or carries the token.

mod families;

use std::net::{SocketAddr, TcpListener, ToSocketAddrs};
use std::sync::Arc;

use axum::Router;
use axum::extract::{ConnectInfo, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use potluck_cluster::rendezvous::parse_endpoint;
use potluck_core::{Error, Result};
use potluck_link::Token;
use procfs::net::TcpState;

use crate::snapshot::Snapshot;

const PORT: u16 = 29601;
const OPENMETRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
const REFUSAL: &str =
    "Only the user who runs `potluck metrics`, or a bearer of its token, may ask.\n";

#[derive(clap::Args)]
pub struct Options {
    /// Where to listen. Beyond loopback it needs POTLUCK_TOKEN or POTLUCK_TOKEN_FILE
    #[arg(long, value_name = "HOST[:PORT]", default_value_t = format!("127.0.0.1:{PORT}"))]
    listen: String,
}

struct Access {
    port: u16,
    token: Option<Token>,
}

/// Serves until the process is ended.
pub fn serve(options: &Options) -> Result<()> {
    let unusable =
        |cause| Error::invalid(format!("cannot listen on {:?}: {cause}", options.listen));
    let addresses = parse_endpoint(&options.listen, PORT)?.to_socket_addrs().map_err(unusable)?;
    let addresses: Vec<_> = addresses.collect();
    let is_local = addresses.iter().all(|address| address.ip().is_loopback());
    let token = (!is_local || Token::is_in_env()).then(Token::from_env).transpose()?;
    let listener = TcpListener::bind(&addresses[..]).map_err(unusable)?;
    let address = listener.local_addr().map_err(unusable)?;
    let access = Arc::new(Access { port: address.port(), token });
    let routes = Router::new().route("/metrics", get(scrape)).with_state(access);
    crate::output::say(&format!("serving http://{address}/metrics"));

    let serving = async {
        listener.set_nonblocking(true)?;
        let service = routes.into_make_service_with_connect_info::<SocketAddr>();
        axum::serve(tokio::net::TcpListener::from_std(listener)?, service).await
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    runtime.and_then(|runtime| runtime.block_on(serving)).map_err(unusable)
}

/// It blocks the one thread, so that hubs are asked for one snapshot at a time.
async fn scrape(
    State(access): State<Arc<Access>>,
    ConnectInfo(peer): ConnectInfo<SocketAddr>,
    headers: HeaderMap,
) -> Response {
    let offered = headers.get(header::AUTHORIZATION).and_then(|h| Token::bearer(h.as_bytes()));
    let has_token = access.token.as_ref().zip(offered).is_some_and(|(token, o)| token.matches(o));
    if !has_token && !is_own(peer, access.port) {
        return (StatusCode::UNAUTHORIZED, [(header::WWW_AUTHENTICATE, "Bearer")], REFUSAL)
            .into_response();
    }
    match Snapshot::take().and_then(|snapshot| families::encode(&snapshot)) {
        Ok(text) => ([(header::CONTENT_TYPE, OPENMETRICS)], text).into_response(),
        Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, error.message).into_response(),
    }
}

/// Whether the far end of a connection to `port` is a socket of this user on this host.
fn is_own(peer: SocketAddr, port: u16) -> bool {
    let plain = |address: SocketAddr| SocketAddr::new(address.ip().to_canonical(), address.port());
    let peer = plain(peer);
    let sockets = || [procfs::net::tcp(), procfs::net::tcp6()].into_iter().flatten().flatten();
    peer.ip().is_loopback()
        && sockets().any(|socket| {
            (plain(socket.local_address), socket.remote_address.port()) == (peer, port)
                && socket.state == TcpState::Established
                && socket.uid == rustix::process::geteuid().as_raw()
        })
}
