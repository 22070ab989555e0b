//! A WireGuard device's key, port and peers. The kernel does all the cryptography. Every call blocks.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::{IpAddr, SocketAddr};

use hostlane_kernel::netlink::{Netlink, request};
use ipnet::IpNet;
use netlink_packet_core::{NLM_F_ACK, NLM_F_DUMP};
use netlink_packet_generic::ctrl::nlas::GenlCtrlAttrs;
use netlink_packet_generic::ctrl::{GenlCtrl, GenlCtrlCmd};
use netlink_packet_generic::{GenlFamily, GenlMessage};
use netlink_packet_wireguard::{
    WireguardAddressFamily, WireguardAllowedIp, WireguardAllowedIpAttr as Allowed,
    WireguardAttribute as Attribute, WireguardCmd, WireguardMessage, WireguardPeer,
    WireguardPeerAttribute as OfPeer, WireguardPeerFlags,
};
use netlink_sys::protocols::NETLINK_GENERIC;
use rustix::rand::{GetRandomFlags, getrandom};

use super::find;

/// An attribute holds at most 64 KiB.
const PEERS_PER_REQUEST: usize = 128;

pub type PublicKey = [u8; 32];

pub struct Device {
    netlink: Netlink,
    family: u16,
    link: u32,
}

#[derive(Default)]
pub struct Settings {
    pub public_key: Option<PublicKey>,
    pub port: u16,
    pub peers: BTreeMap<PublicKey, Peer>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Peer {
    pub endpoint: Option<SocketAddr>,
    /// Packets to these go to it, and it may send only from these.
    pub addresses: BTreeSet<IpAddr>,
}

impl Device {
    pub fn open(link: u32) -> io::Result<Self> {
        let (netlink, mut family) = (Netlink::open(NETLINK_GENERIC)?, None);
        let nlas = vec![GenlCtrlAttrs::FamilyName(WireguardMessage::family_name().into())];
        let query = GenlMessage::from_payload(GenlCtrl { cmd: GenlCtrlCmd::GetFamily, nlas });
        netlink.call(&request(&query, NLM_F_ACK), |reply: GenlMessage<GenlCtrl>| {
            family = find!(reply.payload.nlas, GenlCtrlAttrs::FamilyId).copied();
        })?;
        Ok(Self { netlink, family: family.ok_or(io::ErrorKind::NotFound)?, link })
    }

    pub fn read(&self) -> io::Result<Settings> {
        let mut settings = Settings::default();
        for attribute in self.ask(WireguardCmd::GetDevice, None, NLM_F_DUMP)? {
            match attribute {
                Attribute::PublicKey(key) => settings.public_key = Some(key),
                Attribute::ListenPort(port) => settings.port = port,
                Attribute::Peers(peers) => peers.iter().for_each(|part| _ = settings.add(part)),
                _ => {}
            }
        }
        Ok(settings)
    }

    /// Any 32 random bytes are a private key. It is kept nowhere but in the device.
    pub fn make_key(&self) -> io::Result<()> {
        let mut key = [0; 32];
        getrandom(&mut key, GetRandomFlags::empty())?;
        self.set(Attribute::PrivateKey(key))
    }

    pub fn listen(&self, port: u16) -> io::Result<()> {
        self.set(Attribute::ListenPort(port))
    }

    pub fn change_peers(
        &self,
        present: &BTreeMap<PublicKey, Peer>,
        wanted: &BTreeMap<PublicKey, Peer>,
    ) -> io::Result<()> {
        let entry = |key: &PublicKey, rest: Vec<OfPeer>| {
            WireguardPeer([vec![OfPeer::PublicKey(*key)], rest].concat())
        };
        let stale = present.keys().filter(|key| !wanted.contains_key(*key));
        let mut entries =
            Vec::from_iter(stale.map(|key| entry(key, vec![OfPeer::Flags(WireguardPeerFlags::RemoveMe)])));
        for (key, peer) in wanted.iter().filter(|(key, peer)| present.get(*key) != Some(peer)) {
            let mut whole = vec![
                OfPeer::Flags(WireguardPeerFlags::ReplaceAllowedIps),
                OfPeer::AllowedIps(peer.addresses.iter().copied().map(allowed).collect()),
                // Turned on and off again, it starts one handshake. The other side may have tried before this one
                // knew its key, and would wait 5 s to try again.
                OfPeer::PersistentKeepalive(u16::MAX),
            ];
            whole.extend(peer.endpoint.map(OfPeer::Endpoint));
            entries.extend([entry(key, whole), entry(key, vec![OfPeer::PersistentKeepalive(0)])]);
        }
        entries.chunks(PEERS_PER_REQUEST).try_for_each(|some| self.set(Attribute::Peers(some.into())))
    }

    fn set(&self, attribute: Attribute) -> io::Result<()> {
        self.ask(WireguardCmd::SetDevice, Some(attribute), NLM_F_ACK).map(drop)
    }

    fn ask(&self, cmd: WireguardCmd, attribute: Option<Attribute>, flags: u16) -> io::Result<Vec<Attribute>> {
        let attributes = [Attribute::IfIndex(self.link)].into_iter().chain(attribute).collect();
        let (mut message, mut all) =
            (GenlMessage::from_payload(WireguardMessage { cmd, attributes }), Vec::new());
        message.set_resolved_family_id(self.family);
        let keep = |reply: GenlMessage<WireguardMessage>| all.extend(reply.payload.attributes);
        self.netlink.call(&request(&message, flags), keep).map(|()| all)
    }
}

impl Settings {
    /// A dump may divide a peer between two messages.
    fn add(&mut self, part: &WireguardPeer) -> Option<()> {
        let peer = self.peers.entry(*find!(part, OfPeer::PublicKey)?).or_default();
        peer.endpoint = find!(part, OfPeer::Endpoint).copied().or(peer.endpoint);
        peer.addresses
            .extend(find!(part, OfPeer::AllowedIps)?.iter().filter_map(|it| find!(it, Allowed::IpAddr)));
        Some(())
    }
}

fn allowed(address: IpAddr) -> WireguardAllowedIp {
    let family = if address.is_ipv4() { WireguardAddressFamily::Ipv4 } else { WireguardAddressFamily::Ipv6 };
    let length = IpNet::from(address).prefix_len();
    WireguardAllowedIp(vec![Allowed::Family(family), Allowed::IpAddr(address), Allowed::Cidr(length)])
}
