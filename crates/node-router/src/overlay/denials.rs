//! Carries the packets that the firewall denied from the kernel's nflog to the audit log.

use std::io;
use std::net::IpAddr;

use hostlane_model::policy::{Attempt, Direction, Protocol};
use hostlane_model::sandbox::SandboxId;
use netlink_packet_core::NetlinkPayload;
use netlink_packet_netfilter::nflog::{ConfigCmd, ConfigMode, PacketNla, ULogMessage, config_request};
use netlink_packet_netfilter::{NetfilterMessage, NetfilterMessageInner, NetfilterProtoFamily};
use tracing::warn;

use super::{netfilter, watch};
use crate::audit::{Audit, Path, direction_label};
use crate::state::SharedState;

const GROUP: u16 = 26732;

/// The statement that reports a denied packet here, within the pod's own limit.
pub fn log_statement(direction: Direction, sandbox: SandboxId) -> String {
    let prefix = format!("{} {sandbox}", direction_label(direction));
    format!(
        r#"limit rate 20/second burst 40 packets log prefix "{prefix}" group {GROUP} snaplen 64 queue-threshold 1"#
    )
}

/// Never returns: policy holds whether or not its denials can be logged.
pub async fn report(state: SharedState, audit: Audit) {
    if let Err(error) = listen(&state, &audit).await {
        warn!(%error, group = GROUP, "cannot read nflog, so the overlay's denials are not logged");
    }
    std::future::pending().await
}

async fn listen(state: &SharedState, audit: &Audit) -> io::Result<()> {
    let socket = netfilter::open()?;
    let settings = vec![ConfigCmd::Bind.into(), ConfigMode::PACKET_MAX.into()];
    netfilter::call(&socket, config_request(NetfilterProtoFamily::Unspec, GROUP, settings), drop)?;
    socket.set_no_enobufs(true)?;
    let socket = watch::asynchronous(&socket)?;
    let mut datagram = Vec::with_capacity(netfilter::DATAGRAM);
    loop {
        datagram.clear();
        socket.recv_buf(&mut datagram).await?;
        for (id, attempt) in netfilter::payloads(&datagram).filter_map(denial) {
            if let Some(sandbox) = state.read().sandboxes.get(&id) {
                audit.denied(Path::Overlay, sandbox.clone(), attempt, None);
            }
        }
    }
}

fn denial(payload: NetlinkPayload<NetfilterMessage>) -> Option<(SandboxId, Attempt)> {
    let NetlinkPayload::InnerMessage(message) = payload else { return None };
    let NetfilterMessageInner::ULog(ULogMessage::Packet(attributes)) = message.inner else { return None };
    let (label, id) = find!(attributes, PacketNla::Prefix)?.to_str().ok()?.split_once(' ')?;
    let direction =
        [Direction::Ingress, Direction::Egress].into_iter().find(|side| direction_label(*side) == label)?;
    let attempt = attempt(direction, find!(attributes, PacketNla::Payload)?)?;
    Some((SandboxId(u64::from_str_radix(id, 16).ok()?), attempt))
}

/// Reads the first packet of a connection, which the firewall sees after DNAT and before SNAT.
fn attempt(direction: Direction, packet: &[u8]) -> Option<Attempt> {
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
    let port = protocol.and(at(packet, header + 2)).map_or(0, u16::from_be_bytes);
    let peer = if direction == Direction::Ingress { source } else { destination };
    Some(Attempt { direction, peer, protocol, port })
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
