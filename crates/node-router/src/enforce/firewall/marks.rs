//! DSCP on the overlay. The tunnel does not inherit it, or any pod could choose its own with `IP_TOS`.

use super::base::{FAMILIES, rule};
use super::ruleset::Ruleset;
use crate::netlink::rule::{Field, Rule, link, octets};
use crate::snapshot::Snapshot;

/// Offsets from the tunnel's UDP header: past that, VXLAN and two MACs; and then the EtherType.
const ETHER_TYPE: u32 = 8 + 8 + 12;
const INNER_IP: u32 = ETHER_TYPE + 2;

pub fn add(ruleset: &mut Ruleset, snapshot: &Snapshot) {
    for (id, sandbox) in snapshot.sandboxes.iter() {
        let Some(dscp) = snapshot.pod_of(sandbox).and_then(|pod| pod.limits.dscp) else { continue };
        let mut mark = |chain: &str, test: Rule| {
            let rules = FAMILIES.map(|family| test.clone().ip(family).set_dscp(family, dscp));
            ruleset.chains.entry(chain.into()).or_default().rules.extend(rules);
        };
        mark("mark_pods", rule().is(Field::InLink, link(&id.link())));
        for address in &sandbox.addresses {
            let (ether_type, source) = match address.0.is_ipv4() {
                true => (libc::ETH_P_IP, Field::Header(INNER_IP + 12, 4)),
                false => (libc::ETH_P_IPV6, Field::Header(INNER_IP + 8, 16)),
            };
            let carries = rule().is(Field::Header(ETHER_TYPE, 2), (ether_type as u16).to_be_bytes());
            mark("mark_tunnel", carries.is(source, octets(address.0)));
        }
    }
}
