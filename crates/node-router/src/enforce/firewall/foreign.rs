//! Lets pods through other tables' forward chains whose policy is to drop, as Docker leaves them.
//!
//! A drop in any table is final, so these rules cannot live in hostlane's own. They come last in their
//! chain, which leaves every explicit rule of the node's owner in force.

use anyhow::{Context, Result};
use hostlane_kernel::netlink::emitted;
use hostlane_model::sandbox::LINK_PREFIX;
use hostlane_model::wiring::TUNNEL;
use netlink_packet_netfilter::NetfilterProtoFamily::{IPv4, IPv6, Inet};
use netlink_packet_netfilter::nftables::{
    ChainAttribute, ChainMessage, Hook, NfTablesMessage, RuleAttribute, RuleMessage,
};

use super::base::rule;
use crate::netlink::find;
use crate::netlink::nftables::{Batch, Nftables, TABLE};
use crate::netlink::rule::{Field, link};

const COMMENT: &str = "hostlane pod traffic";

/// Adds the rules where they are needed if `opens`, and otherwise removes them everywhere.
pub fn reconcile(nftables: &mut Nftables, opens: bool) -> Result<()> {
    // iptables can still read a chain with rules as plain as these.
    let accept = |side, name| rule().is(side, name).statement("counter").accept();
    let rules = [LINK_PREFIX.into(), link(TUNNEL)]
        .map(|name| [Field::InLink, Field::OutLink].map(|it| accept(it, name.clone())));
    let rules = rules.as_flattened();
    for family in [IPv4, IPv6, Inet] {
        let chains =
            nftables.list(family, NfTablesMessage::GetChain(ChainMessage { attributes: Vec::new() }));
        for (table, chain, drops) in
            chains.context("listing the node's chains")?.iter().filter_map(foreign_forward)
        {
            let attributes = vec![RuleAttribute::Table(table.clone()), RuleAttribute::Chain(chain.clone())];
            let present = nftables.list(family, NfTablesMessage::GetRule(RuleMessage { attributes }))?;
            let ours: Vec<_> = present.iter().filter_map(own_handle).collect();
            if opens && (!drops || ours.len() == rules.len()) {
                continue;
            }
            let mut batch = Batch::new(family, table);
            ours.into_iter().for_each(|handle| batch.delete_rules(chain, Some(handle)));
            if opens {
                tracing::info!(
                    table,
                    chain,
                    "letting pod traffic through a forward chain that drops by default"
                );
                rules.iter().for_each(|rule| batch.add_rule(chain, rule, Some(COMMENT)));
            }
            nftables
                .commit(&[batch])
                .with_context(|| format!("changing the chain {chain:?} of {table:?}"))?;
        }
    }
    Ok(())
}

/// The table and name of another table's forward chain, and whether it drops by default.
fn foreign_forward(message: &NfTablesMessage) -> Option<(&String, &String, bool)> {
    let NfTablesMessage::NewChain(ChainMessage { attributes: chain }) = message else { return None };
    let hook = u32::from(*find!(find!(chain, ChainAttribute::Hook)?, Hook::Number)?);
    let (table, name) = (find!(chain, ChainAttribute::Table)?, find!(chain, ChainAttribute::Name)?);
    let drops = *find!(chain, ChainAttribute::Policy)? == libc::NF_DROP as u32;
    (hook == libc::NF_INET_FORWARD as u32 && table != TABLE).then_some((table, name, drops))
}

fn own_handle(message: &NfTablesMessage) -> Option<u64> {
    let NfTablesMessage::NewRule(RuleMessage { attributes: rule }) = message else { return None };
    // After iptables-save and iptables-restore, the comment is a match rather than user data.
    let mut bytes = emitted(&find!(rule, RuleAttribute::Expressions)?.as_slice());
    bytes.extend(find!(rule, RuleAttribute::UserData).into_iter().flatten());
    let commented = bytes.windows(COMMENT.len()).any(|window| window == COMMENT.as_bytes());
    find!(rule, RuleAttribute::Handle).copied().filter(|_| commented)
}
