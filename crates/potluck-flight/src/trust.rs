//! How each end makes sure of the other, from the headers alone, before it decodes any message.
//!
//! A stock client sends the token as `authorization: Bearer`. Potluck's own client sends a value
//! derived from it, so that a wrong endpoint does not learn the token, and a challenge, which
//! only a holder of the token can answer.

use std::path::Path;

use potluck_core::{Error, Result};
use potluck_link::Token;
use tonic::metadata::MetadataMap;
use tonic::transport::{Certificate, ClientTlsConfig, Identity, ServerTlsConfig};
use tonic::{Request, Response, Status};

use crate::{Endpoint, wire};

const CHALLENGE: &str = "potluck-challenge";
const ANSWER: &str = "potluck-answer";
const VERSION: &str = "potluck-version";

fn header<'a>(headers: &'a MetadataMap, name: &str) -> &'a [u8] {
    headers.get(name).map_or(&[], |value| value.as_bytes())
}

fn set(headers: &mut MetadataMap, name: &'static str, value: &str) {
    if let Ok(value) = value.parse() {
        headers.insert(name, value);
    }
}

fn answer_to(token: &Token, request: &MetadataMap) -> Token {
    token.sign(&[b"server ", header(request, CHALLENGE)].concat())
}

/// Makes a request, and returns with it the answer that the response must carry.
pub fn ask<T>(token: &Token, message: T) -> (Request<T>, Token) {
    let mut request = Request::new(message);
    let headers = request.metadata_mut();
    set(headers, "authorization", &format!("Bearer {}", token.sign(b"client").reveal()));
    set(headers, CHALLENGE, &format!("{:x}", rand::random::<u128>()));
    set(headers, VERSION, &wire::version());
    let answer = answer_to(token, headers);
    (request, answer)
}

pub fn has_answer<T>(response: &Response<T>, answer: &Token) -> bool {
    answer.matches(header(response.metadata(), ANSWER))
}

pub fn authenticate(token: &Token, request: Request<()>) -> Result<Request<()>, Status> {
    let offered = Token::bearer(header(request.metadata(), "authorization")).unwrap_or_default();
    if !(token.matches(offered) | token.sign(b"client").matches(offered)) {
        return Err(Status::unauthenticated("the token is wrong or missing"));
    }
    let (theirs, ours) = (header(request.metadata(), VERSION), wire::version());
    if !theirs.is_empty() && theirs != ours.as_bytes() {
        return Err(Status::failed_precondition(ours));
    }
    Ok(request)
}

pub fn respond<T>(token: &Token, request: &MetadataMap, message: T) -> Response<T> {
    let mut response = Response::new(message);
    set(response.metadata_mut(), ANSWER, answer_to(token, request).reveal());
    response
}

fn read_pem(option: &str, path: Option<&Path>) -> Result<Vec<u8>> {
    let path = path.ok_or_else(|| Error::invalid(format!("endpoint: TLS needs {option} here")))?;
    std::fs::read(path)
        .map_err(|cause| Error::invalid(format!("endpoint: {option} {path:?}: {cause}")))
}

pub fn server_tls(endpoint: &Endpoint) -> Result<ServerTlsConfig> {
    let chain = read_pem("tls_cert", endpoint.tls_cert.as_deref())?;
    let key = read_pem("tls_key", endpoint.tls_key.as_deref())?;
    let identity = Identity::from_pem(chain, key);
    Ok(ServerTlsConfig::new().identity(identity).timeout(endpoint.read_timeout))
}

pub fn client_tls(endpoint: &Endpoint) -> Result<ClientTlsConfig> {
    let authority =
        read_pem("tls_ca", endpoint.tls_ca.as_deref().or(endpoint.tls_cert.as_deref()))?;
    let authority = Certificate::from_pem(authority);
    Ok(ClientTlsConfig::new().ca_certificate(authority).domain_name(&endpoint.host))
}

/// The innermost cause of a network error. The outer ones say only "transport error".
pub fn root_cause(error: &(dyn std::error::Error + 'static)) -> String {
    let causes = std::iter::successors(Some(error), |error| error.source());
    causes.last().map(ToString::to_string).unwrap_or_default()
}
