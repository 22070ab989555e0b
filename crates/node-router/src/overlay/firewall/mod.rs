//! The nftables table `inet hostlane`.

mod base;
mod foreign;
mod marks;
mod policy;
mod ruleset;

use std::collections::HashSet;
use std::hash::RandomState;
use std::process::Stdio;
use std::time::Duration;
use std::{io, mem};

use anyhow::{Context, Result, ensure};
use hostlane_model::sandbox::LINK_PREFIX;
use netlink_packet_netfilter::nftables::{
    NfTablesMessage, RuleAttribute, RuleMessage, SetElementList, SetElementMessage,
};
use netlink_packet_netfilter::{NetfilterMessageInner, NetfilterProtoFamily};
use tokio::io::AsyncWriteExt;
use tokio::process::Command;
use tracing::{debug, warn};

pub use self::foreign::open_forward_chains;
pub use self::ruleset::TABLE;
use self::ruleset::{Ruleset, STANDBY_TABLE, drop_table};
use super::netfilter;
use super::watch::Changes;
use crate::config::Config;
use crate::state::State;

const NFT_TIME: Duration = Duration::from_secs(60);
/// What lets a packet from a pod, and one to a pod, past the failsafe. See `failsafe.bpf.c`.
const UNICAST: &str = "meta pkttype set host";
const JUDGED: &str = "meta priority set 686c:1";

#[derive(Default)]
pub struct Firewall {
    /// What the kernel is known to hold.
    applied: Option<Ruleset>,
    /// Names chains after their content. Its key is secret, so no policy can be made to collide with another.
    hasher: RandomState,
    /// The runs of nft whose changes have yet to be announced.
    own_writers: HashSet<u32>,
    /// Whether a change may have gone unannounced.
    in_doubt: bool,
}

impl Firewall {
    pub fn compile(&self, config: &Config, state: &State) -> Ruleset {
        let mut ruleset = Ruleset::default();
        base::add(&mut ruleset, config, state);
        marks::add(&mut ruleset, state);
        policy::add(&mut ruleset, &self.hasher, state);
        ruleset
    }

    /// Has the next [`Self::apply`] restore the table, if anything else has changed it.
    pub fn note(&mut self, changes: Changes) {
        if !changes.table_writers.is_subset(&mem::take(&mut self.own_writers)) {
            self.forget();
        }
        self.in_doubt |= changes.overflowed;
    }

    /// Has the next [`Self::apply`] count the table's rules first.
    pub fn doubt(&mut self) {
        self.in_doubt = true;
    }

    fn forget(&mut self) {
        if self.applied.take().is_some() {
            warn!("something else changed hostlane's nftables rules; restoring them");
        }
    }

    /// Moves to `next` in one transaction, and says whether that may have forbidden a live connection.
    pub async fn apply(&mut self, next: Ruleset) -> Result<bool> {
        if mem::take(&mut self.in_doubt)
            && let Some(expected) = &self.applied
            && !is_intact(expected).await.unwrap_or(false)
        {
            self.forget();
        }
        let mut applied = self.applied.take();
        if let Some(present) = &applied {
            match nft(&next.script_from(present)).await {
                Ok(writer) => self.own_writers.extend(writer),
                Err(error) => {
                    warn!(error = format!("{error:#}"), "could not update the firewall; replacing it");
                    applied = None;
                }
            }
        }
        if applied.is_none() {
            self.own_writers.extend(nft(&next.script()).await.context("writing the firewall")?);
        }
        let may_forbid =
            next.isolates() && applied.is_none_or(|previous| next.may_forbid_more_than(&previous));
        self.applied = Some(next);
        Ok(may_forbid)
    }
}

/// For a router that is stopping. The next may be rolled back to a version whose table does not answer
/// the failsafe, which would cut every pod off. A router that knows this table replaces it with its own.
pub async fn hand_over() -> Result<()> {
    let script = format!(
        "{}table inet {STANDBY_TABLE} {{
            chain sources {{ type filter hook prerouting priority raw; iifname \"{LINK_PREFIX}*\" {UNICAST}; }}
            chain leave {{ type filter hook postrouting priority 0; oifname \"{LINK_PREFIX}*\" {JUDGED} ; }}
        }}",
        drop_table(STANDBY_TABLE),
    );
    // With the main table gone, pods must stay cut off.
    if count_rules()? > 0 {
        nft(&script).await?;
    }
    Ok(())
}

pub async fn remove() -> Result<()> {
    let tables = nft(&[TABLE, STANDBY_TABLE].map(drop_table).concat()).await;
    tables.and(foreign::close_forward_chains().await)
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

/// Runs a script as one transaction. Returns the process that did, unless there was nothing to do.
async fn nft(script: &str) -> Result<Option<u32>> {
    if script.is_empty() {
        return Ok(None);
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
    let process = child.id();
    let mut input = child.stdin.take().context("nft has no input")?;
    let feed = async move { input.write_all(script.as_bytes()).await };
    let run = tokio::time::timeout(NFT_TIME, async { tokio::join!(feed, child.wait_with_output()) });
    let (fed, output) = run.await.context("waiting for nft")?;
    let output = output?;
    let complaint: String = String::from_utf8_lossy(&output.stderr).chars().take(500).collect();
    ensure!(output.status.success(), "nft failed ({}): {}", output.status, complaint.trim());
    Ok(fed.map(|()| process)?)
}
