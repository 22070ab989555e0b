//! Who is who: the controller's authority signs one certificate per node, and one for the controller.

use std::fmt;
use std::time::{Duration, SystemTime};

use tonic::transport::server::{TcpConnectInfo, TlsConnectInfo};
use tonic::transport::{Certificate, ClientTlsConfig, Identity, ServerTlsConfig};
use tonic::{Extensions, Request, Status};
use x509_parser::extensions::GeneralName;
use x509_parser::prelude::{Pem, X509Certificate, parse_x509_certificate};

/// The name in the controller's certificate. No node's name can equal it.
pub const CONTROLLER_NAME: &str = "controller.hostlane";
/// The audience of the tokens with which routers enrol.
pub const TOKEN_AUDIENCE: &str = "hostlane";

const NODE_SUFFIX: &str = ".node.hostlane";
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);

/// The name in a node's certificate.
pub fn certified_name(node_name: &str) -> String {
    format!("{node_name}{NODE_SUFFIX}")
}

/// A certificate, its key, and the authorities that everyone trusts, all in PEM. The first of those signs.
#[derive(Clone, PartialEq, Eq)]
pub struct Credentials {
    pub authority: String,
    pub certificate: String,
    pub key: String,
}

impl Credentials {
    /// For a server that only nodes may call.
    pub fn server_config(&self) -> ServerTlsConfig {
        ServerTlsConfig::new()
            .identity(self.identity())
            .client_ca_root(Certificate::from_pem(&self.authority))
            .timeout(HANDSHAKE_TIMEOUT)
    }

    /// For calling the router of `node_name`, and no other.
    pub fn client_config(&self, node_name: &str) -> ClientTlsConfig {
        trusting(&self.authority, certified_name(node_name)).identity(self.identity())
    }

    /// For calling the controller.
    pub fn controller_config(&self) -> ClientTlsConfig {
        enrolment_config(&self.authority).identity(self.identity())
    }

    /// The node that the certificate names, and when it expires.
    pub fn subject(&self) -> Option<(String, SystemTime)> {
        read_first(&self.certificate, node_in).zip(expiry(&self.certificate))
    }

    fn identity(&self) -> Identity {
        Identity::from_pem(&self.certificate, &self.key)
    }
}

impl fmt::Debug for Credentials {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Credentials").field("subject", &self.subject()).finish_non_exhaustive()
    }
}

/// For calling the controller before the caller has a certificate.
pub fn enrolment_config(authority: &str) -> ClientTlsConfig {
    trusting(authority, CONTROLLER_NAME.into())
}

/// The DER SubjectPublicKeyInfo of a certificate in PEM.
pub fn public_key(certificate: &str) -> Option<Vec<u8>> {
    read_first(certificate, |it| Some(it.public_key().raw.into()))
}

pub fn expiry(certificate: &str) -> Option<SystemTime> {
    let seconds = read_first(certificate, |it| it.validity().not_after.timestamp().try_into().ok())?;
    Some(SystemTime::UNIX_EPOCH + Duration::from_secs(seconds))
}

/// Whether it may sign others, and is in date.
pub fn is_authority(certificate: &str) -> bool {
    read_first(certificate, |it| Some(it.is_ca() && it.validity().is_valid())) == Some(true)
}

fn read_first<T>(pem: &str, read: impl FnOnce(&X509Certificate<'_>) -> Option<T>) -> Option<T> {
    read(&Pem::iter_from_buffer(pem.as_bytes()).next()?.ok()?.parse_x509().ok()?)
}

/// The node that the caller's certificate names. The handshake has already verified it.
pub fn caller_node<T>(request: &Request<T>) -> Result<String, Status> {
    request
        .peer_certs()
        .and_then(|chain| node_in(&parse_x509_certificate(chain.first()?).ok()?.1))
        .ok_or_else(|| Status::unauthenticated("this call needs a node's certificate"))
}

/// The common name in the certificate of an HTTP request's caller, which the handshake has verified.
pub fn caller_name(request: &Extensions) -> Option<String> {
    let chain = request.get::<TlsConnectInfo<TcpConnectInfo>>()?.peer_certs()?;
    let (_, certificate) = parse_x509_certificate(chain.first()?).ok()?;
    certificate.subject().iter_common_name().next()?.as_str().ok().map(Into::into)
}

fn trusting(authority: &str, name: String) -> ClientTlsConfig {
    ClientTlsConfig::new()
        .ca_certificate(Certificate::from_pem(authority))
        .domain_name(name)
        .timeout(HANDSHAKE_TIMEOUT)
}

fn node_in(certificate: &X509Certificate<'_>) -> Option<String> {
    match certificate.subject_alternative_name().ok()??.value.general_names.as_slice() {
        [GeneralName::DNSName(name)] => name.strip_suffix(NODE_SUFFIX).map(str::to_owned),
        _ => None,
    }
}
