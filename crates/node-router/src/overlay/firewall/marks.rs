//! DSCP on the overlay. The tunnel does not inherit it, or any pod could choose its own with `IP_TOS`.

use std::net::IpAddr;

use super::ruleset::{FAMILIES, Ruleset};
use crate::state::State;

/// Offsets in bits from the tunnel's UDP header: past that, VXLAN and two MACs; and then the EtherType.
const ETHER_TYPE: u32 = (8 + 8 + 12) * 8;
const INNER_IP: u32 = ETHER_TYPE + 16;

pub fn add(ruleset: &mut Ruleset, state: &State) {
    for (id, sandbox) in &state.sandboxes {
        let Some(dscp) = state.pod_of(sandbox).and_then(|pod| pod.limits.dscp) else { continue };
        let mut mark = |chain: &str, test: String| {
            let rules = FAMILIES.iter().map(|family| format!("{test} {} dscp set {dscp}", family.header));
            ruleset.chains.entry(chain.into()).or_default().rules.extend(rules);
        };
        mark("mark_pods", format!("iifname \"{}\"", id.link()));
        for address in &sandbox.addresses {
            let (ether_type, offset, bits, source) = match address.0 {
                IpAddr::V4(source) => (libc::ETH_P_IP, 12 * 8, 32, source.to_bits().into()),
                IpAddr::V6(source) => (libc::ETH_P_IPV6, 8 * 8, 128, source.to_bits()),
            };
            mark(
                "mark_tunnel",
                format!("@th,{ETHER_TYPE},16 {ether_type:#x} @th,{},{bits} {source:#x}", INNER_IP + offset),
            );
        }
    }
}
