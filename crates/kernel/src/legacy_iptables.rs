//! Reading the FORWARD chain of iptables-legacy, which netlink does not show.

use std::fs;
use std::os::fd::AsFd;

use rustix::net::{self, AddressFamily, SocketFlags, SocketType};

use crate::socket::read_option;

const GET_INFO: i32 = 64;
const GET_ENTRIES: i32 = 65;
const TABLE: &str = "filter";
/// Where `ipt_getinfo` has the chain's first rule, its policy and the table's size, and how long it is.
const FIRST_RULE: usize = 44;
const POLICY: usize = 64;
const SIZE: usize = 80;
const INFO: usize = 84;
/// The headers of `ipt_get_entries` and of a rule's target.
const ENTRIES_HEADER: usize = 40;
const TARGET_HEADER: usize = 32;
const DROP: i32 = -1;

/// Whether the chain's policy has dropped a packet, while none of its rules names a link that begins with `link`.
pub fn drops_forwarded(ipv6: bool, link: &str) -> Option<bool> {
    let (names, family, level, rule_size) = match ipv6 {
        false => ("ip_tables_names", AddressFamily::INET, libc::IPPROTO_IP, 112),
        true => ("ip6_tables_names", AddressFamily::INET6, libc::IPPROTO_IPV6, 168),
    };
    // To ask for a table would create it.
    fs::read_to_string(format!("/proc/thread-self/net/{names}")).ok()?.lines().find(|name| *name == TABLE)?;
    let socket = net::socket_with(family, SocketType::DGRAM, SocketFlags::CLOEXEC, None).ok()?;
    let ask = |option, length: usize, size: usize| {
        let mut request = [TABLE.as_bytes(), &[0; 32 - TABLE.len()], &(size as u32).to_ne_bytes()].concat();
        request.resize(length, 0);
        read_option(socket.as_fd(), level, option, &mut request).ok().map(|_| request)
    };
    let word = |bytes: &[u8], at: usize| Some(i32::from_ne_bytes(*bytes.get(at..)?.first_chunk()?));
    let info = ask(GET_INFO, INFO, 0)?;
    let [first, policy, size] =
        [word(&info, FIRST_RULE)?, word(&info, POLICY)?, word(&info, SIZE)?].map(|it| it as usize);
    let table = ask(GET_ENTRIES, ENTRIES_HEADER + size, size)?.split_off(ENTRIES_HEADER);
    let counters = table.get(policy + rule_size - 16..policy + rule_size)?;
    let names_it = table.get(first..policy)?.windows(link.len()).any(|part| part == link.as_bytes());
    Some(word(&table, policy + rule_size + TARGET_HEADER)? == DROP && counters != [0; 16] && !names_it)
}
