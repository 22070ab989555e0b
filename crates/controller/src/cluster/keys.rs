//! The nodes' public keys, which each router reports and every other one gets.

use std::collections::HashMap;

use hostlane_model::view::Encryption;

use super::Cluster;

/// A replica that starts hears from every node at once, and must not tell every node of each in turn. Newcomers
/// beyond these wait for the next tick.
const TOLD_AT_ONCE: usize = 16;

#[derive(Debug, Default)]
pub(super) struct Keys {
    by_node: HashMap<String, Encryption>,
    /// Until some node encrypts, no router cares which do not.
    are_used: bool,
    /// The nodes that have first reported since the last tick.
    newcomers: Vec<String>,
}

impl Keys {
    pub fn of(&self, node: &str) -> Encryption {
        self.by_node.get(node).copied().filter(|_| self.are_used).unwrap_or_default()
    }
}

impl Cluster {
    pub(super) fn set_encryption(&mut self, node: &str, reported: Encryption) {
        let (keys, changed) = (&mut self.keys, &mut self.subscriptions.changed_nodes);
        let earlier = keys.by_node.get(node).copied();
        let key = |it: &Encryption| if let Encryption::On(it) = it { Some(it.public_key) } else { None };
        let is_news = match (earlier, reported) {
            _ if earlier == Some(reported) => false,
            // A router that starts has yet to read its key.
            (Some(Encryption::On(_)), Encryption::Keyless) => false,
            // WireGuard knows a peer by its key, so a node that claimed another's would cut that one off.
            (_, Encryption::On(own)) => {
                !keys.by_node.iter().any(|(other, it)| key(it) == Some(own.public_key) && other != node)
            }
            _ => true,
        };
        if !is_news {
            return;
        }
        keys.by_node.insert(node.into(), reported);
        if keys.are_used {
            keys.newcomers.extend(earlier.is_none().then(|| node.into()));
            changed.extend((earlier.is_some() || keys.newcomers.len() <= TOLD_AT_ONCE).then(|| node.into()));
        } else if reported != Encryption::Off {
            keys.are_used = true;
            changed.extend(keys.by_node.keys().cloned());
        }
    }

    /// Has the next commit tell of the routers that have newly reported, and forgets the nodes that have gone.
    pub fn announce_keys(&mut self, is_heard: impl Fn(&str) -> bool) {
        self.keys.by_node.retain(|node, _| self.nodes.contains_key(node) || is_heard(node));
        self.subscriptions.changed_nodes.extend(self.keys.newcomers.drain(..).skip(TOLD_AT_ONCE));
    }
}
