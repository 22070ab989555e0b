//! Ends the overlay's connections that policy now forbids.
//!
//! The firewall has already stopped their packets. Destroying the pod's socket tells a blocked reader
//! so at once, and the reset that it sends tells the other end. A UDP flow between two pods' fixed ports is
//! forgotten, or what is allowed the other way would be dropped as its replies. Any other must be remembered: its
//! server's next datagram would begin a flow of its own, and the client's would pass as the replies.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use hostlane_kernel::diag::SocketDiag;
use hostlane_kernel::netlink::Netlink;
use hostlane_kernel::netns;
use hostlane_model::policy::{Attempt, Direction, Protocol};
use hostlane_model::report::Path;
use hostlane_model::sandbox::{Sandbox, SandboxId};
use netlink_packet_core::{NLM_F_ACK, NLM_F_DUMP};
use netlink_packet_netfilter::conntrack::{
    ConntrackAttribute, ConntrackMessage, IPTuple, ProtoInfo, ProtoInfoTCP, ProtoTuple, Tuple,
};
use netlink_packet_netfilter::{NetfilterMessage, NetfilterMessageInner, NetfilterProtoFamily};
use netlink_sys::protocols::NETLINK_NETFILTER;
use tracing::warn;

use super::revoker::Sockets;
use crate::flows::Flows;
use crate::netlink::{find, netfilter_request};
use crate::snapshot::{Snapshot, Snapshots};

/// conntrack's TCP states from SYN_RECV to CLOSE_WAIT, and CLOSE: the firewall may have reset one end already.
const LIVE: [u8; 5] = [2, 3, 4, 5, 8];
/// Linux's default.
const FIRST_EPHEMERAL_PORT: u16 = 32_768;

/// The source and destination of one direction's packets.
#[derive(Clone, Copy)]
struct Ends {
    local: SocketAddr,
    remote: SocketAddr,
}

/// A connection as the client's and the server's sockets see it, which differs under NAT.
struct Flow {
    protocol: Protocol,
    /// What conntrack knows a UDP flow by.
    original: Vec<Tuple>,
    client: Ends,
    server: Ends,
}

struct Forbidden {
    sandbox: Arc<Sandbox>,
    sockets: Vec<(Ends, Attempt)>,
}

pub struct OverlaySockets(pub Flows);

/// Asks conntrack what kube-proxy has made of a connection.
pub struct Translations(Netlink);

impl Translations {
    pub fn open() -> io::Result<Self> {
        Netlink::open(NETLINK_NETFILTER).map(Self)
    }

    pub fn backend(&self, protocol: Protocol, client: SocketAddr, dialed: SocketAddr) -> Option<SocketAddr> {
        let addresses = vec![IPTuple::SourceAddress(client.ip()), IPTuple::DestinationAddress(dialed.ip())];
        let number = ProtoTuple::Protocol(protocol.number().into());
        let ports =
            vec![number, ProtoTuple::SourcePort(client.port()), ProtoTuple::DestinationPort(dialed.port())];
        let entry = vec![ConntrackAttribute::CtaTupleOrig(vec![Tuple::Ip(addresses), Tuple::Proto(ports)])];
        let mut backend = None;
        let request = netfilter_request(family_of(client), ConntrackMessage::Get(entry), NLM_F_ACK);
        let asked = self.0.call(&request, |message: NetfilterMessage| {
            if let NetfilterMessageInner::Conntrack(ConntrackMessage::New(attributes)) = message.inner {
                backend = find!(attributes, ConntrackAttribute::CtaTupleReply).and_then(|it| Ends::of(it));
            }
        });
        Some(asked.ok().and(backend)?.local)
    }
}

fn family_of(address: SocketAddr) -> NetfilterProtoFamily {
    if address.is_ipv4() { NetfilterProtoFamily::IPv4 } else { NetfilterProtoFamily::IPv6 }
}

impl Sockets for OverlaySockets {
    type Cause = ();
    const NAME: &str = "overlay revoker";
    const SECOND_SWEEP: Option<Duration> = None;
    /// Under constant change, sweeps take at most a quarter of a core.
    const PAUSE: u32 = 3;

    fn sweep(&self, snapshots: &Snapshots, _: &[()]) -> io::Result<()> {
        sweep(snapshots, &self.0)
    }
}

fn sweep(snapshots: &Snapshots, log: &Flows) -> io::Result<()> {
    let (mut flows, conntrack) = (Vec::new(), Netlink::open(NETLINK_NETFILTER)?);
    let all = netfilter_request(NetfilterProtoFamily::Unspec, ConntrackMessage::Get(Vec::new()), NLM_F_DUMP);
    conntrack.call(&all, |message: NetfilterMessage| {
        if let NetfilterMessageInner::Conntrack(ConntrackMessage::New(attributes)) = message.inner {
            flows.extend(Flow::live(&attributes));
        }
    })?;
    let (snapshot, mut outcome) = (snapshots.borrow().clone(), Ok(()));
    let (pods, datagrams) = forbidden(&snapshot, &flows, &node_addresses()?);
    datagrams.into_iter().try_for_each(|flow| flow.forget(&conntrack))?;
    for Forbidden { sandbox, sockets } in pods.into_values() {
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
                .for_each(|(attempt, count)| log.revoked(Path::Overlay, sandbox.clone(), attempt, count)),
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

/// The TCP sockets of each pod, and the UDP flows to forget.
fn forbidden<'a>(
    snapshot: &Snapshot,
    flows: &'a [Flow],
    node: &HashSet<IpAddr>,
) -> (HashMap<SandboxId, Forbidden>, Vec<&'a Flow>) {
    let addressed = snapshot
        .sandboxes
        .values()
        .flat_map(|sandbox| sandbox.addresses.iter().map(move |own| (own.0, sandbox)));
    let sandboxes: HashMap<_, _> = addressed.collect();
    let (mut forbidden, mut datagrams) = (HashMap::new(), Vec::new());
    for flow @ &Flow { protocol, client, server, .. } in flows {
        // A pod's own node always reaches it.
        let from = client.local.ip();
        if from.is_loopback() || node.contains(&from) {
            continue;
        }
        for (direction, own, other) in
            [(Direction::Egress, client, server), (Direction::Ingress, server, client)]
        {
            let Some(&sandbox) = sandboxes.get(&own.local.ip()) else { continue };
            let attempt = Attempt {
                direction,
                peer: other.local.ip(),
                protocol: Some(protocol),
                port: server.local.port(),
            };
            match (snapshot.forbids(sandbox, attempt), protocol) {
                (false, _) => {}
                (true, Protocol::Tcp) => {
                    let none = || Forbidden { sandbox: sandbox.clone(), sockets: Vec::new() };
                    forbidden.entry(sandbox.id()).or_insert_with(none).sockets.push((own, attempt));
                }
                (true, _) => {
                    let is_pod = snapshot.locate(from).is_some();
                    datagrams.extend((is_pod && client.local.port() < FIRST_EPHEMERAL_PORT).then_some(flow));
                }
            }
        }
    }
    (forbidden, datagrams)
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
    fn live(attributes: &[ConntrackAttribute]) -> Option<Self> {
        let original = find!(attributes, ConntrackAttribute::CtaTupleOrig)?;
        let protocol = match u8::from(*find!(find!(original, Tuple::Proto)?, ProtoTuple::Protocol)?).into() {
            libc::IPPROTO_UDP => Protocol::Udp,
            _ => {
                let tcp = find!(find!(attributes, ConntrackAttribute::CtaProtoInfo)?, ProtoInfo::TCP)?;
                find!(tcp, ProtoInfoTCP::State).filter(|state| LIVE.contains(state)).map(|_| Protocol::Tcp)?
            }
        };
        let (client, server) =
            (Ends::of(original)?, Ends::of(find!(attributes, ConntrackAttribute::CtaTupleReply)?)?);
        let original = if protocol == Protocol::Udp { original.clone() } else { Vec::new() };
        Some(Self { protocol, original, client, server })
    }

    fn forget(&self, conntrack: &Netlink) -> io::Result<()> {
        let family = family_of(self.client.local);
        let entry = ConntrackMessage::Delete(vec![ConntrackAttribute::CtaTupleOrig(self.original.clone())]);
        match conntrack.call(&netfilter_request(family, entry, NLM_F_ACK), drop::<NetfilterMessage>) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            outcome => outcome,
        }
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
