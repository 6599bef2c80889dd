//! The Flight service: `DoExchange` for relays, and `ListFlights` and `DoGet` for any client.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, TcpListener};
use std::sync::Arc;
use std::time::Duration;

use arrow_flight::encode::FlightDataEncoderBuilder;
use arrow_flight::error::FlightError;
use arrow_flight::flight_service_server::{FlightService, FlightServiceServer};
use arrow_flight::{
    Action, ActionType, Criteria, Empty, FlightData, FlightDescriptor, FlightEndpoint, FlightInfo,
    HandshakeRequest, HandshakeResponse, PollInfo, PutResult, SchemaResult, Ticket,
};
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use potluck_core::{Error, ErrorKind, Result};
use potluck_shm::{Doing, spawn};
use tonic::service::interceptor::InterceptedService;
use tonic::transport::Server;
use tonic::{Request, Response, Status, Streaming};

use super::state::Gateway;
use super::{connection, probation, reader};
use crate::dial::Network;
use crate::send_queue::FRAME_BYTES;
use crate::tunnel::{FLOW_WINDOW_BYTES, MAX_PACKET_BYTES, Tunnel};
use crate::{Endpoint, Listing, trust};

/// Serves in the background. Fails with `Cancelled` if the port cannot be bound.
pub fn listen(network: &Network, gateway: &Arc<Gateway>) -> Result<()> {
    let endpoint = &gateway.endpoint;
    let mut server = Server::builder()
        .max_frame_size(FRAME_BYTES)
        .initial_stream_window_size(FLOW_WINDOW_BYTES)
        .initial_connection_window_size(FLOW_WINDOW_BYTES)
        .http2_keepalive_interval(Some(Duration::from_secs(30)));
    if endpoint.uses_tls() {
        server = server.tls_config(trust::server_tls(endpoint)?).map_err(|why| {
            Error::invalid(format!("endpoint: tls_cert or tls_key: {}", trust::root_cause(&why)))
        })?;
    }
    let listener = bind(endpoint).map_err(|cause| {
        Error::cancelled(format!("endpoint: this host cannot listen on {endpoint}: {cause}"))
    })?;
    let _context = network.runtime().enter();
    listener.set_nonblocking(true).doing("listen")?;
    let listener = tokio::net::TcpListener::from_std(listener).doing("listen")?;

    let token = gateway.token.clone();
    let service = FlightServiceServer::new(Service(gateway.clone()));
    let service = service.max_decoding_message_size(MAX_PACKET_BYTES);
    let service = InterceptedService::new(service, move |request| {
        trust::authenticate(&token, request).inspect(probation::keep)
    });
    let connections = probation::accept(listener, endpoint.read_timeout);
    tokio::spawn(server.serve_with_incoming(service, connections));
    Ok(())
}

/// For an IP address or `localhost`, this binds only that address. For any other name it binds
/// every interface, because a host often resolves its own name to loopback.
fn bind(endpoint: &Endpoint) -> std::io::Result<TcpListener> {
    let addresses: Vec<IpAddr> = match endpoint.host.parse() {
        Ok(address) => vec![address],
        Err(_) if endpoint.host.eq_ignore_ascii_case("localhost") => {
            vec![Ipv4Addr::LOCALHOST.into()]
        }
        Err(_) => vec![Ipv6Addr::UNSPECIFIED.into(), Ipv4Addr::UNSPECIFIED.into()],
    };
    let addresses: Vec<_> = addresses.into_iter().map(|ip| (ip, endpoint.port).into()).collect();
    TcpListener::bind(&addresses[..])
}

struct Service(Arc<Gateway>);

type Answer<T> = Result<Response<T>, Status>;
type Answers<T> = BoxStream<'static, Result<T, Status>>;

fn status(error: Error) -> Status {
    match error.kind {
        ErrorKind::InvalidArgument => Status::invalid_argument(error.message),
        ErrorKind::Unavailable => Status::unavailable(error.message),
        ErrorKind::Cancelled => Status::cancelled(error.message),
        ErrorKind::Internal => Status::internal(error.message),
    }
}

fn not_offered<T>() -> Answer<T> {
    Err(Status::unimplemented("Potluck offers ListFlights, GetFlightInfo and DoGet"))
}

fn describe(feed: &Listing) -> FlightInfo {
    let ticket = Ticket::new(reader::ticket(feed));
    FlightInfo::new()
        .with_descriptor(FlightDescriptor::new_path(vec![feed.name.clone()]))
        .with_endpoint(FlightEndpoint::new().with_ticket(ticket))
        .with_total_records(feed.samples.map_or(-1, u64::cast_signed))
        .with_app_metadata(postcard::to_stdvec(feed).unwrap_or_default())
}

#[tonic::async_trait]
impl FlightService for Service {
    type DoExchangeStream = Answers<FlightData>;
    type ListFlightsStream = Answers<FlightInfo>;
    type DoGetStream = Answers<FlightData>;
    type HandshakeStream = Answers<HandshakeResponse>;
    type DoPutStream = Answers<PutResult>;
    type DoActionStream = Answers<arrow_flight::Result>;
    type ListActionsStream = Answers<ActionType>;

    async fn do_exchange(
        &self,
        request: Request<Streaming<FlightData>>,
    ) -> Answer<Answers<FlightData>> {
        let (headers, _, arrivals) = request.into_parts();
        let gateway = self.0.clone();
        let (tunnel, packets, inlet) =
            Tunnel::new(gateway.endpoint.read_timeout).map_err(status)?;
        spawn("potluck-tunnel", move || connection::serve(&gateway, tunnel)).map_err(status)?;
        tokio::spawn(inlet.pump(arrivals));
        Ok(trust::respond(&self.0.token, &headers, packets.map(Ok).boxed()))
    }

    async fn list_flights(&self, request: Request<Criteria>) -> Answer<Answers<FlightInfo>> {
        let flights = stream::iter(self.0.feeds()).map(|feed| Ok(describe(&feed)));
        Ok(trust::respond(&self.0.token, request.metadata(), flights.boxed()))
    }

    async fn get_flight_info(&self, request: Request<FlightDescriptor>) -> Answer<FlightInfo> {
        let feed = reader::find(self.0.feeds(), request.get_ref().path.join("/").as_bytes());
        Ok(Response::new(describe(&feed.map_err(status)?)))
    }

    async fn do_get(&self, request: Request<Ticket>) -> Answer<Answers<FlightData>> {
        let feed = reader::find(self.0.feeds(), &request.get_ref().ticket).map_err(status)?;
        let sharing = self.0.sharing(&feed);
        let (sender, mut receiver) = tokio::sync::mpsc::channel(1);
        spawn("potluck-reader", move || reader::read(sharing, feed.samples, &sender))
            .map_err(status)?;
        let batches = stream::poll_fn(move |context| receiver.poll_recv(context));
        let batches = batches.map_err(|error| FlightError::from(status(error)));
        let packets = FlightDataEncoderBuilder::new().build(batches);
        Ok(Response::new(packets.map_err(Status::from).boxed()))
    }

    async fn handshake(
        &self,
        _: Request<Streaming<HandshakeRequest>>,
    ) -> Answer<Self::HandshakeStream> {
        not_offered()
    }

    async fn poll_flight_info(&self, _: Request<FlightDescriptor>) -> Answer<PollInfo> {
        not_offered()
    }

    async fn get_schema(&self, _: Request<FlightDescriptor>) -> Answer<SchemaResult> {
        not_offered()
    }

    async fn do_put(&self, _: Request<Streaming<FlightData>>) -> Answer<Self::DoPutStream> {
        not_offered()
    }

    async fn do_action(&self, _: Request<Action>) -> Answer<Self::DoActionStream> {
        not_offered()
    }

    async fn list_actions(&self, _: Request<Empty>) -> Answer<Self::ListActionsStream> {
        not_offered()
    }
}
