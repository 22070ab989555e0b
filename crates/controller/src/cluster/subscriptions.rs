//! What each connected router has been told, and what a commit must tell it next.
//!
//! A router follows the policies that select its pods, the groups that those policies name, and the Services that
//! its pods use.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::mem::take;
use std::net::SocketAddr;
use std::sync::Arc;

use hostlane_model::policy::GroupId;
use hostlane_model::service::ServicePort;
use hostlane_model::view::{self, Change, LocalPod, PolicyName};

use super::Cluster;
use super::input::Node;

/// Something that several routers may follow.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Topic {
    /// The nodes, and the addresses at which there are Services.
    Cluster,
    /// It holds nothing while its backends differ from node to node.
    Service(SocketAddr),
    Policy(PolicyName),
    Group(GroupId),
}

/// What one router must be told in one step.
#[derive(Debug, Default)]
pub struct Delivery {
    pub snapshot: bool,
    /// Topics to send whole: see [`Cluster::contents`].
    pub whole: HashSet<Topic>,
    /// Indices into [`Commit::news`].
    pub news: Vec<usize>,
    /// Changes for this router alone.
    pub own: Vec<Change>,
}

#[derive(Debug, Default)]
pub struct Commit {
    /// What changed in each topic, for those who already followed it.
    pub news: Vec<(Topic, Vec<Change>)>,
    pub deliveries: BTreeMap<Arc<str>, Delivery>,
    /// Topics that nobody follows any more.
    pub abandoned: Vec<Topic>,
}

#[derive(Debug, Default)]
struct Subscription {
    pods: HashMap<String, LocalPod>,
    topics: HashSet<Topic>,
}

/// What to look at again for one router.
#[derive(Debug, Default)]
struct Pending {
    pods: HashSet<String>,
    moved: bool,
}

#[derive(Debug, Default)]
pub(super) struct Subscriptions {
    routers: HashMap<Arc<str>, Subscription>,
    followers: HashMap<Topic, HashSet<Arc<str>>>,
    pending: HashMap<Arc<str>, Pending>,
    /// By node, whether or not its router follows this replica.
    used_services: HashMap<String, BTreeSet<SocketAddr>>,
    republished: HashSet<Topic>,
    abandoned: Vec<Topic>,
    pub changed_nodes: HashSet<String>,
}

impl Subscriptions {
    fn pending(&mut self, node: &str) -> Option<&mut Pending> {
        let (node, _) = self.routers.get_key_value(node)?;
        Some(self.pending.entry(node.clone()).or_default())
    }

    pub fn touch_pod(&mut self, node: &str, runtime_uid: &str) {
        if let Some(pending) = self.pending(node) {
            pending.pods.insert(runtime_uid.into());
        }
    }

    pub fn touch_zone(&mut self, node: &str) {
        if let Some(pending) = self.pending(node) {
            pending.moved = true;
        }
    }

    pub fn set_used_services(&mut self, node: &str, used: BTreeSet<SocketAddr>) {
        if self.used_services.remove(node).unwrap_or_default() != used {
            self.pending(node);
        }
        self.used_services.extend((!used.is_empty()).then(|| (node.into(), used)));
    }

    pub fn republish(&mut self, topic: Topic) {
        for node in self.followers.get(&topic).into_iter().flatten() {
            self.pending.entry(node.clone()).or_default();
        }
        self.republished.insert(topic);
    }

    fn unfollow(&mut self, node: &str, topic: &Topic) {
        if self.followers.get_mut(topic).is_some_and(|nodes| nodes.remove(node) && nodes.is_empty()) {
            self.followers.remove(topic);
            self.abandoned.push(topic.clone());
        }
    }
}

impl Cluster {
    /// The next commit brings the node a snapshot, and each later one what changed.
    pub fn subscribe(&mut self, node: &str) {
        self.unsubscribe(node);
        let pending = Pending { pods: self.pods.uids_on(node).cloned().collect(), moved: true };
        let node = Arc::<str>::from(node);
        self.subscriptions.routers.insert(node.clone(), Subscription::default());
        self.subscriptions.pending.insert(node, pending);
    }

    pub fn unsubscribe(&mut self, node: &str) {
        self.subscriptions.pending.remove(node);
        for topic in self.subscriptions.routers.remove(node).unwrap_or_default().topics {
            self.subscriptions.unfollow(node, &topic);
        }
    }

    /// All that a topic holds now.
    pub fn contents(&self, topic: &Topic) -> Vec<Change> {
        match topic {
            Topic::Cluster => {
                let services = self.services.frontends.keys().copied().map(Change::Frontend);
                let nodes = self.nodes.keys().map(|name| self.node_change(name));
                nodes.chain(services).chain(self.addon_contents()).collect()
            }
            Topic::Service(at) if self.services.node_dependent.contains(at) => Vec::new(),
            Topic::Service(at) => vec![self.service_at(*at, "")],
            Topic::Policy(name) => {
                vec![Change::Policy(name.clone(), self.policies.get(name).map(|known| known.policy.clone()))]
            }
            Topic::Group(group) => vec![self.groups.contents(*group)],
        }
    }

    /// Gathers the net effect of everything since the last commit.
    pub fn commit(&mut self) -> Commit {
        self.settle_policies();
        let changed_services = take(&mut self.services.changed);
        let mut commit = Commit { news: self.take_news(&changed_services), ..Commit::default() };
        for (node, pending) in take(&mut self.subscriptions.pending) {
            let Some(mut subscription) = self.subscriptions.routers.remove(&node) else { continue };
            let delivery = self.catch_up(&node, &mut subscription, pending);
            self.subscriptions.routers.insert(node.clone(), subscription);
            commit.deliveries.insert(node, delivery);
        }
        for (index, (topic, _)) in commit.news.iter().enumerate() {
            for node in self.subscriptions.followers.get(topic).into_iter().flatten() {
                let delivery = commit.deliveries.entry(node.clone()).or_default();
                if !delivery.whole.contains(topic) {
                    delivery.news.push(index);
                }
            }
        }
        for &at in changed_services.keys().filter(|at| self.services.node_dependent.contains(at)) {
            for node in self.subscriptions.followers.get(&Topic::Service(at)).into_iter().flatten() {
                commit.deliveries.entry(node.clone()).or_default().own.push(self.service_at(at, node));
            }
        }
        commit.deliveries.retain(|_, to| to.whole.len() + to.news.len() + to.own.len() > 0);
        commit.abandoned = take(&mut self.subscriptions.abandoned);
        commit
    }

    fn take_news(&mut self, services: &BTreeMap<SocketAddr, bool>) -> Vec<(Topic, Vec<Change>)> {
        let groups = self.groups.take_changes().into_iter();
        let mut news: Vec<_> = groups.map(|(id, change)| (Topic::Group(id), vec![change])).collect();
        let followed = services.keys().map(|at| Topic::Service(*at));
        let followed =
            Vec::from_iter(followed.filter(|topic| self.subscriptions.followers.contains_key(topic)));
        for topic in take(&mut self.subscriptions.republished).into_iter().chain(followed) {
            news.push((topic.clone(), self.contents(&topic)));
        }
        let (nodes, mut changes) = (take(&mut self.subscriptions.changed_nodes), self.take_addon_news());
        changes.extend(nodes.iter().map(|name| self.node_change(name)));
        changes.extend(services.iter().filter_map(|(&at, existed)| {
            match (existed, self.services.frontends.contains_key(&at)) {
                (false, true) => Some(Change::Frontend(at)),
                (true, false) => Some(Change::Service(at, None)),
                _ => None,
            }
        }));
        news.extend((!changes.is_empty()).then_some((Topic::Cluster, changes)));
        news
    }

    fn catch_up(&mut self, node: &Arc<str>, subscription: &mut Subscription, pending: Pending) -> Delivery {
        let mut delivery = Delivery { snapshot: subscription.topics.is_empty(), ..Delivery::default() };
        for uid in pending.pods {
            let pod = self.local_pod(node, &uid);
            if subscription.pods.get(&uid) != pod.as_ref() {
                subscription.pods.remove(&uid);
                subscription.pods.extend(pod.clone().map(|pod| (uid.clone(), pod)));
                delivery.own.push(Change::Pod(uid, pod));
            }
        }
        let mut needed = HashSet::from([Topic::Cluster]);
        for &at in self.subscriptions.used_services.get(&**node).into_iter().flatten() {
            needed.insert(Topic::Service(at));
            let is_due = pending.moved || !subscription.topics.contains(&Topic::Service(at));
            if is_due && self.services.node_dependent.contains(&at) {
                delivery.own.push(self.service_at(at, node));
            }
        }
        for name in subscription.pods.values().flat_map(|pod| &pod.policies) {
            if needed.insert(Topic::Policy(name.clone())) {
                needed
                    .extend(self.policies.get(name).into_iter().flat_map(|it| it.groups()).map(Topic::Group));
            }
        }
        for topic in subscription.topics.difference(&needed) {
            self.subscriptions.unfollow(node, topic);
            match topic {
                Topic::Policy(name) => delivery.own.push(Change::Policy(name.clone(), None)),
                Topic::Group(group) => delivery.own.push(Change::GroupRemoved(*group)),
                Topic::Service(at) => {
                    let rest = self.services.frontends.get(at).map(|_| ServicePort::UNFETCHED);
                    delivery.own.push(Change::Service(*at, rest));
                }
                Topic::Cluster => {}
            }
        }
        for topic in needed.difference(&subscription.topics) {
            self.subscriptions.followers.entry(topic.clone()).or_default().insert(node.clone());
            delivery.whole.insert(topic.clone());
        }
        subscription.topics = needed;
        delivery
    }

    fn node_change(&self, name: &str) -> Change {
        let whole = |node: &Node| view::Node { encryption: self.keys.of(name), ..node.network.clone() };
        Change::Node(name.into(), self.nodes.get(name).map(whole))
    }

    fn service_at(&self, address: SocketAddr, node: &str) -> Change {
        let zone = self.nodes.get(node).and_then(Node::zone);
        Change::Service(address, self.services.frontends.get(&address).map(|it| it.seen_from(node, zone)))
    }
}
