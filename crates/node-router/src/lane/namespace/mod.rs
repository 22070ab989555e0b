//! The lane's network namespace: one link, the node's own addresses, and a route to each node that it may reach.
//!
//! A container with NET_ADMIN can change any of that through a host socket, so each change is put right at once.

mod encryption;
mod inside;
mod sysctls;
mod uplinks;

use std::collections::BTreeMap;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use anyhow::{Context, Result};
use futures::future::select_all;
use hostlane_ebpf::guard::boundary::{self, Way};
use hostlane_ebpf::guard::{Guard, records};
use hostlane_kernel::{host, netns};
use hostlane_model::address::NodeIp;
use hostlane_model::wiring::{ENCRYPTED_LINK, LANE_LINK, LANE_MAC};
use netlink_packet_core::NLM_F_CREATE;
use rtnetlink::packet_route::RouteNetlinkMessage::NewLink;
use rtnetlink::packet_route::link::{InfoData, InfoVeth, LinkAttribute};
use rtnetlink::{LinkUnspec, LinkVeth};
use tokio::task::block_in_place;
use tokio::time::{Instant, sleep_until};

use super::handle::Lane;
use super::rules::{Fault, Obstacle, Uplinks};
use crate::config::Config;
use crate::enforce::{INSPECTION, RETRY};
use crate::netlink::LOOPBACK;
use crate::netlink::routing::Routing;
use crate::netlink::watch::Subscription;
use crate::netlink::{Links, find};
use crate::snapshot::{Snapshot, Snapshots};
use crate::sysctl;

pub struct Namespace {
    config: Arc<Config>,
    guard: Arc<Guard>,
    file: File,
    cookie: u64,
    node: Routing,
    inside: Routing,
    changes: Vec<Subscription>,
}

impl Namespace {
    /// Finds the namespace or makes it, with its link. It blocks.
    pub fn open(config: Arc<Config>, guard: Arc<Guard>) -> Result<Self> {
        let file = host::pin_lane_netns(None)?;
        let (cookie, inside, changes) = netns::within(&file, || {
            anyhow::Ok((netns::cookie()?, Routing::open()?, Subscription::to_routes()?))
        })??;
        let mut changes = vec![changes, Subscription::to_routes()?];
        // A kernel without IPsec has nothing to announce.
        changes.extend(Subscription::to_ipsec_policies());
        let namespace = Self { config, guard, file, cookie, node: Routing::open()?, inside, changes };
        namespace.copy_sysctls()?;
        namespace.ensure_link()?;
        Ok(namespace)
    }

    pub async fn run(mut self, lane: Lane, mut snapshots: Snapshots) {
        let (mut due, mut snapshot) = (Instant::now() + INSPECTION, snapshots.borrow().clone());
        let mut copied = Ok(());
        loop {
            let (uplinks, failure) = match copied.and_then(|()| block_in_place(|| self.follow(&snapshot))) {
                Ok(uplinks) => (Some(uplinks), None),
                Err(error) => {
                    due = due.min(Instant::now() + RETRY);
                    if self.config.encryption {
                        stop_clear_packets();
                    }
                    (None, Some(format!("the lane's namespace is not up to date: {error:#}")))
                }
            };
            lane.tell(|state| {
                uplinks.into_iter().for_each(|uplinks| state.set_uplinks(uplinks));
                state.set_fault(Fault::Namespace, failure);
            });
            let changes = select_all(self.changes.iter_mut().map(|it| Box::pin(it.next())));
            let is_due = tokio::select! {
                Ok(_) = snapshots.wait_for(|it| !it.view.nodes.is(&snapshot.view.nodes)) => false,
                _ = changes => false,
                () = sleep_until(due) => true,
            };
            (snapshot, copied) = (snapshots.borrow().clone(), Ok(()));
            if is_due {
                (due, copied) = (Instant::now() + INSPECTION, block_in_place(|| self.copy_sysctls()));
            }
        }
    }

    fn copy_sysctls(&self) -> Result<()> {
        sysctls::copy(&self.file, &self.config.lane_ports).context("setting its sysctls")
    }

    fn follow(&self, snapshot: &Snapshot) -> Result<Uplinks> {
        host::pin_lane_netns(Some(&self.file)).context("pinning it")?;
        let (links, namespace) = self.ensure_link()?;
        // Until the controller is heard from, the previous router's routes stand.
        let Some(own) = snapshot.own_node() else { return Ok(Uplinks::new()) };
        let found = uplinks::find(&self.node, &links, own, snapshot, self.config.mtu)
            .context("finding the way to each node")?;
        let usable =
            BTreeMap::from_iter(found.iter().filter_map(|(node, it)| Some((node.0, *it.as_ref().ok()?))));

        let mut guarded = uplinks::arrivals(&self.node, &links, usable.values(), snapshot)?;
        for link in &guarded {
            boundary::attach(&host::pins(), Way::In, *link)
                .with_context(|| format!("attaching to link {link}"))?;
        }
        guarded.push(namespace.link);
        boundary::retain(&host::pins(), &guarded)?;

        let peers = &self.guard.peers;
        peers
            .keys()
            .iter()
            .filter(|peer| !usable.contains_key(&peer.ip()))
            .for_each(|peer| peers.remove(peer));
        for (&node, uplink) in &usable {
            let peer = records::Peer {
                own_node: uplink.source.into(),
                next_hop: uplink.next_hop.into(),
                uplink: uplink.link,
            };
            // A lookup can miss an entry that is being replaced, and the node would then reset that connection.
            if peers.get(&node.into()) != Some(peer) {
                peers.insert(&node.into(), &peer)?;
            }
        }
        inside::address(&self.inside, namespace.inner_link, &usable).context("addressing its link")?;
        inside::route(&self.inside, namespace.inner_link, &usable).context("routing in it")?;
        // The routes stay, so that the other end hears of each connection that is cut.
        let encrypted = encryption::sign(&self.config, &links, own)?.map(Obstacle::Encrypted);
        let beyond = |node: &NodeIp| encrypted.clone().filter(|_| !own.addresses.contains(node));
        Ok(found.into_iter().map(|(node, uplink)| (node, uplink.err().or(beyond(&node)))).collect())
    }

    /// Returns the node's links too.
    fn ensure_link(&self) -> Result<(Links, records::Namespace)> {
        let (mut links, mut inner_links) = (self.node.links()?, self.inside.links()?);
        if self.describe(&links, &inner_links).is_none() {
            self.create_link(&links).with_context(|| format!("creating {LANE_LINK}"))?;
            (links, inner_links) = (self.node.links()?, self.inside.links()?);
        }
        let namespace = self.describe(&links, &inner_links).context("its link has disappeared")?;
        self.guard.namespace.insert(&0, &namespace)?;
        // Before the link is up, so that nothing ever leaves unseen.
        boundary::attach(&host::pins(), Way::Out, namespace.link).context("attaching to its link")?;
        inside::raise(&self.node, &links[LANE_LINK])?;
        inside::tidy_links(&self.inside, &inner_links, namespace.inner_link)?;
        Ok((links, namespace))
    }

    /// `None` unless the link exists, and leads into this namespace.
    fn describe(&self, links: &Links, inner_links: &Links) -> Option<records::Namespace> {
        let outer = links.get(LANE_LINK)?;
        let (link, inner_link) = (outer.header.index, *find!(outer.attributes, LinkAttribute::Link)?);
        let inner = inner_links.values().find(|it| it.header.index == inner_link)?;
        find!(inner.attributes, LinkAttribute::Link).filter(|peer| **peer == link)?;
        let id = *find!(outer.attributes, LinkAttribute::LinkNetNsId)? as u32;
        let encrypted_link = links.get(ENCRYPTED_LINK).map_or(0, |it| it.header.index);
        Some(records::Namespace { cookie: self.cookie, id, link, inner_link, encrypted_link })
    }

    fn create_link(&self, links: &Links) -> Result<()> {
        remove_link(&self.node, links)?;
        let inner = LinkUnspec::new_with_name(inside::LINK).setns_by_fd(self.file.as_raw_fd()).build();
        let pair =
            LinkVeth::new(LANE_LINK, inside::LINK).set_info_data(InfoData::Veth(InfoVeth::Peer(inner)));
        self.node.change(NewLink(pair.address(LANE_MAC.into()).down().build()), NLM_F_CREATE)?;
        sysctl::disable_ipv6(LANE_LINK);
        Ok(())
    }
}

/// For a node that encrypts, and cannot keep the boundary up to date: leaves the lane no way out but WireGuard.
pub fn stop_clear_packets() {
    let Ok(guard) = Guard::open(&host::pins()) else { return };
    let encrypted_link = guard.namespace.get(&0).map_or(0, |it| it.encrypted_link);
    for (node, peer) in
        guard.peers.entries().filter(|(_, it)| ![LOOPBACK, encrypted_link].contains(&it.uplink))
    {
        let _ = guard.peers.insert(&node, &records::Peer { uplink: encrypted_link, ..peer });
    }
}

/// Cuts the namespace off, and leaves it to end with its last socket.
pub fn remove() -> Result<()> {
    let node = Routing::open()?;
    let links = node.links()?;
    links.values().for_each(|link| boundary::remove_filter(&host::pins(), link.header.index));
    remove_link(&node, &links).with_context(|| format!("removing {LANE_LINK}"))?;
    host::unpin_lane_netns().context("unmounting the lane's namespace")
}

fn remove_link(node: &Routing, links: &Links) -> Result<()> {
    let Some(link) = links.get(LANE_LINK) else { return Ok(()) };
    Ok(node.remove_link(link)?)
}
