//! The node's IPsec policies.

use std::io;
use std::net::IpAddr;

use hostlane_kernel::netlink::{Netlink, raw_request};
use ipnet::IpNet;
use netlink_packet_core::{NLM_F_DUMP, NetlinkBuffer, NlasIterator};
use netlink_sys::protocols::NETLINK_XFRM;

// From linux/xfrm.h: a request, an attribute, and places in `xfrm_userpolicy_info`.
const GET_POLICY: u16 = 0x15;
const TEMPLATES: u16 = 5;
const FAMILY: usize = 40;
const PREFIX_LENGTHS: usize = 42;
const DIRECTION: usize = 160;
const BLOCKS: usize = 161;
const SIZE: usize = 168;
const OUTBOUND: u8 = 1;

/// The source and destination of each policy that encrypts or blocks what the node sends, whatever its ports.
pub fn protected() -> io::Result<Vec<(IpNet, IpNet)>> {
    let netlink = match Netlink::open(NETLINK_XFRM) {
        Err(error) if error.raw_os_error() == Some(libc::EPROTONOSUPPORT) => return Ok(Vec::new()),
        opened => opened?,
    };
    let policies: Vec<_> =
        netlink.exchange(&raw_request(GET_POLICY, NLM_F_DUMP, &[])).collect::<io::Result<_>>()?;
    Ok(policies.iter().filter_map(|policy| selector(NetlinkBuffer::new(policy).payload())).collect())
}

fn selector(policy: &[u8]) -> Option<(IpNet, IpNet)> {
    let (info, attributes) = policy.split_first_chunk::<SIZE>()?;
    let encrypts = NlasIterator::new(attributes).flatten().any(|it| it.kind() == TEMPLATES);
    let is_ipv4 = u16::from_ne_bytes([info[FAMILY], info[FAMILY + 1]]) == libc::AF_INET as u16;
    // The destination comes first.
    let range = |index: usize| {
        let bytes = &info[16 * index..];
        let address = if is_ipv4 {
            IpAddr::from(*bytes.first_chunk::<4>()?)
        } else {
            (*bytes.first_chunk::<16>()?).into()
        };
        IpNet::new(address, info[PREFIX_LENGTHS + index]).ok()
    };
    range(1).zip(range(0)).filter(|_| info[DIRECTION] == OUTBOUND && (encrypts || info[BLOCKS] != 0))
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use nix::sched::{CloneFlags, unshare};
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn only_policies_that_encrypt_or_block_what_is_sent_are_listed() {
        let in_a_new_namespace = || {
            unshare(CloneFlags::CLONE_NEWNET).expect("this test needs root");
            for policy in [
                "src 192.0.2.1 dst 192.0.2.0/25 proto udp dport 4789 dir out tmpl proto esp",
                "src fd00::/64 dst fd01::2 dir out action block",
                "src 192.0.2.3 dst 192.0.2.1 dir in tmpl proto esp",
                "src 192.0.2.1 dst 192.0.2.4 dir out",
            ] {
                let added =
                    Command::new("ip").args(["xfrm", "policy", "add"]).args(policy.split(' ')).status();
                assert!(added.unwrap().success(), "{policy}");
            }
            let mut found =
                Vec::from_iter(protected().unwrap().iter().map(|(from, to)| format!("{from} {to}")));
            found.sort();
            assert_eq!(found, ["192.0.2.1/32 192.0.2.0/25", "fd00::/64 fd01::2/128"]);
        };
        std::thread::spawn(in_a_new_namespace).join().unwrap();
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn no_other_direction_is_listed(policy in vec(0..3u8, 0..2 * SIZE)) {
            prop_assert!(selector(&policy).is_none() || policy[DIRECTION] == OUTBOUND);
        }
    }
}
