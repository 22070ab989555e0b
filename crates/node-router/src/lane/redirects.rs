//! Noticing packet rules in a pod's namespace, such as a service mesh's, which the lane would skip.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use hostlane_kernel::netlink::{self, Netlink};
use netlink_packet_core::NLM_F_DUMP;
use netlink_packet_netfilter::NetfilterProtoFamily::Unspec;
use netlink_packet_netfilter::nftables::{GenAttribute, GenMessage, NfTablesMessage, RuleMessage};
use netlink_packet_netfilter::{NetfilterMessage, NetfilterMessageInner};
use netlink_sys::protocols::NETLINK_NETFILTER;

use crate::netlink::{find, netfilter_request};

/// Each exists once its module is loaded, in every namespace.
const LEGACY_TABLES: [&str; 2] =
    ["/proc/thread-self/net/ip_tables_names", "/proc/thread-self/net/ip6_tables_names"];

/// What was found in a namespace, with handles that tell whether it still holds. Asking them costs a
/// fraction of entering the namespace again.
pub struct RedirectCheck {
    /// Whether it has any nftables rule or legacy iptables table.
    pub redirected: bool,
    nftables: Netlink,
    legacy: Vec<File>,
    seen: RulesetVersion,
}

#[derive(PartialEq)]
struct RulesetVersion {
    /// Changes with every nftables transaction.
    generation: Option<u32>,
    has_legacy_table: bool,
}

impl RedirectCheck {
    /// In the calling thread's namespace.
    pub fn here() -> io::Result<Self> {
        let nftables = Netlink::open(NETLINK_NETFILTER)?;
        let legacy: Vec<_> = LEGACY_TABLES.iter().flat_map(File::open).collect();
        let seen = RulesetVersion::through(&nftables, &legacy);
        let redirected = seen.has_legacy_table || has_nftables_rule().unwrap_or(true);
        Ok(Self { redirected, nftables, legacy, seen })
    }

    pub fn is_current(&self, legacy_modules: usize) -> bool {
        let now = RulesetVersion::through(&self.nftables, &self.legacy);
        self.legacy.len() == legacy_modules && now.generation.is_some() && now == self.seen
    }
}

impl RulesetVersion {
    fn through(nftables: &Netlink, legacy: &[File]) -> Self {
        let generation = generation(nftables);
        let lists_a_table = |names: &File| names.read_at(&mut [0], 0).is_ok_and(|length| length > 0);
        Self { generation, has_legacy_table: legacy.iter().any(lists_a_table) }
    }
}

pub fn legacy_modules() -> usize {
    LEGACY_TABLES.iter().filter(|names| Path::new(names).exists()).count()
}

/// On a socket of its own, since it leaves the rest of the list unread.
fn has_nftables_rule() -> io::Result<bool> {
    let rules = netfilter_request(
        Unspec,
        NfTablesMessage::GetRule(RuleMessage { attributes: Vec::new() }),
        NLM_F_DUMP,
    );
    Ok(matches!(Netlink::open(NETLINK_NETFILTER)?.exchange(&rules).next(), Some(Ok(_))))
}

fn generation(nftables: &Netlink) -> Option<u32> {
    let request =
        netfilter_request(Unspec, NfTablesMessage::GetGen(GenMessage { attributes: Vec::new() }), 0);
    let reply: NetfilterMessage = netlink::parse(&nftables.exchange(&request).next()?.ok()?)?;
    let NetfilterMessageInner::NfTables(NfTablesMessage::NewGen(reply)) = reply.inner else { return None };
    find!(reply.attributes, GenAttribute::Id).copied()
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use nix::sched::{CloneFlags, unshare};

    use super::*;

    #[test]
    fn a_check_goes_stale_exactly_when_the_rules_change() {
        let in_a_new_namespace = || {
            unshare(CloneFlags::CLONE_NEWNET).expect("this test needs root");
            let modules = legacy_modules();
            for (change, redirected) in [
                ("add table ip t; add chain ip t c", false),
                ("add rule ip t c accept", true),
                ("flush ruleset", false),
            ] {
                let before = RedirectCheck::here().unwrap();
                assert!(before.is_current(modules));
                assert!(Command::new("nft").arg(change).status().unwrap().success());
                assert!(!before.is_current(modules), "after {change}");
                assert_eq!(RedirectCheck::here().unwrap().redirected, redirected, "after {change}");
            }
        };
        std::thread::spawn(in_a_new_namespace).join().unwrap();
    }
}
