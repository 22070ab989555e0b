//! In add-on mode, signs that the base encrypts between nodes. No probe can show that, and the lane would send in clear.

use std::io;

use hostlane_model::address::NodeIp;
use hostlane_model::view::Node;
use rtnetlink::packet_route::link::{InfoData, InfoKind, InfoVxlan, LinkAttribute, LinkInfo, LinkMessage};

use crate::config::Config;
use crate::netlink::{Links, find, xfrm};
use crate::platform;

/// Flannel's, Calico's and Cilium's.
const WIREGUARD_LINKS: [&str; 5] =
    ["flannel-wg", "flannel-wg-v6", "wireguard.cali", "wg-v6.cali", "cilium_wg0"];

pub fn sign(config: &Config, links: &Links, own: &Node) -> io::Result<Option<String>> {
    if !config.is_addon() {
        return Ok(None);
    }
    if let Some(name) = WIREGUARD_LINKS.iter().find(|name| links.contains_key(**name)) {
        return Ok(Some(format!("the node has its WireGuard link, {name}")));
    }
    let suspicion = (links.iter().find_map(|(name, link)| suspect(name, link, own)))
        .or((!xfrm::protected()?.is_empty()).then(|| "the node has IPsec policies".into()))
        .or_else(|| platform::unknown_base(&config.cni.cni_conf_dir));
    let advise = |it| format!("{it}. If pods' traffic is not encrypted, set addon.assumeUnencrypted=true");
    Ok(suspicion.filter(|_| !config.assume_unencrypted).map(advise))
}

fn suspect(name: &str, link: &LinkMessage, own: &Node) -> Option<String> {
    let info = find!(link.attributes, LinkAttribute::LinkInfo)?;
    if info.contains(&LinkInfo::Kind(InfoKind::Wireguard)) {
        return Some(format!("the node has a WireGuard link, {name}"));
    }
    let InfoData::Vxlan(tunnel) = find!(info, LinkInfo::Data)? else { return None };
    let source = (find!(tunnel, InfoVxlan::Local).map(|it| NodeIp((*it).into()))).or(find!(
        tunnel,
        InfoVxlan::Local6
    )
    .map(|it| NodeIp((*it).into())))?;
    (!own.addresses.contains(&source))
        .then(|| format!("the tunnel {name} leaves from {}, which may be a VPN's address", source.0))
}
