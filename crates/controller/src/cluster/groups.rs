//! Groups: one per distinct selection, for as long as a policy uses it.

use std::collections::hash_map::Entry;
use std::collections::{BTreeSet, HashMap};
use std::net::IpAddr;

use hostlane_model::address::tunnel_address;
use hostlane_model::policy::{GroupId, Member, NamedPorts};
use hostlane_model::view::{Change, PolicyName};

use super::input::Node;
use super::selector::{Index, IndexKey, Location, Selection};

#[derive(Debug)]
pub(super) struct Group {
    pub selection: Selection,
    /// The policies that apply to these pods.
    pub governed_by: BTreeSet<PolicyName>,
    uses: usize,
    /// Counted, because two pods can briefly claim one address.
    members: HashMap<Member, u32>,
}

#[derive(Debug, Default)]
pub(super) struct Groups {
    groups: HashMap<GroupId, Group>,
    ids: HashMap<Selection, GroupId>,
    index: Index<GroupId>,
    last_id: u64,
    /// The members touched since the last commit, and whether each was in the group then.
    touched: HashMap<GroupId, HashMap<Member, bool>>,
}

impl Groups {
    /// Also says whether the group is new, and so has yet to be filled.
    pub fn acquire(&mut self, selection: &Selection) -> (GroupId, bool) {
        let id = *self.ids.entry(selection.clone()).or_insert_with(|| {
            self.last_id += 1;
            GroupId(self.last_id)
        });
        let group = self.groups.entry(id).or_insert_with(|| {
            self.index.insert(selection.index_keys(), &id);
            Group {
                selection: selection.clone(),
                governed_by: BTreeSet::new(),
                uses: 0,
                members: HashMap::new(),
            }
        });
        group.uses += 1;
        (id, group.uses == 1)
    }

    pub fn release(&mut self, id: GroupId) {
        let Entry::Occupied(mut entry) = self.groups.entry(id) else { return };
        entry.get_mut().uses -= 1;
        if entry.get().uses == 0 {
            let group = entry.remove();
            self.index.remove(group.selection.index_keys(), &id);
            self.ids.remove(&group.selection);
            self.touched.remove(&id);
        }
    }

    pub fn get_mut(&mut self, id: GroupId) -> Option<&mut Group> {
        self.groups.get_mut(&id)
    }

    pub fn len(&self) -> usize {
        self.groups.len()
    }

    pub fn candidates(&self, index_keys: Vec<IndexKey>) -> impl Iterator<Item = (GroupId, &Group)> {
        self.index.find(index_keys).into_iter().map(|id| (*id, &self.groups[id]))
    }

    /// Counts one pod into a group, or out of it.
    pub fn count(&mut self, id: GroupId, addresses: &[IpAddr], ports: &NamedPorts, joins: bool) {
        let Some(group) = self.groups.get_mut(&id) else { return };
        let numbers = match &group.selection.named_ports {
            None => vec![0],
            Some((protocol, names)) => {
                let named = ports.iter().filter(|(name, _)| names.contains(*name)).flat_map(|(_, own)| own);
                named.filter(|(own, _)| own == protocol).map(|(_, number)| *number).collect()
            }
        };
        for member in
            addresses.iter().flat_map(|&address| numbers.iter().map(move |&port| Member { address, port }))
        {
            let claims = group.members.entry(member).or_default();
            self.touched.entry(id).or_default().entry(member).or_insert(*claims > 0);
            *claims = if joins { *claims + 1 } else { claims.saturating_sub(1) };
            if *claims == 0 {
                group.members.remove(&member);
            }
        }
    }

    /// Counts a node into each group that selects it, or out of them.
    pub fn count_node(&mut self, node: &Node, joins: bool) {
        let groups = self.candidates(vec![IndexKey::new(Location::Nodes, None)]).map(|(id, _)| id);
        Vec::from_iter(groups).into_iter().for_each(|id| self.count_node_in(id, node, joins));
    }

    pub fn count_node_in(&mut self, id: GroupId, Node { network, labels, .. }: &Node, joins: bool) {
        if self.groups[&id].selection.nodes.iter().any(|selector| selector.matches(labels)) {
            let listed = network.addresses.iter().chain(&network.other_addresses).map(|own| own.0);
            // A node answers at these too, so a Deny without them would be easy to avoid.
            let tunnels = network.pod_cidrs.iter().copied().map(tunnel_address);
            self.count(id, &Vec::from_iter(listed.chain(tunnels)), &NamedPorts::new(), joins);
        }
    }

    pub fn contents(&self, group: GroupId) -> Change {
        let added = self.groups.get(&group).into_iter().flat_map(|group| group.members.keys()).copied();
        Change::Members { group, added: added.collect(), removed: Vec::new() }
    }

    /// The net change of each group since the last call.
    pub fn take_changes(&mut self) -> Vec<(GroupId, Change)> {
        let net_change = |(group, touched): (GroupId, HashMap<Member, bool>)| {
            let members = &self.groups.get(&group)?.members;
            let (mut added, mut removed) = (Vec::new(), Vec::new());
            for (member, was_in) in touched {
                match (was_in, members.contains_key(&member)) {
                    (false, true) => added.push(member),
                    (true, false) => removed.push(member),
                    _ => {}
                }
            }
            (added.len() + removed.len() > 0).then_some((group, Change::Members { group, added, removed }))
        };
        std::mem::take(&mut self.touched).into_iter().filter_map(net_change).collect()
    }
}
