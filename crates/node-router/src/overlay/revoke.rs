//! Ends the overlay's TCP connections that policy now forbids.
//!
//! The firewall has already stopped their packets. Destroying the pod's socket tells a blocked reader
//! so at once, and the reset that it sends tells the other end.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use hostlane_kernel::diag::SocketDiag;
use hostlane_kernel::netns;
use hostlane_model::policy::{Attempt, Direction, Protocol};
use hostlane_model::sandbox::{Sandbox, SandboxId};
use netlink_packet_netfilter::conntrack::{
    ConntrackAttribute, ConntrackMessage, IPTuple, ProtoInfo, ProtoInfoTCP, ProtoTuple, Tuple,
};
use netlink_packet_netfilter::{NetfilterMessageInner, NetfilterProtoFamily};
use tokio::sync::mpsc;
use tracing::warn;

use super::netfilter;
use crate::audit::{Audit, Path};
use crate::state::SharedState;

const RETRY: Duration = Duration::from_secs(5);
/// conntrack's TCP states from SYN_RECV to CLOSE_WAIT, and CLOSE: the firewall may have reset one end already.
const LIVE: [u8; 5] = [2, 3, 4, 5, 8];

/// The source and destination of one direction's packets.
#[derive(Clone, Copy)]
struct Ends {
    local: SocketAddr,
    remote: SocketAddr,
}

/// A connection as the client's and the server's sockets see it, which differs under NAT.
struct Flow {
    client: Ends,
    server: Ends,
}

struct Forbidden {
    sandbox: Arc<Sandbox>,
    sockets: Vec<(Ends, Attempt)>,
}

pub async fn sweep_on_request(state: SharedState, audit: Audit, mut requests: mpsc::Receiver<()>) {
    while requests.recv().await.is_some() {
        let mut start = Instant::now();
        let once = || {
            let (state, audit) = (state.clone(), audit.clone());
            tokio::task::spawn_blocking(move || sweep(&state, &audit))
        };
        while let Ok(Err(error)) = once().await {
            warn!(%error, "the overlay's forbidden connections could not be cut, and will be tried again");
            tokio::time::sleep(RETRY).await;
            start = Instant::now();
        }
        // Under constant change, sweeps take at most a quarter of a core.
        tokio::time::sleep((3 * start.elapsed()).min(Duration::from_secs(5))).await;
    }
}

fn sweep(state: &SharedState, audit: &Audit) -> io::Result<()> {
    let mut flows = Vec::new();
    netfilter::dump(NetfilterProtoFamily::Unspec, ConntrackMessage::Get(Vec::new()), |message| {
        if let NetfilterMessageInner::Conntrack(ConntrackMessage::New(attributes)) = message.inner {
            flows.extend(Flow::live_tcp(&attributes));
        }
    })?;
    let mut outcome = Ok(());
    for Forbidden { sandbox, sockets } in forbidden(state, &flows, &node_addresses()?).into_values() {
        let destroy = || -> io::Result<_> {
            let mut diag = SocketDiag::open()?;
            let mut cut = BTreeMap::new();
            for (ends, attempt) in &sockets {
                if diag.destroy_tuple(ends.local, ends.remote)? {
                    cut.entry((attempt.direction, attempt.peer, attempt.port)).or_insert((*attempt, 0)).1 +=
                        1;
                }
            }
            Ok(cut)
        };
        match netns::run_in(&sandbox.netns, destroy).flatten() {
            Ok(cut) => cut
                .into_values()
                .for_each(|(attempt, count)| audit.revoked(Path::Overlay, sandbox.clone(), attempt, count)),
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            // No retry gives the kernel CONFIG_INET_DIAG_DESTROY. The firewall has stopped the packets.
            Err(error) if error.kind() == io::ErrorKind::Unsupported => {
                warn!(%error, "cannot destroy sockets")
            }
            Err(error) => outcome = Err(error),
        }
    }
    outcome
}

/// Locks the state for one verdict at a time, so that a long sweep holds up no update.
fn forbidden(state: &SharedState, flows: &[Flow], node: &HashSet<IpAddr>) -> HashMap<SandboxId, Forbidden> {
    let sandboxes = state.read().sandboxes.clone();
    let addressed =
        sandboxes.values().flat_map(|sandbox| sandbox.addresses.iter().map(move |own| (own.0, sandbox)));
    let sandboxes: HashMap<_, _> = addressed.collect();
    let mut forbidden = HashMap::new();
    for &Flow { client, server } in flows {
        // A pod's own node and the pod itself always reach it.
        let from = client.local.ip();
        if from.is_loopback() || node.contains(&from) || from == server.local.ip() {
            continue;
        }
        for (direction, own, other) in
            [(Direction::Egress, client, server), (Direction::Ingress, server, client)]
        {
            let Some(&sandbox) = sandboxes.get(&own.local.ip()) else { continue };
            let attempt = Attempt {
                direction,
                peer: other.local.ip(),
                protocol: Some(Protocol::Tcp),
                port: server.local.port(),
            };
            if !state.read().judge(sandbox, attempt).allows() {
                let none = || Forbidden { sandbox: sandbox.clone(), sockets: Vec::new() };
                forbidden.entry(sandbox.id()).or_insert_with(none).sockets.push((own, attempt));
            }
        }
    }
    forbidden
}

fn node_addresses() -> io::Result<HashSet<IpAddr>> {
    let addresses = nix::ifaddrs::getifaddrs()?.filter_map(|interface| {
        let address = interface.address?;
        let v4 = address.as_sockaddr_in().map(|address| IpAddr::V4(address.ip()));
        v4.or_else(|| address.as_sockaddr_in6().map(|address| IpAddr::V6(address.ip())))
    });
    Ok(addresses.collect())
}

impl Flow {
    fn live_tcp(attributes: &[ConntrackAttribute]) -> Option<Self> {
        let tcp = find!(find!(attributes, ConntrackAttribute::CtaProtoInfo)?, ProtoInfo::TCP)?;
        find!(tcp, ProtoInfoTCP::State).filter(|state| LIVE.contains(state))?;
        Some(Self {
            client: Ends::of(find!(attributes, ConntrackAttribute::CtaTupleOrig)?)?,
            server: Ends::of(find!(attributes, ConntrackAttribute::CtaTupleReply)?)?,
        })
    }
}

impl Ends {
    fn of(tuple: &[Tuple]) -> Option<Self> {
        let (ip, ports) = (find!(tuple, Tuple::Ip)?, find!(tuple, Tuple::Proto)?);
        Some(Self {
            local: SocketAddr::new(
                *find!(ip, IPTuple::SourceAddress)?,
                *find!(ports, ProtoTuple::SourcePort)?,
            ),
            remote: SocketAddr::new(
                *find!(ip, IPTuple::DestinationAddress)?,
                *find!(ports, ProtoTuple::DestinationPort)?,
            ),
        })
    }
}
