//! Carries the packets that the firewall denied from the kernel's nflog to the flow log.

use std::io;
use std::net::IpAddr;

use hostlane_kernel::netlink::{self, DATAGRAM, Netlink};
use hostlane_model::policy::{Attempt, Direction, Protocol};
use hostlane_model::report::Path;
use hostlane_model::sandbox::SandboxId;
use netlink_packet_core::NLM_F_ACK;
use netlink_packet_netfilter::nflog::{ConfigCmd, ConfigMode, PacketNla, ULogMessage};
use netlink_packet_netfilter::{
    NetfilterHeader, NetfilterMessage, NetfilterMessageInner, NetfilterProtoFamily,
};
use netlink_sys::protocols::NETLINK_NETFILTER;
use tracing::warn;

use crate::flows::Flows;
use crate::netlink::rule::Rule;
use crate::netlink::{find, watch};
use crate::snapshot::Snapshots;

const GROUP: u16 = 26732;

/// Has a rule report a denied packet here, within the pod's own limit.
pub(super) fn log(rule: Rule, direction: Direction, sandbox: SandboxId) -> Rule {
    rule.limit(20, 40).log(GROUP, &format!("{} {sandbox}", direction.label()))
}

/// Never returns: policy holds whether or not its denials can be logged.
pub async fn report(snapshots: Snapshots, flows: Flows) {
    if let Err(error) = listen(&snapshots, &flows).await {
        warn!(%error, group = GROUP, "cannot read nflog, so the overlay's denials are not logged");
    }
    std::future::pending().await
}

async fn listen(snapshots: &Snapshots, flows: &Flows) -> io::Result<()> {
    let nflog = Netlink::open(NETLINK_NETFILTER)?;
    let settings = ULogMessage::Config(vec![ConfigCmd::Bind.into(), ConfigMode::PACKET_MAX.into()]);
    let bind = NetfilterMessage::new(NetfilterHeader::new(NetfilterProtoFamily::Unspec, 0, GROUP), settings);
    nflog.call(&netlink::request(&bind, NLM_F_ACK), drop::<NetfilterMessage>)?;
    nflog.socket.set_no_enobufs(true)?;
    let (socket, mut datagram) = (watch::asynchronous(&nflog.socket)?, Vec::with_capacity(DATAGRAM));
    loop {
        datagram.clear();
        socket.recv_buf(&mut datagram).await?;
        for (id, (attempt, client_port)) in
            netlink::messages(&datagram).filter_map(netlink::parse).filter_map(denial)
        {
            if let Some(sandbox) = snapshots.borrow().sandboxes.get(&id) {
                flows.denied(Path::Overlay, sandbox.clone(), attempt, client_port, None);
            }
        }
    }
}

fn denial(message: NetfilterMessage) -> Option<(SandboxId, (Attempt, u16))> {
    let NetfilterMessageInner::ULog(ULogMessage::Packet(attributes)) = message.inner else { return None };
    let (label, id) = find!(attributes, PacketNla::Prefix)?.to_str().ok()?.split_once(' ')?;
    let direction = Direction::BOTH.into_iter().find(|side| side.label() == label)?;
    let attempt = attempt(direction, find!(attributes, PacketNla::Payload)?)?;
    Some((SandboxId(u64::from_str_radix(id, 16).ok()?), attempt))
}

/// Reads the first packet of a connection, which the firewall sees after DNAT and before SNAT. Also gives its source port.
fn attempt(direction: Direction, packet: &[u8]) -> Option<(Attempt, u16)> {
    fn at<const N: usize>(bytes: &[u8], offset: usize) -> Option<[u8; N]> {
        bytes.get(offset..)?.first_chunk().copied()
    }
    let first = *packet.first()?;
    let (source, destination, protocol, header): (IpAddr, IpAddr, _, _) = match first >> 4 {
        4 => (
            at::<4>(packet, 12)?.into(),
            at::<4>(packet, 16)?.into(),
            packet[9],
            usize::from(first & 0xf) * 4,
        ),
        6 => (at::<16>(packet, 8)?.into(), at::<16>(packet, 24)?.into(), packet[6], 40),
        _ => return None,
    };
    let protocol = match protocol.into() {
        libc::IPPROTO_TCP => Some(Protocol::Tcp),
        libc::IPPROTO_UDP => Some(Protocol::Udp),
        libc::IPPROTO_SCTP => Some(Protocol::Sctp),
        _ => None,
    };
    let [client_port, port] =
        [0, 2].map(|it| protocol.and(at(packet, header + it)).map_or(0, u16::from_be_bytes));
    let peer = if direction == Direction::Ingress { source } else { destination };
    Some((Attempt { direction, peer, protocol, port }, client_port))
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_packet_is_read_once_it_holds_both_addresses(
            (first, needed) in prop_oneof![(0x40..0x50u8, Just(20)), (0x60..0x70u8, Just(40))],
            rest in vec(prop_oneof![any::<u8>(), Just(6)], 0..64),
        ) {
            let packet = [&[first], &rest[..]].concat();
            prop_assert_eq!(attempt(Direction::Egress, &packet).is_some(), packet.len() >= needed);
        }
    }
}
