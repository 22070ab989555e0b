//! Finding the routers and asking them.

mod transport;

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use futures::{StreamExt, stream};
use hostlane_model::report::{Filter, Question, Resource};
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::api::ListParams;
use kube::{Api, Client, ResourceExt};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::arguments::Pods;
use crate::cluster::Cluster;

const ROUTER_LABELS: &str = "app.kubernetes.io/name=hostlane,app.kubernetes.io/component=router";
/// The nodes that a router belongs on.
pub const MACHINE_LABELS: &str = "kubernetes.io/os=linux,type!=virtual-kubelet";
pub const CONCURRENT_QUESTIONS: usize = 16;

pub struct Routers {
    pub client: Client,
    /// The namespace that the user works in.
    pub namespace: String,
    /// The pods of the namespace that hostlane is installed in.
    pub system: Api<Pod>,
    /// Or why the user may not list them, which questions about one namespace do not need.
    pub by_node: Result<BTreeMap<String, Pod>, String>,
    /// What the user has turned out not to have for the whole cluster.
    confined: RefCell<Vec<Resource>>,
    timeout: Duration,
}

/// What the nodes that answered said, and by node why the others did not.
#[derive(Serialize)]
pub struct Listing<T> {
    pub items: Vec<T>,
    pub errors: BTreeMap<String, String>,
}

/// `None` stands for all.
pub type Nodes = Option<BTreeSet<String>>;

impl Routers {
    pub async fn list(client: Client, cluster: &Cluster) -> anyhow::Result<Self> {
        let (namespace, timeout) = (client.default_namespace().to_owned(), cluster.request_timeout);
        let home = &cluster.hostlane_namespace;
        let system = Api::<Pod>::namespaced(client.clone(), checked(home)?);
        let pods =
            tokio::time::timeout(timeout, system.list(&ListParams::default().labels(ROUTER_LABELS))).await;
        let by_node = match pods.context("the API server did not answer")? {
            Err(kube::Error::Api(status)) if status.code == 403 => Err(status.message),
            listed => {
                let mut pods = listed.map_err(plainly).context("listing the routers")?.items;
                // Of a node's old and new router, the later in the list is kept.
                pods.sort_by_key(|pod| pod.metadata.deletion_timestamp.is_none());
                Ok(pods.into_iter().filter_map(|pod| Some((node_of(&pod)?, pod))).collect())
            }
        };
        checked(&namespace)?;
        Ok(Self { client, namespace, system, by_node, confined: RefCell::default(), timeout })
    }

    pub fn are_absent(&self) -> bool {
        self.by_node.as_ref().is_ok_and(BTreeMap::is_empty)
    }

    /// These nodes, or else those that have a router.
    pub fn each(&self, nodes: Nodes) -> anyhow::Result<BTreeSet<String>> {
        match (nodes, &self.by_node) {
            (Some(nodes), _) => Ok(nodes),
            (None, Ok(by_node)) => Ok(by_node.keys().cloned().collect()),
            (None, Err(cause)) => bail!("listing the routers: {cause}"),
        }
    }

    /// That node, or else all, with or without a router. A user who may not list them gets those that have one.
    pub async fn machines(&self, only: Option<String>) -> Nodes {
        if let Some(node) = only {
            return Some([node].into());
        }
        let listed = Api::<Node>::all(self.client.clone())
            .list_metadata(&ListParams::default().labels(MACHINE_LABELS))
            .await;
        let listed = listed
            .map_err(plainly)
            .inspect_err(|error| eprintln!("warning: a node with no router goes unnoticed: {error}"));
        Some(
            listed
                .ok()?
                .iter()
                .map(ResourceExt::name_any)
                .chain(self.each(None).unwrap_or_default())
                .collect(),
        )
    }

    /// The nodes worth asking about these pods, and what to ask them for.
    pub async fn locate(&self, pods: &Pods) -> anyhow::Result<(Nodes, Filter)> {
        if pods.all_namespaces {
            return Ok((pods.node.clone().map(|node| [node].into()), Filter::default()));
        }
        self.locate_in(&self.namespace, pods.pod.as_deref(), pods.node.as_deref()).await
    }

    /// A pod that is named is one of the user's namespace.
    pub async fn locate_in(
        &self,
        namespace: &str,
        pod: Option<&str>,
        node: Option<&str>,
    ) -> anyhow::Result<(Nodes, Filter)> {
        let nodes = match (pod, node) {
            (_, Some(node)) => [node.into()].into(),
            (Some(name), None) => [self.pod(name).await?.1].into(),
            (None, None) => {
                let listed =
                    Api::namespaced(self.client.clone(), namespace).list(&ListParams::default()).await;
                listed.map_err(plainly)?.iter().filter_map(node_of).collect()
            }
        };
        Ok((Some(nodes), Filter { namespace: Some(namespace.into()), name: pod.map(Into::into) }))
    }

    /// A pod in the user's namespace that hostlane can know of, and its node.
    pub async fn pod(&self, name: &str) -> anyhow::Result<(Pod, String)> {
        let pod = self.pods().get_opt(checked(name)?).await.map_err(plainly)?;
        let pod = pod.with_context(|| format!("namespace {} has no pod {name}", self.namespace))?;
        let on_host = pod.spec.as_ref().is_some_and(|spec| spec.host_network == Some(true));
        ensure!(!on_host, "pod {name} uses its node's network, so hostlane plays no part in its connections");
        let node = node_of(&pod).with_context(|| format!("pod {name} is not scheduled yet"))?;
        Ok((pod, node))
    }

    fn pods(&self) -> Api<Pod> {
        Api::namespaced(self.client.clone(), &self.namespace)
    }

    pub async fn ask_each<T: DeserializeOwned>(
        &self,
        nodes: Nodes,
        question: &Question,
    ) -> anyhow::Result<Listing<T>> {
        let nodes = self.each(nodes)?;
        let ask = async |node: String| (self.ask::<Vec<T>>(&node, question).await, node);
        let mut answers = stream::iter(nodes).map(ask).buffered(CONCURRENT_QUESTIONS);
        let mut listing = Listing { items: Vec::new(), errors: BTreeMap::new() };
        while let Some((answer, node)) = answers.next().await {
            match answer {
                Ok(items) => listing.items.extend(items),
                Err(error) => drop(listing.errors.insert(node, format!("{error:#}"))),
            }
        }
        Ok(listing)
    }

    pub async fn ask<T: DeserializeOwned>(&self, node: &str, question: &Question) -> anyhow::Result<T> {
        let answer = self.put(node, question).await?;
        serde_json::from_str(&answer).context("its router's answer is not of this CLI's version")
    }
}

pub fn node_of(pod: &Pod) -> Option<String> {
    pod.spec.as_ref()?.node_name.clone()
}

/// Names become parts of URLs.
pub fn checked(name: &str) -> anyhow::Result<&str> {
    let fits = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    let valid = name.starts_with(fits) && name.chars().all(|c| fits(c) || c == '-' || c == '.');
    ensure!(valid, "{name:?} is not a Kubernetes name");
    Ok(name)
}

/// The API server's own sentence, without the structure around it.
pub fn plainly(error: kube::Error) -> anyhow::Error {
    match error {
        kube::Error::Api(status) => anyhow::anyhow!("{}", status.message),
        other => anyhow::anyhow!("{other}"),
    }
}
