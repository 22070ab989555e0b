//! Finding the routers and asking them. A question is an exec in a router's pod, so RBAC decides who may ask.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use futures::{StreamExt, stream};
use hostlane_model::report::{Filter, Question};
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::api::{AttachParams, ListParams};
use kube::{Api, Client, ResourceExt};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncReadExt};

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
    pub by_node: BTreeMap<String, Pod>,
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
        let mut pods = pods
            .context("the API server did not answer")?
            .map_err(plainly)
            .context("listing the routers")?
            .items;
        // Of a node's old and new router, the later in the list is kept.
        pods.sort_by_key(|pod| pod.metadata.deletion_timestamp.is_none());
        let by_node = pods.into_iter().filter_map(|pod| Some((node_of(&pod)?, pod))).collect();
        checked(&namespace)?;
        Ok(Self { client, namespace, system, by_node, timeout })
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
        Some(listed.ok()?.iter().map(ResourceExt::name_any).chain(self.by_node.keys().cloned()).collect())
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

    pub async fn ask_each<T: DeserializeOwned>(&self, nodes: Nodes, question: &Question) -> Listing<T> {
        let nodes = nodes.unwrap_or_else(|| self.by_node.keys().cloned().collect());
        let ask = async |node: String| (self.ask::<Vec<T>>(&node, question).await, node);
        let mut answers = stream::iter(nodes).map(ask).buffered(CONCURRENT_QUESTIONS);
        let mut listing = Listing { items: Vec::new(), errors: BTreeMap::new() };
        while let Some((answer, node)) = answers.next().await {
            match answer {
                Ok(items) => listing.items.extend(items),
                Err(error) => drop(listing.errors.insert(node, format!("{error:#}"))),
            }
        }
        listing
    }

    pub async fn ask<T: DeserializeOwned>(&self, node: &str, question: &Question) -> anyhow::Result<T> {
        let answer = self.run(node, &["inspect", &serde_json::to_string(question)?]).await?;
        serde_json::from_str(&answer).context("its router's answer is not of this CLI's version")
    }

    /// Runs the router's program in its pod.
    pub async fn run(&self, node: &str, arguments: &[&str]) -> anyhow::Result<String> {
        let router = self.by_node.get(node).context("it has no router")?;
        let statuses = router.status.iter().flat_map(|status| status.container_statuses.iter().flatten());
        if let Some(waiting) = statuses.filter_map(|status| status.state.as_ref()?.waiting.as_ref()).next() {
            bail!(
                "its router {} is not running: {}",
                router.name_any(),
                waiting.reason.as_deref().unwrap_or("waiting")
            );
        }
        let answer = tokio::time::timeout(self.timeout, self.exec(&router.name_any(), arguments)).await;
        answer.context("its router did not answer in time")?
    }

    async fn exec(&self, router: &str, arguments: &[&str]) -> anyhow::Result<String> {
        let command = [&["hostlane-router"], arguments].concat();
        let process = self.system.exec(router, command, &AttachParams::default().container("router")).await;
        let mut process = process
            .map_err(plainly)
            .with_context(|| format!("exec in pod {router} (needs get and create on pods/exec)"))?;
        let status = process.take_status();
        let (stdout, stderr) = tokio::try_join!(read(process.stdout()), read(process.stderr()))?;
        match futures::future::OptionFuture::from(status).await.flatten() {
            Some(status) if status.status.as_deref() == Some("Success") => Ok(stdout),
            _ if !stderr.is_empty() => bail!("{}", stderr.trim()),
            status => bail!(
                "{}",
                status.and_then(|status| status.message).unwrap_or("the exec was cut short".into())
            ),
        }
    }
}

async fn read(pipe: Option<impl AsyncRead + Unpin>) -> anyhow::Result<String> {
    let mut text = String::new();
    pipe.context("the exec has no output")?.read_to_string(&mut text).await?;
    Ok(text)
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
