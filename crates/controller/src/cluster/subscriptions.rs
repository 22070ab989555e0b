//! What each connected router has been told, and what a commit must tell it next.
//!
//! A router follows the policies that select its pods, and the groups that those policies name.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::mem::take;
use std::net::SocketAddr;
use std::sync::Arc;

use hostlane_model::policy::GroupId;
use hostlane_model::view::{Change, LocalPod, PolicyName};

use super::Cluster;

/// Something that several routers may follow.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Topic {
    /// The nodes, and the Services that look the same from every node.
    Cluster,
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
                let services = self.services.frontends.keys().filter_map(|at| self.uniform_service(*at));
                let nodes = self.nodes.keys().map(|name| self.node_change(name));
                nodes.chain(services).chain(self.addon_contents()).collect()
            }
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
        for &address in changed_services.intersection(&self.services.node_dependent) {
            for node in self.subscriptions.routers.keys() {
                commit.deliveries.entry(node.clone()).or_default().own.push(self.service_at(address, node));
            }
        }
        commit.deliveries.retain(|_, to| to.whole.len() + to.news.len() + to.own.len() > 0);
        commit.abandoned = take(&mut self.subscriptions.abandoned);
        commit
    }

    fn take_news(&mut self, services: &BTreeSet<SocketAddr>) -> Vec<(Topic, Vec<Change>)> {
        let groups = self.groups.take_changes().into_iter();
        let mut news: Vec<_> = groups.map(|(id, change)| (Topic::Group(id), vec![change])).collect();
        for topic in take(&mut self.subscriptions.republished) {
            news.push((topic.clone(), self.contents(&topic)));
        }
        let (nodes, addon) = (take(&mut self.subscriptions.changed_nodes), self.take_addon_news());
        // A Service that now differs by node leaves this topic, which changes it with nothing to tell.
        if !nodes.is_empty() || !services.is_empty() || !addon.is_empty() {
            let services = services.iter().filter_map(|at| self.uniform_service(*at));
            news.push((
                Topic::Cluster,
                nodes.iter().map(|name| self.node_change(name)).chain(services).chain(addon).collect(),
            ));
        }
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
        if pending.moved {
            delivery.own.extend(self.services.node_dependent.iter().map(|at| self.service_at(*at, node)));
        }
        let mut needed = HashSet::from([Topic::Cluster]);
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
        Change::Node(name.into(), self.nodes.get(name).map(|node| node.network.clone()))
    }

    fn uniform_service(&self, address: SocketAddr) -> Option<Change> {
        (!self.services.node_dependent.contains(&address)).then(|| self.service_at(address, ""))
    }

    fn service_at(&self, address: SocketAddr, node: &str) -> Change {
        let zone = self.nodes.get(node).and_then(|node| node.zone.as_deref());
        Change::Service(address, self.services.frontends.get(&address).map(|it| it.seen_from(node, zone)))
    }
}
