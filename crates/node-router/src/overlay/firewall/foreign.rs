//! Lets pods through other tables' forward chains whose policy is to drop, as Docker leaves them.
//!
//! A drop in any table is final, so these rules cannot live in hostlane's own. They come last in their
//! chain, which leaves every explicit rule of the node's owner in force.

use anyhow::{Context, Result, ensure};
use hostlane_model::sandbox::LINK_PREFIX;
use netlink_packet_core::Emitable;
use netlink_packet_netfilter::nftables::{
    ChainAttribute, ChainMessage, Hook, NfTablesMessage, RuleAttribute, RuleMessage,
};
use netlink_packet_netfilter::{NetfilterMessageInner, NetfilterProtoFamily};
use tracing::info;

use super::nft;
use crate::overlay::{TUNNEL, netfilter};

const COMMENT: &str = "hostlane pod traffic";

struct ForwardChain {
    /// Family, table and name, as nft takes them.
    path: String,
    drops: bool,
    /// The handles of hostlane's rules in it.
    ours: Vec<u64>,
}

pub async fn open_forward_chains() -> Result<()> {
    let pods = format!("{LINK_PREFIX}*");
    // iptables can still read a chain with rules as plain as these.
    let tests = [("iifname", &*pods), ("oifname", &pods), ("iifname", TUNNEL), ("oifname", TUNNEL)];
    for chain in forward_chains().await? {
        if chain.drops && chain.ours.len() != tests.len() {
            info!(chain = chain.path, "letting pod traffic through a forward chain that drops by default");
            let path = &chain.path;
            let rules = tests.map(|(side, link)| {
                format!("add rule {path} {side} \"{link}\" counter accept comment \"{COMMENT}\"\n")
            });
            chain.run(&(chain.removal() + &rules.concat())).await?;
        }
    }
    Ok(())
}

pub async fn close_forward_chains() -> Result<()> {
    for chain in forward_chains().await?.iter().filter(|chain| !chain.ours.is_empty()) {
        chain.run(&chain.removal()).await?;
    }
    Ok(())
}

impl ForwardChain {
    fn removal(&self) -> String {
        self.ours.iter().map(|handle| format!("delete rule {} handle {handle}\n", self.path)).collect()
    }

    async fn run(&self, script: &str) -> Result<()> {
        let plain = |character: char| character.is_ascii_alphanumeric() || " _-./".contains(character);
        ensure!(
            self.path.chars().all(plain),
            "nft cannot spell the name of the forward chain {:?}",
            self.path
        );
        nft(script).await.map(drop).with_context(|| format!("changing the chain {}", self.path))
    }
}

async fn forward_chains() -> Result<Vec<ForwardChain>> {
    tokio::task::spawn_blocking(list).await?.context("listing the node's forward chains")
}

fn list() -> std::io::Result<Vec<ForwardChain>> {
    use NetfilterProtoFamily::{IPv4, IPv6, Inet};
    let mut chains = Vec::new();
    for (family, spelling) in [(IPv4, "ip"), (IPv6, "ip6"), (Inet, "inet")] {
        let mut found = Vec::new();
        netfilter::dump(
            family,
            NfTablesMessage::GetChain(ChainMessage { attributes: Vec::new() }),
            |message| {
                if let NetfilterMessageInner::NfTables(NfTablesMessage::NewChain(chain)) = message.inner {
                    found.extend(foreign_forward(&chain.attributes));
                }
            },
        )?;
        for (table, name, drops) in found {
            let path = format!("{spelling} {table} {name}");
            let request =
                RuleMessage { attributes: vec![RuleAttribute::Table(table), RuleAttribute::Chain(name)] };
            let mut ours = Vec::new();
            netfilter::dump(family, NfTablesMessage::GetRule(request), |message| {
                if let NetfilterMessageInner::NfTables(NfTablesMessage::NewRule(rule)) = message.inner {
                    ours.extend(own_handle(&rule.attributes));
                }
            })?;
            chains.push(ForwardChain { path, drops, ours });
        }
    }
    Ok(chains)
}

/// The table and name of another table's forward chain, and whether it drops by default.
fn foreign_forward(chain: &[ChainAttribute]) -> Option<(String, String, bool)> {
    let hook = u32::from(*find!(find!(chain, ChainAttribute::Hook)?, Hook::Number)?);
    let (table, name) = (find!(chain, ChainAttribute::Table)?, find!(chain, ChainAttribute::Name)?);
    let drops = *find!(chain, ChainAttribute::Policy)? == libc::NF_DROP as u32;
    (hook == libc::NF_INET_FORWARD as u32 && table != super::ruleset::TABLE)
        .then(|| (table.clone(), name.clone(), drops))
}

fn own_handle(rule: &[RuleAttribute]) -> Option<u64> {
    // After iptables-save and iptables-restore, the comment is a match rather than user data.
    let expressions = find!(rule, RuleAttribute::Expressions)?;
    let mut bytes = vec![0; expressions.as_slice().buffer_len()];
    expressions.as_slice().emit(&mut bytes);
    bytes.extend(find!(rule, RuleAttribute::UserData).into_iter().flatten());
    let commented = bytes.windows(COMMENT.len()).any(|window| window == COMMENT.as_bytes());
    find!(rule, RuleAttribute::Handle).copied().filter(|_| commented)
}
