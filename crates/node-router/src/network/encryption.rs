//! The WireGuard device with its key and peers, and the veth that gives it an Ethernet link.
//!
//! The tunnel and the lane send to that link what they would send to the uplink. It leads nowhere else, so a
//! packet that WireGuard cannot take is lost.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use anyhow::{Context, Result, bail};
use base64::prelude::{BASE64_STANDARD, Engine};
use hostlane_ebpf::wireguard::{self, Filters};
use hostlane_model::report::EncryptionStatus;
use hostlane_model::view::Wireguard;
use hostlane_model::wiring::{ENCRYPTED_LINK, Mac, TUNNEL, WIREGUARD};
use netlink_packet_core::{NLM_F_CREATE, NLM_F_EXCL};
use rtnetlink::packet_route::RouteNetlinkMessage::{NewLink, SetLink};
use rtnetlink::packet_route::address::{AddressAttribute, AddressScope};
use rtnetlink::packet_route::link::{InfoData, InfoVeth, LinkAttribute, LinkFlags, LinkMessage};
use rtnetlink::{LinkUnspec, LinkVeth, LinkWireguard};
use tokio::sync::watch;

use super::topology::Topology;
use crate::config::Config;
use crate::netlink::routing::Routing;
use crate::netlink::tc::{Hook, Place, Tc};
use crate::netlink::wireguard::{Device, Peer, PublicKey};
use crate::netlink::{Links, find};
use crate::sysctl;

/// The veth's other end.
const FAR_END: &str = "hostlane.wg.end";
const ETHERNET_MAC: Mac = [2, b'h', b'l', 0, 0, 2];
const FAR_MAC: Mac = [2, b'h', b'l', 0, 0, 3];
/// Even a loose rp_filter drops what arrives on a link that has no address.
const PLACEHOLDER: Ipv4Addr = Ipv4Addr::new(169, 254, 104, 108);

#[derive(Clone, Default, PartialEq, Eq)]
pub struct State {
    pub own: Option<Wireguard>,
    pub status: EncryptionStatus,
}

#[derive(Default)]
pub struct Encryption {
    pub state: watch::Sender<State>,
    filters: Option<Filters>,
    /// The two links that are known to have them.
    filtered: Option<[u32; 2]>,
}

impl Encryption {
    /// Has the next pass attach the filters again, in case something removed them.
    pub fn doubt(&mut self) {
        self.filtered = None;
    }

    /// It blocks, and leaves `links` up to date. `mtu` is what the tunnel and the lane may send.
    pub fn reconcile(
        &mut self,
        config: &Config,
        topology: &Topology,
        mtu: u32,
        links: &mut Links,
    ) -> Result<()> {
        let routing = Routing::open()?;
        if !config.encryption {
            let mut own = [WIREGUARD, ENCRYPTED_LINK].into_iter().filter_map(|name| links.remove(name));
            return own.try_for_each(|link| routing.remove_link(&link)).context("removing WireGuard");
        }
        let set_up = self.set_up(&routing, config, topology, mtu, links);
        let none = BTreeMap::new();
        let (own, keys) = set_up.as_ref().map_or((None, &none), |(own, keys)| (Some(*own), keys));
        let state = State { own, status: status(topology, own, keys) };
        self.state.send_if_modified(|earlier| std::mem::replace(earlier, state) != *earlier);
        set_up.map(drop)
    }

    fn set_up(
        &mut self,
        routing: &Routing,
        config: &Config,
        topology: &Topology,
        mtu: u32,
        links: &mut Links,
    ) -> Result<(Wireguard, BTreeMap<PublicKey, Peer>)> {
        if ![WIREGUARD, ENCRYPTED_LINK].iter().all(|name| links.contains_key(*name)) {
            create_links(routing, links)?;
            *links = routing.links()?;
        }
        let link = |name: &str| links.get(name).with_context(|| format!("{name} has disappeared"));
        let (encrypting, ethernet, far_end) = (link(WIREGUARD)?, link(ENCRYPTED_LINK)?, link(FAR_END)?);
        self.join(encrypting.header.index, ethernet.header.index, far_end.header.index)?;
        admit_nodes(routing, ethernet.header.index, topology)
            .with_context(|| format!("preparing {ENCRYPTED_LINK}"))?;
        raise(routing, far_end, mtu).and(raise(routing, ethernet, mtu))?;

        let (device, port) = (Device::open(encrypting.header.index)?, config.wireguard_port);
        let (mut present, label) = (device.read()?, format!("key generation {}", config.key_generation));
        if present.public_key.is_none()
            || find!(encrypting.attributes, LinkAttribute::IfAlias) != Some(&label)
        {
            device.make_key().context("making a key")?;
            routing.change(
                SetLink(LinkUnspec::new_with_index(encrypting.header.index).alias(label).build()),
                0,
            )?;
            present = device.read()?;
            tracing::info!(generation = config.key_generation, "made a new WireGuard key");
        }
        let listening = if present.port == port { Ok(()) } else { device.listen(port) };
        let listening = listening.map_err(Into::into).and_then(|()| raise(routing, encrypting, mtu));
        listening.with_context(|| format!("opening WireGuard's UDP port, {port}"))?;
        let wanted = peers(topology, &present.peers);
        device.change_peers(&present.peers, &wanted).context("changing WireGuard's peers")?;
        Ok((Wireguard { public_key: present.public_key.context("WireGuard took no key")?, port }, wanted))
    }

    fn join(&mut self, wireguard: u32, ethernet: u32, far_end: u32) -> Result<()> {
        if self.filtered.take() != Some([wireguard, far_end]) {
            let filters = match &mut self.filters {
                Some(filters) => filters,
                none => none.insert(Filters::load().context("loading WireGuard's filters")?),
            };
            filters.links.insert(&0, &wireguard::Links { wireguard, ethernet })?;
            let tc = Tc::open()?;
            for (link, filter) in [(far_end, &filters.to_wireguard), (wireguard, &filters.from_wireguard)] {
                tc.attach_direct(link, Hook::Ingress, Place::Wireguard, filter)
                    .context("attaching WireGuard's filters")?;
            }
        }
        self.filtered = Some([wireguard, far_end]);
        Ok(())
    }
}

fn create_links(routing: &Routing, links: &Links) -> Result<()> {
    let create = |link| routing.change(NewLink(link), NLM_F_CREATE | NLM_F_EXCL);
    if !links.contains_key(WIREGUARD) {
        match create(LinkWireguard::new(WIREGUARD).build()) {
            Err(error) if error.raw_os_error() == Some(libc::EOPNOTSUPP) => bail!(
                "encryption.enabled is set, but the kernel has no WireGuard (CONFIG_WIREGUARD): \
                 install its module, or turn the setting off"
            ),
            created => created.with_context(|| format!("creating {WIREGUARD}"))?,
        }
    }
    if !links.contains_key(ENCRYPTED_LINK) {
        let far_end = InfoVeth::Peer(LinkUnspec::new_with_name(FAR_END).address(FAR_MAC.into()).build());
        let pair = LinkVeth::new(ENCRYPTED_LINK, FAR_END).set_info_data(InfoData::Veth(far_end));
        create(pair.address(ETHERNET_MAC.into()).down().arp(false).build())
            .with_context(|| format!("creating {ENCRYPTED_LINK}"))?;
        sysctl::disable_ipv6(FAR_END);
    }
    Ok(())
}

/// Lets other nodes' addresses in, on the link and in the tunnel, past the node's check of the reverse path.
fn admit_nodes(routing: &Routing, link: u32, topology: &Topology) -> Result<()> {
    let address = AddressAttribute::Local(PLACEHOLDER.into());
    if !routing.addresses()?.iter().any(|it| it.header.index == link && it.attributes.contains(&address)) {
        routing.add_address(link, IpAddr::V4(PLACEHOLDER).into(), AddressScope::Host)?;
    }
    if topology.address.0.is_ipv6() {
        sysctl::enable_ipv6(ENCRYPTED_LINK)?;
    }
    [ENCRYPTED_LINK, TUNNEL].into_iter().try_for_each(sysctl::loosen_reverse_path)
}

fn raise(routing: &Routing, link: &LinkMessage, mtu: u32) -> Result<()> {
    if link.header.flags.contains(LinkFlags::Up) && link.attributes.contains(&LinkAttribute::Mtu(mtu)) {
        return Ok(());
    }
    Ok(routing.change(SetLink(LinkUnspec::new_with_index(link.header.index).mtu(mtu).up().build()), 0)?)
}

/// A controller that has just started has no key for a node whose router is away, so the last one stands.
fn peers(topology: &Topology, present: &BTreeMap<PublicKey, Peer>) -> BTreeMap<PublicKey, Peer> {
    let by_address: HashMap<_, _> =
        present.iter().flat_map(|known| known.1.addresses.iter().map(move |it| (*it, known))).collect();
    let (keyed, keyless): (Vec<_>, Vec<_>) =
        topology.peers.iter().filter(|it| it.is_encrypted).partition(|it| it.wireguard.is_some());
    let mut peers = BTreeMap::from_iter(keyed.iter().filter_map(|peer| {
        let Wireguard { public_key, port } = peer.wireguard?;
        let addresses = peer.addresses.iter().map(|it| it.0).collect();
        Some((public_key, Peer { endpoint: Some(SocketAddr::new(peer.address.0, port)), addresses }))
    }));
    for (key, peer) in keyless.iter().filter_map(|it| by_address.get(&it.address.0)) {
        // A rebuilt node may have taken the address under another name.
        if !keyed.iter().any(|it| peer.addresses.contains(&it.address.0)) {
            peers.entry(**key).or_insert_with(|| (*peer).clone());
        }
    }
    peers
}

fn status(topology: &Topology, own: Option<Wireguard>, keys: &BTreeMap<PublicKey, Peer>) -> EncryptionStatus {
    let reached = HashSet::<_>::from_iter(keys.values().flat_map(|peer| &peer.addresses));
    let mut status = EncryptionStatus {
        public_key: own.map(|it| BASE64_STANDARD.encode(it.public_key)),
        ..Default::default()
    };
    // A node without a podCIDR has no pod, and perhaps no router.
    for peer in topology.peers.iter().filter(|peer| !peer.ranges.is_empty()) {
        match (peer.is_encrypted, reached.contains(&peer.address.0)) {
            (false, _) => status.in_clear.push(peer.name.clone()),
            (true, false) => status.without_key.push(peer.name.clone()),
            (true, true) => status.encrypted += 1,
        }
    }
    status
}
