//! The CNI configuration, which tells the container runtime that the node has a network.
//!
//! Service meshes and others chain their own plugins in this file, so only hostlane's entry is ever changed.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use hostlane_model::sandbox::NETWORK;
use hostlane_model::wiring::PodNetwork;
use serde_json::{Value, json};
use tokio::process::Command;
use tokio::time::timeout;

use crate::config::CniFolders;
use crate::install::{is_present, place};
use crate::platform::CONFLIST;

/// Every plugin in a chain must speak the list's version, and portmap before 1.0 stops at this one.
const CNI_VERSION: &str = "0.4.0";
/// Offered too if all of them speak it, so that the runtime can call STATUS and GC.
const LATEST: &str = "1.1.0";
const VERSION_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Conflist {
    /// Brings the other plugins back if the file is deleted or damaged.
    last_good: Option<Value>,
    /// Whether each plugin speaks [`LATEST`], with the age of the file that said so.
    answers: HashMap<PathBuf, (SystemTime, bool)>,
}

impl Conflist {
    pub async fn reconcile(&mut self, folders: &CniFolders, network: &PodNetwork) -> Result<()> {
        let path = folders.cni_conf_dir.join(CONFLIST);
        let text = fs::read_to_string(&path).unwrap_or_default();
        // The runtime cannot read a file that an editor began with a byte order mark, so it is saved again.
        let bare = text.trim_start_matches('\u{feff}');
        let present = serde_json::from_str(bare).ok().filter(|list: &Value| list["plugins"].is_array());
        let has_portmap = is_present(&folders.cni_bin_dir.join("portmap"));
        let mut wanted = amended(present.clone().or(self.last_good.take()), network, has_portmap);
        let plugins = wanted["plugins"].as_array().into_iter().flatten().filter(|it| it["type"] != NETWORK);
        let mut versions = vec![CNI_VERSION, LATEST];
        for plugin in plugins {
            if self.speaks_latest(&folders.cni_bin_dir, &plugin["type"]).await != Some(true) {
                versions.truncate(1);
            }
        }
        wanted["cniVersions"] = versions.into();
        let wanted = self.last_good.insert(wanted);
        if present.as_ref() == Some(wanted) && bare == text {
            return Ok(());
        }
        place(&path, format!("{wanted:#}\n").as_bytes(), 0o644)
    }

    async fn speaks_latest(&mut self, folder: &Path, name: &Value) -> Option<bool> {
        let program = folder.join(name.as_str().filter(|name| !name.contains('/'))?);
        let modified = fs::metadata(&program).ok()?.modified().ok()?;
        if self.answers.get(&program).is_none_or(|(then, _)| *then != modified) {
            let speaks = versions_of(&program).await.is_some_and(|all| all.iter().any(|it| it == LATEST));
            self.answers.insert(program.clone(), (modified, speaks));
        }
        Some(self.answers[&program].1)
    }
}

async fn versions_of(plugin: &Path) -> Option<Vec<String>> {
    let mut call = Command::new(plugin);
    call.env_clear().env("CNI_COMMAND", "VERSION").stdin(Stdio::null()).kill_on_drop(true);
    let output = timeout(VERSION_TIMEOUT, call.output()).await.ok()?.ok()?;
    let mut answer: Value = serde_json::from_slice(&output.stdout).ok()?;
    serde_json::from_value(answer.get_mut("supportedVersions")?.take()).ok()
}

fn amended(list: Option<Value>, network: &PodNetwork, has_portmap: bool) -> Value {
    let mut list = list.unwrap_or_else(|| json!({}));
    let mut plugins: Vec<Value> = serde_json::from_value(list["plugins"].take()).unwrap_or_default();
    let mut own = json!(network);
    own["type"] = NETWORK.into();
    match plugins.iter_mut().find(|plugin| plugin["type"] == NETWORK) {
        Some(present) => *present = own,
        None => plugins.insert(0, own),
    }
    let portmap = json!({"type": "portmap", "capabilities": {"portMappings": true}});
    if !has_portmap {
        plugins.retain(|plugin| *plugin != portmap);
    } else if plugins.iter().all(|plugin| plugin["type"] != "portmap") {
        plugins.push(portmap);
    }
    if !list["cniVersion"].is_string() {
        list["cniVersion"] = CNI_VERSION.into();
    }
    (list["name"], list["plugins"]) = (NETWORK.into(), plugins.into());
    list
}
