//! Noticing packet rules in a pod's namespace, such as a service mesh's, which the lane would skip.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use netlink_packet_core::{Emitable, NLM_F_DUMP, NLM_F_REQUEST, NetlinkBuffer, NetlinkHeader};
use netlink_sys::Socket;
use netlink_sys::protocols::NETLINK_NETFILTER;

/// Each exists once its module is loaded, in every namespace.
const LEGACY_TABLES: [&str; 2] =
    ["/proc/thread-self/net/ip_tables_names", "/proc/thread-self/net/ip6_tables_names"];

/// What was found in a namespace, with handles that tell whether it still holds. Asking them costs a
/// fraction of entering the namespace again.
pub struct Lookout {
    /// Whether it has any nftables rule or legacy iptables table.
    pub redirected: bool,
    nftables: Socket,
    legacy: Vec<File>,
    seen: Sight,
}

#[derive(PartialEq)]
struct Sight {
    /// Changes with every nftables transaction.
    generation: Option<[u8; 4]>,
    has_legacy_table: bool,
}

impl Lookout {
    /// In the calling thread's namespace.
    pub fn here() -> io::Result<Self> {
        let nftables = Socket::new(NETLINK_NETFILTER)?;
        let legacy: Vec<_> = LEGACY_TABLES.iter().flat_map(File::open).collect();
        let seen = Sight::through(&nftables, &legacy);
        let redirected = seen.has_legacy_table || has_nftables_rule().unwrap_or(true);
        Ok(Self { redirected, nftables, legacy, seen })
    }

    pub fn is_current(&self, legacy_modules: usize) -> bool {
        let now = Sight::through(&self.nftables, &self.legacy);
        self.legacy.len() == legacy_modules && now.generation.is_some() && now == self.seen
    }
}

impl Sight {
    fn through(nftables: &Socket, legacy: &[File]) -> Self {
        // After the family's header and the first attribute's.
        let generation = ask(nftables, libc::NFT_MSG_GETGEN, 0, libc::NFT_MSG_NEWGEN)
            .ok()
            .and_then(|payload| payload?.get(8..)?.first_chunk().copied());
        let lists_a_table = |names: &File| names.read_at(&mut [0], 0).is_ok_and(|length| length > 0);
        Self { generation, has_legacy_table: legacy.iter().any(lists_a_table) }
    }
}

pub fn legacy_modules() -> usize {
    LEGACY_TABLES.iter().filter(|names| Path::new(names).exists()).count()
}

/// On a socket of its own, since it leaves the rest of the list unread.
fn has_nftables_rule() -> io::Result<bool> {
    let socket = Socket::new(NETLINK_NETFILTER)?;
    Ok(ask(&socket, libc::NFT_MSG_GETRULE, NLM_F_DUMP, libc::NFT_MSG_NEWRULE)?.is_some())
}

/// The payload of the first answer, if that is of the `expected` kind.
fn ask(socket: &Socket, question: i32, flags: u16, expected: i32) -> io::Result<Option<Vec<u8>>> {
    let message_type = |kind| (libc::NFNL_SUBSYS_NFTABLES << 8 | kind) as u16;
    // The header, then four zero bytes that ask for every family.
    let mut request = [0; 20];
    let mut header = NetlinkHeader::default();
    (header.length, header.message_type) = (request.len() as u32, message_type(question));
    header.flags = NLM_F_REQUEST | flags;
    header.emit(&mut request);

    socket.send(&request, 0)?;
    let (reply, _) = socket.recv_from_full()?;
    let reply = NetlinkBuffer::new_checked(&reply).map_err(io::Error::other)?;
    Ok((reply.message_type() == message_type(expected)).then(|| reply.payload().to_vec()))
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use nix::sched::{CloneFlags, unshare};

    use super::*;

    #[test]
    fn a_lookout_goes_stale_exactly_when_the_rules_change() {
        let in_a_new_namespace = || {
            unshare(CloneFlags::CLONE_NEWNET).expect("this test needs root");
            let modules = legacy_modules();
            for (change, redirected) in [
                ("add table ip t; add chain ip t c", false),
                ("add rule ip t c accept", true),
                ("flush ruleset", false),
            ] {
                let before = Lookout::here().unwrap();
                assert!(before.is_current(modules));
                assert!(Command::new("nft").arg(change).status().unwrap().success());
                assert!(!before.is_current(modules), "after {change}");
                assert_eq!(Lookout::here().unwrap().redirected, redirected, "after {change}");
            }
        };
        std::thread::spawn(in_a_new_namespace).join().unwrap();
    }
}
