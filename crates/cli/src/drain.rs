//! `drain` and `undrain`. An annotation keeps new connections off the lane, and routers close the old ones in rounds.

use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use hostlane_model::report::{DRAINED, Draining, Question};
use k8s_openapi::api::core::v1::{Namespace, Node, Pod};
use kube::Api;
use kube::api::{ApiResource, DynamicObject, Patch, PatchParams};
use serde_json::json;

use crate::routers::{Routers, checked, plainly};

const ROUND: Duration = Duration::from_secs(1);
/// For the routers to hear of the annotation.
const PATIENT_ROUNDS: u32 = 30;

#[derive(Clone)]
pub enum Subject {
    Pod(String),
    Namespace(String),
    Node(String),
}

impl FromStr for Subject {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        let (kind, name) = text.split_once('/').unwrap_or_default();
        let subject = match kind {
            "po" | "pod" | "pods" => Self::Pod,
            "ns" | "namespace" | "namespaces" => Self::Namespace,
            "no" | "node" | "nodes" => Self::Node,
            _ => bail!("expected pod/NAME, namespace/NAME or node/NAME"),
        };
        Ok(subject(checked(name)?.into()))
    }
}

pub async fn mark(routers: &Routers, subject: &Subject, is_drained: bool) -> anyhow::Result<()> {
    let client = routers.client.clone();
    let (objects, name): (Api<DynamicObject>, _) = match subject {
        Subject::Pod(name) => {
            (Api::namespaced_with(client, &routers.namespace, &ApiResource::erase::<Pod>(&())), name)
        }
        Subject::Namespace(name) => (Api::all_with(client, &ApiResource::erase::<Namespace>(&())), name),
        Subject::Node(name) => (Api::all_with(client, &ApiResource::erase::<Node>(&())), name),
    };
    let patch = Patch::Merge(json!({"metadata": {"annotations": {DRAINED: is_drained.then_some("true")}}}));
    objects.patch(name, &PatchParams::default(), &patch).await.map(drop).map_err(plainly)
}

pub async fn drain(routers: &Routers, subject: &Subject, rate: u32) -> anyhow::Result<()> {
    let (nodes, pods) = match subject {
        Subject::Pod(name) => routers.locate_in(&routers.namespace, Some(name), None).await?,
        Subject::Namespace(name) => routers.locate_in(name, None, None).await?,
        Subject::Node(name) => (Some([name.clone()].into()), Default::default()),
    };
    mark(routers, subject, true).await?;
    let question = Question::Drain { pods, most: rate as usize };
    for round in 0.. {
        let listing = routers.ask_each::<Draining>(nodes.clone(), &question).await?;
        if let Some((node, cause)) = listing.errors.first_key_value() {
            return Err(anyhow::anyhow!("node {node}: {cause}"))
                .context("the drain is not complete; run it again");
        }
        let (open, waiting) = (
            listing.items.iter().map(|it| it.open).sum::<usize>(),
            listing.items.iter().find(|it| !it.drained),
        );
        match waiting {
            None if open == 0 => break,
            None => eprintln!("{open} lane connection(s) left"),
            Some(Draining { namespace, pod, .. }) => {
                ensure!(
                    round < PATIENT_ROUNDS,
                    "the router of {namespace}/{pod} does not hear of the drain; see `status`"
                );
            }
        }
        tokio::time::sleep(ROUND).await;
    }
    Ok(())
}
