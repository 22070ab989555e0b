//! Labels, selectors, and the anchors by which pods and selectors find each other without a scan.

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
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Selection {
    pub any_of: BTreeSet<PodSelector>,
    /// The ports that the group resolves for each of its pods.
    pub named_ports: Option<(Protocol, BTreeSet<String>)>,
}

#[derive(Clone, Copy, Hash)]
pub(super) enum Place<'a> {
    Anywhere,
    Namespace(&'a str),
    NamespaceWith(Label<'a>),
}

impl PodSelector {
    pub(super) fn selects(&self, namespace: &str, namespace_labels: &Labels, pod_labels: &Labels) -> bool {
        self.pods.matches(pod_labels)
            && match &self.scope {
                Scope::Namespace(name) => name == namespace,
                Scope::Matching(selector) => selector.matches(namespace_labels),
            }
    }

    pub(super) fn places(&self) -> Vec<Place<'_>> {
        match &self.scope {
            Scope::Namespace(name) => vec![Place::Namespace(name)],
            Scope::Matching(selector) => {
                let place = |label: Option<_>| label.map_or(Place::Anywhere, Place::NamespaceWith);
                selector.demanded().into_iter().map(place).collect()
            }
        }
    }

    /// A namespace's label is never paired with a pod's: the pairs would grow as a product, on both sides.
    fn anchors(&self) -> Vec<Anchor> {
        match self.places() {
            places if matches!(places[..], [Place::NamespaceWith(_), ..]) => anchors(places, [None]),
            place => anchors(place, self.pods.demanded()),
        }
    }
}

impl Selection {
    pub fn of(any_of: impl IntoIterator<Item = PodSelector>) -> Self {
        Self { any_of: any_of.into_iter().collect(), named_ports: None }
    }

    pub(super) fn anchors(&self) -> Vec<Anchor> {
        self.any_of.iter().flat_map(PodSelector::anchors).collect()
    }
}

/// A hash of a place and a label. A collision only adds a candidate, which the selector then rejects.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Anchor(u64);

impl Anchor {
    pub fn new(place: Place<'_>, label: Option<Label<'_>>) -> Self {
        let mut hasher = DefaultHasher::new();
        (place, label).hash(&mut hasher);
        Self(hasher.finish())
    }
}

/// Each place with each label.
pub(super) fn anchors<'a>(
    places: impl IntoIterator<Item = Place<'a>>,
    labels: impl IntoIterator<Item = Option<Label<'a>>> + Clone,
) -> Vec<Anchor> {
    let at = |place| labels.clone().into_iter().map(move |label| Anchor::new(place, label));
    places.into_iter().flat_map(at).collect()
}

/// What hangs from each anchor.
#[derive(Debug)]
pub(super) struct Index<T>(BTreeSet<(Anchor, Option<T>)>);

impl<T> Default for Index<T> {
    fn default() -> Self {
        Self(BTreeSet::new())
    }
}

impl<T: Ord + Clone> Index<T> {
    pub fn insert(&mut self, anchors: Vec<Anchor>, item: &T) {
        self.0.extend(anchors.into_iter().map(|anchor| (anchor, Some(item.clone()))));
    }

    pub fn remove(&mut self, anchors: Vec<Anchor>, item: &T) {
        for anchor in anchors {
            self.0.remove(&(anchor, Some(item.clone())));
        }
    }

    /// Sorted, and each once.
    pub fn find(&self, anchors: Vec<Anchor>) -> Vec<&T> {
        let at = |anchor| self.0.range((anchor, None)..).take_while(move |(found, _)| *found == anchor);
        let mut items: Vec<_> = anchors.into_iter().flat_map(at).flat_map(|(_, item)| item).collect();
        items.sort_unstable();
        items.dedup();
        items
    }
}
