//! Noticing packet rules in a pod's namespace, such as a service mesh's, which the lane would skip.

use std::sync::Arc;
use std::time::Duration;
use std::{fs, io};

use hostlane_kernel::netns;
use hostlane_model::sandbox::Sandbox;
use netlink_packet_core::{Emitable, NLM_F_DUMP, NLM_F_REQUEST, NetlinkBuffer, NetlinkHeader};
use netlink_sys::Socket;
use netlink_sys::protocols::NETLINK_NETFILTER;

use super::Lane;

/// A mesh can enrol a running pod from outside it.
const SURVEY_INTERVAL: Duration = Duration::from_secs(5);
const NEW_RULE: u16 = (libc::NFNL_SUBSYS_NFTABLES << 8 | libc::NFT_MSG_NEWRULE) as u16;
const GET_RULE: u16 = (libc::NFNL_SUBSYS_NFTABLES << 8 | libc::NFT_MSG_GETRULE) as u16;

impl Lane {
    pub(super) async fn survey_namespaces(self: Arc<Self>) {
        loop {
            tokio::time::sleep(SURVEY_INTERVAL).await;
            let sandboxes: Vec<_> = self.ledger.lock().pods.values().map(|pod| pod.sandbox.clone()).collect();
            let lane = self.clone();
            let _ = tokio::task::spawn_blocking(move || lane.survey(&sandboxes)).await;
        }
    }

    pub(super) fn survey(&self, sandboxes: &[Arc<Sandbox>]) {
        let Some(first) = sandboxes.first() else { return };
        let look = |sandbox: &Arc<Sandbox>| {
            netns::open(&sandbox.netns).and_then(netns::enter).ok().map(|()| (sandbox.id(), exist_here()))
        };
        // One thread visits them all.
        let found = netns::run_in(&first.netns, || sandboxes.iter().filter_map(look).collect::<Vec<_>>());

        let mut ledger = self.ledger.lock();
        let mut changed = false;
        for (id, redirected) in found.unwrap_or_default() {
            if let Some(pod) = ledger.pods.get_mut(&id) {
                changed |= std::mem::replace(&mut pod.redirected, redirected) != redirected;
            }
        }
        drop(ledger);
        if changed {
            self.reconsider();
        }
    }
}

/// Whether the calling thread's namespace has any nftables rule or legacy iptables table.
pub fn exist_here() -> bool {
    let legacy = |family| {
        fs::read(format!("/proc/thread-self/net/{family}_tables_names")).is_ok_and(|it| !it.is_empty())
    };
    legacy("ip") || legacy("ip6") || has_nftables_rule().unwrap_or(true)
}

fn has_nftables_rule() -> io::Result<bool> {
    // The header, then four zero bytes that ask for every family.
    let mut request = [0; 20];
    let mut header = NetlinkHeader::default();
    (header.length, header.message_type) = (request.len() as u32, GET_RULE);
    header.flags = NLM_F_REQUEST | NLM_F_DUMP;
    header.emit(&mut request);

    let socket = Socket::new(NETLINK_NETFILTER)?;
    socket.send(&request, 0)?;
    let (reply, _) = socket.recv_from_full()?;
    Ok(NetlinkBuffer::new_checked(&reply).map_err(io::Error::other)?.message_type() == NEW_RULE)
}
