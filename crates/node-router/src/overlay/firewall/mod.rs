//! The nftables table `inet hostlane`.

mod base;
mod foreign;
mod marks;
mod policy;
mod ruleset;

use std::hash::RandomState;
use std::io;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use netlink_packet_netfilter::nftables::{
    NfTablesMessage, RuleAttribute, RuleMessage, SetElementList, SetElementMessage,
};
use netlink_packet_netfilter::{NetfilterMessageInner, NetfilterProtoFamily};
use tokio::io::AsyncWriteExt;
use tokio::process::Command;
use tracing::{debug, warn};

pub use self::foreign::open_forward_chains;
use self::ruleset::{DROP_TABLE, Ruleset};
use super::netfilter;
use crate::config::Config;
use crate::state::State;

const NFT_TIME: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Firewall {
    /// What the kernel is known to hold.
    applied: Option<Ruleset>,
    /// Names chains after their content. Its key is secret, so no policy can be made to collide with another.
    hasher: RandomState,
}

impl Firewall {
    pub fn compile(&self, config: &Config, state: &State) -> Ruleset {
        let mut ruleset = Ruleset::default();
        base::add(&mut ruleset, config, state);
        marks::add(&mut ruleset, state);
        policy::add(&mut ruleset, &self.hasher, state);
        ruleset
    }

    /// Moves to `next` in one transaction, and says whether that may have forbidden a live connection.
    /// With `inspect`, it first checks that nobody else has added or removed rules, or a pod's verdict.
    pub async fn apply(&mut self, next: Ruleset, inspect: bool) -> Result<bool> {
        let mut applied = self.applied.take();
        if inspect
            && let Some(expected) = &applied
            && !is_intact(expected).await?
        {
            warn!("something else changed hostlane's nftables rules; restoring them");
            applied = None;
        }
        if let Some(present) = &applied
            && let Err(error) = nft(&next.script_from(present)).await
        {
            warn!(error = format!("{error:#}"), "could not update the firewall; replacing it");
            applied = None;
        }
        if applied.is_none() {
            nft(&next.script()).await.context("writing the firewall")?;
        }
        let may_forbid =
            next.isolates() && applied.is_none_or(|previous| next.may_forbid_more_than(&previous));
        self.applied = Some(next);
        Ok(may_forbid)
    }
}

pub async fn remove() -> Result<()> {
    let table = nft(DROP_TABLE).await;
    table.and(foreign::close_forward_chains().await)
}

/// Of the sets, only the verdicts are counted: a pod that is missing there could send what it likes.
async fn is_intact(expected: &Ruleset) -> Result<bool> {
    let (rules, verdicts) = (expected.rule_count(), expected.verdict_counts());
    let compare = move || -> io::Result<bool> {
        let holds = |(map, count): (String, usize)| count_elements(map).is_ok_and(|found| found == count);
        Ok(count_rules()? == rules && verdicts.into_iter().all(holds))
    };
    tokio::task::spawn_blocking(compare).await?.context("listing the firewall's rules")
}

fn count_rules() -> io::Result<usize> {
    let request = RuleMessage { attributes: vec![RuleAttribute::Table(ruleset::TABLE.into())] };
    let mut count = 0;
    netfilter::dump(NetfilterProtoFamily::Inet, NfTablesMessage::GetRule(request), |_| count += 1)?;
    Ok(count)
}

fn count_elements(set: String) -> io::Result<usize> {
    let attributes = vec![SetElementList::Table(ruleset::TABLE.into()), SetElementList::Set(set)];
    let (request, mut count) = (NfTablesMessage::GetSetElement(SetElementMessage { attributes }), 0);
    netfilter::dump(NetfilterProtoFamily::Inet, request, |message| {
        let NetfilterMessageInner::NfTables(NfTablesMessage::NewSetElement(part)) = message.inner else {
            return;
        };
        for attribute in part.attributes {
            if let SetElementList::Elements(elements) = attribute {
                count += elements.len();
            }
        }
    })?;
    Ok(count)
}

/// Runs a script as one transaction.
async fn nft(script: &str) -> Result<()> {
    if script.is_empty() {
        return Ok(());
    }
    debug!(script, "running nft");
    let mut command = Command::new("nft");
    command
        .args(["-f", "-"])
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .stderr(Stdio::piped())
        .kill_on_drop(true);
    let mut child = command.spawn().context("starting nft")?;
    let mut input = child.stdin.take().context("nft has no input")?;
    let feed = async move { input.write_all(script.as_bytes()).await };
    let run = tokio::time::timeout(NFT_TIME, async { tokio::join!(feed, child.wait_with_output()) });
    let (fed, output) = run.await.context("waiting for nft")?;
    let output = output?;
    let complaint: String = String::from_utf8_lossy(&output.stderr).chars().take(500).collect();
    ensure!(output.status.success(), "nft failed ({}): {}", output.status, complaint.trim());
    Ok(fed?)
}
