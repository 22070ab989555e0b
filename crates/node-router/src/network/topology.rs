//! The part of a snapshot that decides links, routes, neighbours and shaping.

use std::net::IpAddr;

use anyhow::{Context, Result, ensure};
use hostlane_model::address::{Family, NodeIp, PodIp, tunnel_address};
use hostlane_model::sandbox::SandboxId;
use hostlane_model::view::{Encryption, Wireguard};
use hostlane_model::wiring::{Mac, tunnel_mac};
use ipnet::IpNet;

use crate::shaping::Limited;
use crate::snapshot::Snapshot;

#[derive(Debug, PartialEq, Eq)]
pub struct Topology {
    pub address: NodeIp,
    pub mac: Mac,
    pub ranges: Vec<IpNet>,
    pub peers: Vec<Peer>,
    pub pods: Vec<(SandboxId, PodIp)>,
    pub limited: Limited,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Peer {
    pub name: String,
    /// The tunnel's end, which is one of `addresses`.
    pub address: NodeIp,
    pub addresses: Vec<NodeIp>,
    pub is_encrypted: bool,
    pub wireguard: Option<Wireguard>,
    pub mac: Mac,
    pub ranges: Vec<IpNet>,
}

impl Topology {
    pub fn of(snapshot: &Snapshot) -> Result<Self> {
        let name = &snapshot.node_name;
        let own = snapshot.own_node().with_context(|| format!("the cluster has no node named {name}"))?;
        let address = *own.addresses.first().with_context(|| format!("node {name} has no InternalIP yet"))?;
        ensure!(
            !own.pod_cidrs.is_empty(),
            "node {name} has no podCIDR: kube-controller-manager needs --allocate-node-cidrs and --cluster-cidr"
        );
        let others = snapshot.machines().filter(|(other, _)| *other != name);
        let peers = others.filter_map(|(name, node)| {
            let address = *node.addresses.iter().find(|theirs| theirs.family() == address.family())?;
            Some(Peer {
                name: name.clone(),
                address,
                addresses: node.addresses.clone(),
                is_encrypted: snapshot.encrypts_to(name),
                wireguard: if let Encryption::On(it) = node.encryption { Some(it) } else { None },
                mac: tunnel_mac(name),
                ranges: node.pod_cidrs.iter().map(IpNet::trunc).collect(),
            })
        });
        let pods = snapshot
            .sandboxes
            .iter()
            .flat_map(|(id, sandbox)| sandbox.addresses.iter().map(|own| (*id, *own)));
        let limits = snapshot
            .sandboxes
            .values()
            .filter_map(|sandbox| Some((sandbox.clone(), snapshot.pod_of(sandbox)?.limits)));
        Ok(Self {
            address,
            mac: tunnel_mac(name),
            ranges: own.pod_cidrs.iter().map(IpNet::trunc).collect(),
            peers: peers.collect(),
            pods: pods.collect(),
            limited: limits.filter(|(_, limits)| limits.need_shaping()).collect(),
        })
    }

    /// The address from which the node reaches `destination` on the overlay, if it has that family.
    pub fn source_for(&self, destination: IpAddr) -> Option<IpAddr> {
        let mut sources = self.ranges.iter().copied().map(tunnel_address);
        sources.find(|source| Family::of(*source) == Family::of(destination))
    }
}
