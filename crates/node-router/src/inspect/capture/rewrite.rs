//! Turns a lane segment into the packet that the pod believes it is.

use std::net::{IpAddr, SocketAddr};

use etherparse::{IpNumber, Ipv4Header, Ipv6Header, TcpHeader};
use hostlane_ebpf::capture::Captured;

const HOPS: u8 = 64;
const NO_OPERATION: u8 = 1;
/// It holds a ticket, which is not the pod's to know.
const LANE_OPTION: u8 = 254;
/// A segment can be longer than any IP packet.
const MAX_PAYLOAD: usize = 65_000;

/// None if the segment is malformed.
pub fn as_shown(header: &Captured, segment: &[u8]) -> Vec<Vec<u8>> {
    let mut ends = [header.local.with_port(header.local_port), header.peer.with_port(header.peer_port)];
    ends.rotate_left(usize::from(header.is_sent == 0));
    let Ok((tcp, payload)) = TcpHeader::from_slice(segment) else { return Vec::new() };
    let pieces = (0..payload.len().max(1)).step_by(MAX_PAYLOAD).filter_map(|start| {
        let (end, sequence_number) =
            (payload.len().min(start + MAX_PAYLOAD), tcp.sequence_number.wrapping_add(start as u32));
        packet(
            ends,
            TcpHeader { sequence_number, fin: tcp.fin && end == payload.len(), ..tcp.clone() },
            &payload[start..end],
        )
    });
    pieces.collect()
}

fn packet([from, to]: [SocketAddr; 2], mut tcp: TcpHeader, payload: &[u8]) -> Option<Vec<u8>> {
    (tcp.source_port, tcp.destination_port) = (from.port(), to.port());
    tcp.set_options_raw(&without_ticket(tcp.options.to_vec())).ok()?;
    let length = (tcp.header_len() + payload.len()).try_into().ok()?;
    let ip = match (from.ip(), to.ip()) {
        (IpAddr::V4(from), IpAddr::V4(to)) => {
            let mut ip = Ipv4Header::new(length, HOPS, IpNumber::TCP, from.octets(), to.octets()).ok()?;
            (ip.header_checksum, tcp.checksum) =
                (ip.calc_header_checksum(), tcp.calc_checksum_ipv4(&ip, payload).ok()?);
            ip.to_bytes().to_vec()
        }
        (IpAddr::V6(from), IpAddr::V6(to)) => {
            let (source, destination) = (from.octets(), to.octets());
            let (next_header, hop_limit) = (IpNumber::TCP, HOPS);
            let ip = Ipv6Header {
                payload_length: length,
                next_header,
                hop_limit,
                source,
                destination,
                ..Default::default()
            };
            tcp.checksum = tcp.calc_checksum_ipv6(&ip, payload).ok()?;
            ip.to_bytes().to_vec()
        }
        _ => return None,
    };
    Some([&ip[..], &tcp.to_bytes(), payload].concat())
}

fn without_ticket(mut options: Vec<u8>) -> Vec<u8> {
    let mut start = 0;
    while let Some(&kind) = options.get(start) {
        let length =
            if kind <= NO_OPERATION { 1 } else { options.get(start + 1).map_or(1, |it| (*it).max(1)) };
        let end = options.len().min(start + usize::from(length));
        if kind == LANE_OPTION {
            options[start..end].fill(NO_OPERATION);
        }
        start = end;
    }
    options
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 100, ..ProptestConfig::default() })]

        #[test]
        fn any_segment_keeps_its_payload_or_is_left_out(start in vec(any::<u8>(), 0..70), more in prop_oneof![Just(0), 64_900..65_600usize]) {
            let segment = [start, vec![0; more]].concat();
            let payload = |segment: &[u8]| TcpHeader::from_slice(segment).map(|(_, it)| it.to_vec()).unwrap_or_default();
            let packets = as_shown(&Captured::default(), &segment);
            prop_assert_eq!(Vec::from_iter(packets.iter().flat_map(|it| payload(&it[Ipv6Header::LEN..]))), payload(&segment));
        }

        #[test]
        fn only_the_lanes_option_is_blanked(ticket in vec(any::<u8>(), 14), size: [u8; 2]) {
            let around = |middle: &[u8]| [&[2, 4][..], &size, &[1], middle, &[3, 3, 254]].concat();
            prop_assert_eq!(without_ticket(around(&[&[254, 16][..], &ticket].concat())), around(&[1; 16]));
        }
    }
}
