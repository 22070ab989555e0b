//! Labels, selectors, and the index keys by which pods and selectors find each other without a scan.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{DefaultHasher, Hash, Hasher};

use hostlane_model::policy::Protocol;

/// Sorted by key. A map would cost five times the memory, for each of a cluster's pods.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Labels(Box<[(Box<str>, Box<str>)]>);

impl From<BTreeMap<String, String>> for Labels {
    fn from(labels: BTreeMap<String, String>) -> Self {
        Self(labels.into_iter().map(|(key, value)| (key.into(), value.into())).collect())
    }
}

impl Labels {
    pub fn get(&self, key: &str) -> Option<&str> {
        Some(&self.0[self.0.binary_search_by_key(&key, |(key, _)| key).ok()?].1)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = Label<'_>> + Clone {
        self.0.iter().map(|(key, value)| (&**key, &**value))
    }
}

pub(super) type Label<'a> = (&'a str, &'a str);

/// Every requirement must hold, so an empty selector selects everything.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Selector(pub BTreeSet<(String, Requirement)>);

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Requirement {
    In(BTreeSet<String>),
    NotIn(BTreeSet<String>),
    Exists,
    DoesNotExist,
}

impl Selector {
    pub fn matches(&self, labels: &Labels) -> bool {
        self.0.iter().all(|(key, requirement)| match (requirement, labels.get(key)) {
            (Requirement::In(values), value) => value.is_some_and(|value| values.contains(value)),
            (Requirement::NotIn(values), value) => value.is_none_or(|value| !values.contains(value)),
            (Requirement::Exists, value) => value.is_some(),
            (Requirement::DoesNotExist, value) => value.is_none(),
        })
    }

    /// Labels of which whatever matches has exactly one. `[None]` if the selector demands no label.
    pub(super) fn demanded(&self) -> Vec<Option<Label<'_>>> {
        let demands = self.0.iter().filter_map(|(key, requirement)| match requirement {
            Requirement::In(values) => Some((key, values)),
            _ => None,
        });
        match demands.min_by_key(|(_, values)| values.len()) {
            Some((key, values)) => values.iter().map(|value| Some((&**key, &**value))).collect(),
            None => vec![None],
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Scope {
    Namespace(String),
    Matching(Selector),
}

/// One peer of a rule, or the subjects of a policy.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct PodSelector {
    pub scope: Scope,
    pub pods: Selector,
}

/// What defines a group. A rule's peers make one group, so its cost does not multiply by their number.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Selection {
    pub any_of: BTreeSet<PodSelector>,
    /// The nodes that any of these selects are members too.
    pub nodes: BTreeSet<Selector>,
    /// The ports that the group resolves for each of its pods.
    pub named_ports: Option<(Protocol, BTreeSet<String>)>,
}

#[derive(Clone, Copy, Hash)]
pub(super) enum Location<'a> {
    Anywhere,
    Namespace(&'a str),
    NamespaceWith(Label<'a>),
    Nodes,
}

impl PodSelector {
    pub fn every_pod() -> Self {
        Self { scope: Scope::Matching(Selector::default()), pods: Selector::default() }
    }

    pub(super) fn selects(&self, namespace: &str, namespace_labels: &Labels, pod_labels: &Labels) -> bool {
        self.pods.matches(pod_labels)
            && match &self.scope {
                Scope::Namespace(name) => name == namespace,
                Scope::Matching(selector) => selector.matches(namespace_labels),
            }
    }

    pub(super) fn locations(&self) -> Vec<Location<'_>> {
        match &self.scope {
            Scope::Namespace(name) => vec![Location::Namespace(name)],
            Scope::Matching(selector) => {
                let location = |label: Option<_>| label.map_or(Location::Anywhere, Location::NamespaceWith);
                selector.demanded().into_iter().map(location).collect()
            }
        }
    }

    /// A namespace's label is never paired with a pod's: the pairs would grow as a product, on both sides.
    fn index_keys(&self) -> Vec<IndexKey> {
        match self.locations() {
            locations if matches!(locations[..], [Location::NamespaceWith(_), ..]) => {
                index_keys(locations, [None])
            }
            location => index_keys(location, self.pods.demanded()),
        }
    }
}

impl Selection {
    pub fn of(any_of: impl IntoIterator<Item = PodSelector>) -> Self {
        Self { any_of: any_of.into_iter().collect(), ..Self::default() }
    }

    pub(super) fn index_keys(&self) -> Vec<IndexKey> {
        let nodes = self.nodes.first().map(|_| IndexKey::new(Location::Nodes, None));
        self.any_of.iter().flat_map(PodSelector::index_keys).chain(nodes).collect()
    }
}

/// A hash of a place and a label. A collision only adds a candidate, which the selector then rejects.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct IndexKey(u64);

impl IndexKey {
    pub fn new(location: Location<'_>, label: Option<Label<'_>>) -> Self {
        let mut hasher = DefaultHasher::new();
        (location, label).hash(&mut hasher);
        Self(hasher.finish())
    }
}

/// Each place with each label.
pub(super) fn index_keys<'a>(
    locations: impl IntoIterator<Item = Location<'a>>,
    labels: impl IntoIterator<Item = Option<Label<'a>>> + Clone,
) -> Vec<IndexKey> {
    let at = |location| labels.clone().into_iter().map(move |label| IndexKey::new(location, label));
    locations.into_iter().flat_map(at).collect()
}

/// What hangs from each index key.
#[derive(Debug)]
pub(super) struct Index<T>(BTreeSet<(IndexKey, Option<T>)>);

impl<T> Default for Index<T> {
    fn default() -> Self {
        Self(BTreeSet::new())
    }
}

impl<T: Ord + Clone> Index<T> {
    pub fn insert(&mut self, index_keys: Vec<IndexKey>, item: &T) {
        self.0.extend(index_keys.into_iter().map(|index_key| (index_key, Some(item.clone()))));
    }

    pub fn remove(&mut self, index_keys: Vec<IndexKey>, item: &T) {
        for index_key in index_keys {
            self.0.remove(&(index_key, Some(item.clone())));
        }
    }

    /// Sorted, and each once.
    pub fn find(&self, index_keys: Vec<IndexKey>) -> Vec<&T> {
        let at =
            |index_key| self.0.range((index_key, None)..).take_while(move |(found, _)| *found == index_key);
        let mut items: Vec<_> = index_keys.into_iter().flat_map(at).flat_map(|(_, item)| item).collect();
        items.sort_unstable();
        items.dedup();
        items
    }
}
