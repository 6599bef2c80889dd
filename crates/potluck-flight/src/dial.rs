//! Calls an endpoint, and tells a host that is not there yet from one that is wrong.

use std::time::Duration;

use arrow_flight::Criteria;
use arrow_flight::flight_service_client::FlightServiceClient;
use futures::TryStreamExt;
use potluck_core::{Error, Result};
use potluck_link::Token;
use potluck_shm::Doing;
use tokio::runtime::{Builder, Runtime};
use tonic::transport::Channel;
use tonic::{Code, Response, Status};

use crate::send_queue::FRAME_BYTES;
use crate::trust::{self, root_cause};
use crate::tunnel::{FLOW_WINDOW_BYTES, MAX_PACKET_BYTES, Tunnel};
use crate::wire::{self, Down, Up};
use crate::{Endpoint, Listing};

/// A failed handshake is tried again. A gateway that is exiting fails one, whereas a service that
/// is no gateway fails them all.
const HANDSHAKES: u32 = 3;
const BETWEEN_HANDSHAKES: Duration = Duration::from_millis(150);

type Client = FlightServiceClient<Channel>;

enum Failure {
    Handshake(String),
    Other(Error),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Other(error)
    }
}

/// A runtime with one thread of its own. Dropping it closes its connections.
pub struct Network(Option<Runtime>);

impl Network {
    pub fn start() -> Result<Self> {
        let mut builder = Builder::new_multi_thread();
        builder.worker_threads(1).thread_name("potluck-network").enable_all();
        builder.build().map(|runtime| Self(Some(runtime))).doing("start a thread")
    }

    pub fn runtime(&self) -> &Runtime {
        self.0.as_ref().expect("only drop takes the runtime")
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        // A name lookup cannot be cancelled, and must not be waited for.
        self.0.take().into_iter().for_each(Runtime::shutdown_background);
    }
}

/// The feeds that have a trainer at an endpoint. `Unavailable` if it cannot be reached now.
pub fn list_feeds(endpoint: &Endpoint) -> Result<Vec<Listing>> {
    let network = Network::start()?;
    let token = Token::from_env()?;
    network.runtime().block_on(call(endpoint, async |mut client: Client| {
        let (request, answer) = trust::ask(&token, Criteria::default());
        let flights = verified(endpoint, client.list_flights(request).await, &answer)?;
        let flights: Vec<_> = flights.try_collect().await.map_err(|why| refusal(endpoint, &why))?;
        Ok(flights
            .iter()
            .filter_map(|flight| postcard::from_bytes(&flight.app_metadata).ok())
            .collect())
    }))
}

/// Opens a relay's tunnel to a feed.
pub fn open(network: &Network, endpoint: &Endpoint, feed: &Listing) -> Result<Tunnel<Up, Down>> {
    let token = Token::from_env()?;
    network.runtime().block_on(call(endpoint, async |mut client: Client| {
        let (tunnel, packets, inlet) = Tunnel::new(endpoint.read_timeout)?;
        let (request, answer) = trust::ask(&token, packets);
        let arrivals = verified(endpoint, client.do_exchange(request).await, &answer)?;
        tokio::spawn(inlet.pump(arrivals));
        tunnel.send(&Up::Open(feed.clone()))?;
        Ok(tunnel)
    }))
}

async fn call<T>(
    endpoint: &Endpoint,
    ask: impl AsyncFn(Client) -> Result<T, Failure>,
) -> Result<T> {
    let attempts = async {
        let mut why = String::new();
        for _ in 0..HANDSHAKES {
            match async { ask(connect(endpoint).await?).await }.await {
                Ok(answer) => return Ok(answer),
                Err(Failure::Other(error)) => return Err(error),
                Err(Failure::Handshake(cause)) => why = cause,
            }
            tokio::time::sleep(BETWEEN_HANDSHAKES).await;
        }
        let tls = if endpoint.uses_tls() { "with" } else { "without" };
        Err(Error::invalid(format!(
            "wrong endpoint: what listens at {endpoint} does not answer as Potluck {tls} TLS: {}",
            why.escape_debug()
        )))
    };
    let silence = |_| Error::unavailable(format!("{endpoint} does not answer"));
    tokio::time::timeout(endpoint.read_timeout, attempts).await.map_err(silence)?
}

async fn connect(endpoint: &Endpoint) -> Result<Client, Failure> {
    let invalid =
        |why: tonic::transport::Error| Error::invalid(format!("endpoint: {}", root_cause(&why)));
    let scheme = if endpoint.uses_tls() { "https" } else { "http" };
    let mut channel = Channel::from_shared(format!("{scheme}://{endpoint}"))
        .map_err(|why| Error::invalid(format!("endpoint: {why}")))?
        .max_frame_size(FRAME_BYTES)
        .initial_stream_window_size(FLOW_WINDOW_BYTES)
        .initial_connection_window_size(FLOW_WINDOW_BYTES);
    if endpoint.uses_tls() {
        channel = channel.tls_config(trust::client_tls(endpoint)?).map_err(invalid)?;
    }
    // tonic reports a host that is not there like one that speaks another protocol.
    tokio::net::TcpStream::connect((endpoint.host.as_str(), endpoint.port))
        .await
        .map_err(|cause| Error::unavailable(format!("{endpoint} cannot be reached: {cause}")))?;
    let channel = channel.connect().await.map_err(|why| Failure::Handshake(root_cause(&why)))?;
    Ok(Client::new(channel).max_decoding_message_size(MAX_PACKET_BYTES))
}

fn verified<T>(
    endpoint: &Endpoint,
    response: Result<Response<T>, Status>,
    answer: &Token,
) -> Result<T, Failure> {
    match response {
        Ok(response) if trust::has_answer(&response, answer) => Ok(response.into_inner()),
        Ok(_) => Err(Failure::Handshake("it does not know the token".into())),
        Err(status) => Err(refusal(endpoint, &status)),
    }
}

fn refusal(endpoint: &Endpoint, status: &Status) -> Failure {
    Failure::Other(Error::invalid(match status.code() {
        Code::Unauthenticated => {
            format!("wrong token: {endpoint} has another POTLUCK_TOKEN than this host")
        }
        Code::FailedPrecondition => format!(
            "wrong version: {endpoint} runs Potluck {:.40}, and this host {}",
            status.message().escape_debug().to_string(),
            wire::version()
        ),
        _ => return Failure::Handshake(root_cause(status)),
    }))
}
