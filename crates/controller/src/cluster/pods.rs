//! Pods and namespaces: which groups each pod is in, and under which addresses.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::iter::once;
use std::net::IpAddr;
use std::sync::Arc;

use hostlane_model::flow::workload_or_own;
use hostlane_model::policy::GroupId;
use hostlane_model::reason::Reason;
use hostlane_model::view::LocalPod;

use super::groups::Group;
use super::input::{Key, Namespace, Pod};
use super::selector::{Index, IndexKey, Labels, Location, PodSelector, Selection, index_keys};
use super::{Cluster, Kind, Subject, Warning};
use crate::annotations::Annotations;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) struct PodId(u64);

#[derive(Debug)]
struct Entry {
    key: Key,
    pod: Pod,
    /// The addresses under which the pod is counted in its groups.
    addresses: Vec<IpAddr>,
}

/// A router's word on its node's sandboxes: addresses by the UID that the runtime knows.
pub type Sandboxes = HashMap<String, Vec<IpAddr>>;

/// What is known of the pods at one node name, whether or not such a Node exists.
#[derive(Debug, Default)]
struct Host {
    /// By runtime UID. Of several that claim one, the first stands for it and the others are ignored.
    claimants: BTreeMap<String, Vec<PodId>>,
    report: Sandboxes,
    reporting: bool,
    /// Mirrors that have been deleted while their static pod runs on. Each stands until its sandbox has gone.
    outlived: BTreeSet<PodId>,
}

#[derive(Debug, Default)]
pub(super) struct Pods {
    entries: HashMap<PodId, Entry>,
    ids: HashMap<Key, PodId>,
    last_id: u64,
    index: Index<PodId>,
    by_address: BTreeSet<(IpAddr, PodId)>,
    hosts: HashMap<String, Host>,
    pub namespaces: HashMap<String, Namespace>,
    namespace_index: Index<Arc<str>>,
}

impl Pods {
    pub fn keys(&self) -> impl ExactSizeIterator<Item = &Key> {
        self.ids.keys()
    }

    pub fn uids_on(&self, node: &str) -> impl Iterator<Item = &String> {
        self.hosts.get(node).into_iter().flat_map(|host| host.claimants.keys())
    }

    pub fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.by_address.iter().map(|(address, _)| *address)
    }

    pub fn node_at(&self, address: IpAddr) -> Option<&str> {
        Some(&self.at(address)?.pod.node)
    }

    fn at(&self, address: IpAddr) -> Option<&Entry> {
        let (_, id) = self.by_address.range((address, PodId(0))..=(address, PodId(u64::MAX))).next_back()?;
        Some(&self.entries[id])
    }

    fn standing_for(&self, node: &str, runtime_uid: &str) -> Option<PodId> {
        self.hosts.get(node)?.claimants.get(runtime_uid)?.first().copied()
    }

    /// For a pod that is deleted.
    fn keeps_mirror(&mut self, key: &Key) -> bool {
        let Some(&id) = self.ids.get(key) else { return false };
        let pod = &self.entries[&id].pod;
        let is_mirror = pod.mirrored.is_some() && self.standing_for(&pod.node, pod.runtime_uid()) == Some(id);
        let host = self
            .hosts
            .get_mut(&pod.node)
            .filter(|host| is_mirror && host.reporting && host.report.contains_key(pod.runtime_uid()));
        host.map(|host| host.outlived.insert(id)).is_some()
    }

    fn in_namespace(&self, name: &str) -> Vec<PodId> {
        self.index.find(vec![IndexKey::new(Location::Namespace(name), None)]).into_iter().copied().collect()
    }

    pub fn selected_by(&self, selection: &Selection) -> BTreeSet<PodId> {
        let mut selected = BTreeSet::new();
        for selector in &selection.any_of {
            for id in self.candidates(selector) {
                if !selected.contains(id) && self.is_selected(&self.entries[id], selector) {
                    selected.insert(*id);
                }
            }
        }
        selected
    }

    fn candidates(&self, selector: &PodSelector) -> Vec<&PodId> {
        let locations = selector.locations().into_iter().flat_map(|location| match location {
            Location::NamespaceWith(_) => {
                let names = self.namespace_index.find(vec![IndexKey::new(location, None)]);
                names.into_iter().map(|name| Location::Namespace(name)).collect()
            }
            location => vec![location],
        });
        let (locations, labels) = (locations.collect::<Vec<_>>(), selector.pods.demanded());
        // Looking for each label in each place would cost their product.
        let labels = if locations.len() > 1 && labels.len() > 1 { vec![None] } else { labels };
        self.index.find(index_keys(locations, labels))
    }

    /// Until its namespace is known, nothing selects a pod and its router does not hear of it.
    fn is_selected(&self, Entry { key, pod, .. }: &Entry, selector: &PodSelector) -> bool {
        let namespace = self.namespaces.get(&key.namespace);
        namespace.is_some_and(|namespace| selector.selects(&key.namespace, &namespace.labels, &pod.labels))
    }
}

fn pod_index_keys(key: &Key, pod: &Pod) -> Vec<IndexKey> {
    let locations = [Location::Anywhere, Location::Namespace(&key.namespace)];
    index_keys(locations, once(None).chain(pod.labels.iter().map(Some)))
}

fn namespace_index_keys(labels: &Labels) -> Vec<IndexKey> {
    index_keys(labels.iter().map(Location::NamespaceWith), [None])
}

impl Cluster {
    pub fn set_pod(&mut self, key: Key, pod: Option<Pod>) {
        let earlier = self.pods.ids.get(&key).map(|id| &self.pods.entries[id].pod);
        if earlier == pod.as_ref() {
            return;
        }
        let is_relabelled =
            earlier.zip(pod.as_ref()).is_some_and(|(earlier, pod)| earlier.labels != pod.labels);
        if let Some(pod) = &pod {
            let same = earlier.filter(|earlier| earlier.uid == pod.uid).map(|earlier| &earlier.annotations);
            let subject = Subject { kind: Kind::Pod, key: key.clone(), uid: pod.uid.clone() };
            self.warnings.extend(review(&pod.annotations, same, &subject));
        }
        if is_relabelled {
            self.doubt_base();
        }
        if pod.is_none() && self.pods.keeps_mirror(&key) {
            return;
        }
        if let Some(id) = self.pods.ids.remove(&key) {
            self.remove_pod(id);
        }
        if let Some(pod) = pod {
            self.add_pod(key, pod);
        }
    }

    fn add_pod(&mut self, key: Key, pod: Pod) {
        let pods = &mut self.pods;
        pods.last_id += 1;
        let (id, node, uid) = (PodId(pods.last_id), pod.node.clone(), pod.runtime_uid().to_owned());
        pods.index.insert(pod_index_keys(&key, &pod), &id);
        pods.ids.insert(key.clone(), id);
        pods.entries.insert(id, Entry { key, pod, addresses: Vec::new() });
        let claimants = pods.hosts.entry(node.clone()).or_default().claimants.entry(uid.clone()).or_default();
        claimants.push(id);
        // A forged mirror displaces neither an ordinary pod nor an older mirror.
        claimants.sort_by_key(|id| {
            let Entry { key, pod, .. } = &pods.entries[id];
            (pod.mirrored.as_ref().map(|mirrored| &mirrored.claimed_at), key)
        });
        self.claim_changed(&node, &uid);
    }

    fn remove_pod(&mut self, id: PodId) {
        self.readdress(id, Vec::new());
        let Some(Entry { key, pod, .. }) = self.pods.entries.remove(&id) else { return };
        self.pods.index.remove(pod_index_keys(&key, &pod), &id);
        let uid = pod.runtime_uid();
        if let Some(host) = self.pods.hosts.get_mut(&pod.node) {
            host.outlived.remove(&id);
            let claimants = host.claimants.entry(uid.into()).or_default();
            claimants.retain(|claimant| *claimant != id);
            if claimants.is_empty() {
                host.claimants.remove(uid);
            }
        }
        self.claim_changed(&pod.node, uid);
        self.forget_idle_host(&pod.node);
    }

    fn claim_changed(&mut self, node: &str, runtime_uid: &str) {
        self.subscriptions.touch_pod(node, runtime_uid);
        let claimants = self.pods.hosts.get(node).and_then(|host| host.claimants.get(runtime_uid));
        for id in claimants.cloned().unwrap_or_default() {
            self.readdress(id, self.addresses_of(id));
        }
    }

    fn forget_idle_host(&mut self, node: &str) {
        if self.pods.hosts.get(node).is_some_and(|host| host.claimants.is_empty() && !host.reporting) {
            self.pods.hosts.remove(node);
        }
    }

    pub fn set_namespace(&mut self, key: Key, namespace: Option<Namespace>) {
        let (name, earlier) = (key.name.clone(), self.pods.namespaces.get(&key.name));
        if earlier == namespace.as_ref() {
            return;
        }
        if let Some(new) = &namespace {
            let same = earlier.filter(|earlier| earlier.uid == new.uid).map(|earlier| &earlier.annotations);
            let subject = Subject { kind: Kind::Namespace, key, uid: new.uid.clone() };
            self.warnings.extend(review(&new.annotations, same, &subject));
        }
        // A pod's own router hears of its namespace's annotations. Of policies, only a cluster-wide one selects by its labels.
        let resettled = !self.tiers.policies.is_empty()
            || earlier.map(|it| &it.annotations) != namespace.as_ref().map(|it| &it.annotations);
        let residents = self.pods.in_namespace(&name).into_iter().map(|id| (id, self.memberships(id)));
        let residents: Vec<_> = residents.collect();
        let item = Arc::from(name.as_str());
        if let Some(earlier) = self.pods.namespaces.remove(&name) {
            if namespace.as_ref().is_some_and(|new| new.labels != earlier.labels) {
                self.doubt_base();
            }
            self.pods.namespace_index.remove(namespace_index_keys(&earlier.labels), &item);
        }
        if let Some(namespace) = namespace {
            self.pods.namespace_index.insert(namespace_index_keys(&namespace.labels), &item);
            self.pods.namespaces.insert(name, namespace);
        }
        for (id, before) in residents {
            let after = self.memberships(id);
            self.count_in(id, before.difference(&after), false);
            self.count_in(id, after.difference(&before), true);
            if resettled {
                self.touch(id);
            }
        }
    }

    /// Takes a router's word for its node's sandboxes, or, with `None`, notes that it fell silent.
    pub(super) fn set_sandboxes(&mut self, node: &str, report: Option<Sandboxes>) {
        let host = self.pods.hosts.entry(node.into()).or_default();
        host.reporting = report.is_some();
        if let Some(report) = report {
            host.report = report;
        }
        // A node that has gone will never report again.
        let (host, entries) = (&self.pods.hosts[node], &self.pods.entries);
        let has_ended = |it: &&Entry| !host.reporting || !host.report.contains_key(it.pod.runtime_uid());
        let ended = host.outlived.iter().map(|id| &entries[id]).filter(has_ended).map(|it| it.key.clone());
        for id in Vec::from_iter(ended).iter().filter_map(|key| self.pods.ids.remove(key)).collect::<Vec<_>>()
        {
            self.remove_pod(id);
        }
        self.readdress_node(node);
        self.forget_idle_host(node);
    }

    pub(super) fn readdress_node(&mut self, node: &str) {
        let Some(host) = self.pods.hosts.get(node) else { return };
        for id in host.claimants.values().flatten().copied().collect::<Vec<_>>() {
            self.readdress(id, self.addresses_of(id));
        }
    }

    fn addresses_of(&self, id: PodId) -> Vec<IpAddr> {
        let pod = &self.pods.entries[&id].pod;
        let (host, uid) = (&self.pods.hosts[&pod.node], pod.runtime_uid());
        if self.pods.standing_for(&pod.node, uid) != Some(id) {
            return Vec::new();
        }
        // A false claim draws no connection, since the claimant cannot witness the probe.
        if self.addon.is_some() {
            return host.report.get(uid).cloned().unwrap_or_default();
        }
        // A router speaks only for its node's own range.
        let owned =
            |address: &&IpAddr| self.nodes.get(&pod.node).is_some_and(|node| node.network.owns(**address));
        if host.reporting || pod.status_addresses.is_empty() {
            return host.report.get(uid).into_iter().flatten().filter(owned).copied().collect();
        }
        // The last report is old, but it knows better than a status whether an address was reused.
        let taken =
            |address: &IpAddr| host.report.iter().any(|(other, own)| other != uid && own.contains(address));
        pod.status_addresses.iter().copied().filter(|address| !taken(address)).collect()
    }

    fn readdress(&mut self, id: PodId, addresses: Vec<IpAddr>) {
        if self.pods.entries[&id].addresses == addresses {
            return;
        }
        self.count(id, false);
        let Some(entry) = self.pods.entries.get_mut(&id) else { return };
        self.addon.iter_mut().for_each(|addon| addon.moved.extend(entry.addresses.iter().chain(&addresses)));
        for address in std::mem::replace(&mut entry.addresses, addresses) {
            self.pods.by_address.remove(&(address, id));
        }
        self.pods.by_address.extend(entry.addresses.iter().map(|&address| (address, id)));
        self.count(id, true);
    }

    /// Counts a pod into all of its groups, or out of them.
    fn count(&mut self, id: PodId, joins: bool) {
        self.count_in(id, &self.memberships(id), joins);
    }

    fn count_in<'a>(&mut self, id: PodId, groups: impl IntoIterator<Item = &'a GroupId>, joins: bool) {
        let entry = &self.pods.entries[&id];
        for &group in groups {
            self.groups.count(group, &entry.addresses, &entry.pod.ports, joins);
        }
    }

    /// A pod with no address is in no group.
    fn memberships(&self, id: PodId) -> BTreeSet<GroupId> {
        let entry = Some(&self.pods.entries[&id]).filter(|entry| !entry.addresses.is_empty());
        entry.into_iter().flat_map(|entry| self.groups_of(entry)).map(|(group, _)| group).collect()
    }

    pub(super) fn fill(&mut self, group: GroupId, selection: &Selection) {
        for id in self.pods.selected_by(selection) {
            let entry = &self.pods.entries[&id];
            self.groups.count(group, &entry.addresses, &entry.pod.ports, true);
        }
    }

    /// Has the next commit look again at what the pod's own router knows of it.
    pub(super) fn touch(&mut self, id: PodId) {
        let pod = &self.pods.entries[&id].pod;
        self.subscriptions.touch_pod(&pod.node, pod.runtime_uid());
    }

    fn groups_of<'a>(&'a self, entry: &'a Entry) -> impl Iterator<Item = (GroupId, &'a Group)> {
        let namespace = self.pods.namespaces.get(&entry.key.namespace);
        let mut index_keys = pod_index_keys(&entry.key, &entry.pod);
        index_keys
            .extend(namespace.into_iter().flat_map(|namespace| namespace_index_keys(&namespace.labels)));
        let selects = |selector| self.pods.is_selected(entry, selector);
        self.groups
            .candidates(index_keys)
            .filter(move |(_, group)| group.selection.any_of.iter().any(selects))
    }

    pub(super) fn local_pod(&self, node: &str, runtime_uid: &str) -> Option<LocalPod> {
        let entry @ Entry { key, pod, .. } =
            &self.pods.entries[&self.pods.standing_for(node, runtime_uid)?];
        let namespace = self.pods.namespaces.get(&key.namespace)?;
        let (limits, annotated) = pod.annotations.over(&namespace.annotations, self.default_mode);
        let mut policies: Vec<_> =
            self.groups_of(entry).flat_map(|(_, group)| &group.governed_by).cloned().collect();
        policies.sort_unstable();
        let reasons = [pod.ineligible, annotated, self.nodes.get(node).and_then(|node| node.ineligible)];
        Some(LocalPod {
            namespace: key.namespace.clone(),
            name: key.name.clone(),
            workload: pod.workload.clone(),
            policies,
            ports: pod.ports.clone(),
            limits,
            seccomp: pod.annotations.asks_for_seccomp(&namespace.annotations),
            rdma: pod.annotations.rdma(&namespace.annotations),
            // A pod that is merely drained gets the shim, so any other reason comes first.
            ineligible: reasons.into_iter().flatten().min_by_key(|reason| *reason == Reason::Drained),
            stopping: pod.stopping,
        })
    }

    pub fn node_at(&self, address: IpAddr) -> Option<&str> {
        self.pods.node_at(address)
    }

    /// With its workload.
    pub fn pod_at(&self, address: IpAddr) -> Option<(&Key, String)> {
        let Entry { key, pod, .. } = self.pods.at(address)?;
        Some((key, workload_or_own(pod.workload.as_deref(), &key.name)))
    }

    /// The pod that a node's router knows by this UID.
    pub fn pod_on(&self, node: &str, runtime_uid: &str) -> Option<Subject> {
        let Entry { key, pod, .. } = &self.pods.entries[&self.pods.standing_for(node, runtime_uid)?];
        Some(Subject { kind: Kind::Pod, key: key.clone(), uid: pod.uid.clone() })
    }
}

/// The warnings that are new.
fn review(annotations: &Annotations, earlier: Option<&Annotations>, subject: &Subject) -> Vec<Warning> {
    let is_new = |message: &&String| earlier.is_none_or(|earlier| !earlier.warnings.contains(message));
    let warning = |message: &String| subject.warning("InvalidAnnotation", message.clone());
    annotations.warnings.iter().filter(is_new).map(warning).collect()
}
