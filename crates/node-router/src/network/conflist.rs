//! The CNI configuration, which tells the container runtime that the node has a network.
//!
//! Service meshes and others chain their own plugins in this file, so only hostlane's entry is ever changed.

use std::fs;

use anyhow::Result;
use hostlane_model::sandbox::NETWORK;
use hostlane_model::wiring::PodNetwork;
use serde_json::{Value, json};

use crate::config::CniFolders;
use crate::install::{CONFLIST, place};

/// Every plugin in a chain must speak the list's version, and portmap before 1.0 stops at this one.
const CNI_VERSION: &str = "0.4.0";

#[derive(Default)]
pub struct Conflist {
    /// Brings the other plugins back if the file is deleted or damaged.
    last_good: Option<Value>,
}

impl Conflist {
    pub fn reconcile(&mut self, folders: &CniFolders, network: &PodNetwork) -> Result<()> {
        let path = folders.cni_conf_dir.join(CONFLIST);
        let text = fs::read_to_string(&path).unwrap_or_default();
        // The runtime cannot read a file that an editor began with a byte order mark, so it is saved again.
        let bare = text.trim_start_matches('\u{feff}');
        let present = serde_json::from_str(bare).ok().filter(|list: &Value| list["plugins"].is_array());
        let has_portmap = folders.cni_bin_dir.join("portmap").exists();
        let wanted = amended(present.clone().or(self.last_good.take()), network, has_portmap);
        let wanted = self.last_good.insert(wanted);
        if present.as_ref() == Some(wanted) && bare == text {
            return Ok(());
        }
        place(&path, format!("{wanted:#}\n").as_bytes(), 0o644)
    }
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
