//! Keeps the APIService that has the API server pass the CLI's questions on.
//!
//! While an APIService does not answer, no namespace can finish its deletion. So where the API server cannot reach
//! a healthy controller, as behind some clouds' firewalls, the APIService is withdrawn.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use hostlane_model::report::API;
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::ConfigMap;
use k8s_openapi::api::rbac::v1::ClusterRole;
use k8s_openapi::kube_aggregator::pkg::apis::apiregistration::v1::APIService;
use kube::api::{DeleteParams, Patch, PatchParams};
use kube::{Api, Client, Resource};
use serde_json::json;
use tokio::sync::watch;

use crate::authority::secret::Held;
use crate::hub::SharedHub;
use crate::release::CONTROLLER;

const NAME: &str = "v1.hostlane.io";
/// It owns the APIService, which so goes with an uninstall or a rollback.
const OWNER: &str = "hostlane-view";
const INTERVAL: Duration = Duration::from_secs(3);
const PATIENCE: Duration = Duration::from_secs(60);
const RETRY_PAUSE: Duration = Duration::from_secs(900);

/// Who the API server is when it passes a request on.
#[derive(Debug, PartialEq)]
pub struct FrontProxy {
    pub authority: String,
    /// If there are none, any name will do.
    pub names: Vec<String>,
}

pub struct Registration {
    pub client: Client,
    pub namespace: String,
    pub hub: SharedHub,
    pub authorities: watch::Receiver<Held>,
    pub proxies: watch::Sender<Option<Arc<FrontProxy>>>,
}

#[derive(Default)]
struct Doubts {
    unreachable_since: Option<Instant>,
    withdrawn: Option<Instant>,
}

impl Registration {
    /// Never returns.
    pub async fn keep(self) {
        let (mut doubts, mut last_cause) = (Doubts::default(), None);
        loop {
            let cause = self.reconcile(&mut doubts).await.err().map(|error| format!("{error:#}"));
            if cause.is_some() && cause != last_cause {
                tracing::warn!(cause, "the CLI cannot ask through the API server");
            }
            last_cause = cause;
            tokio::time::sleep(INTERVAL).await;
        }
    }

    async fn reconcile(&self, doubts: &mut Doubts) -> Result<()> {
        let unreachable_since = doubts.unreachable_since.take();
        let proxy = Some(Arc::new(self.front_proxy().await?));
        self.proxies.send_if_modified(|known| std::mem::replace(known, proxy) != *known);
        let authority = self.authorities.borrow().clone().filter(|_| self.hub.lock().readiness().is_ok());
        let Some(bundle) = authority.map(|it| ByteString(it.bundle().into())) else { return Ok(()) };
        let services = Api::<APIService>::all(self.client.clone());
        let Some(present) = services.get_opt(NAME).await? else {
            // Another replica has withdrawn it.
            if unreachable_since.is_some_and(|since| since.elapsed() > PATIENCE / 2) {
                doubts.withdrawn = Some(Instant::now());
            }
            let is_due = doubts.withdrawn.is_none_or(|at| at.elapsed() > RETRY_PAUSE);
            return if is_due { self.apply(&services, bundle).await } else { Ok(()) };
        };
        if present.spec.and_then(|spec| spec.ca_bundle).as_ref() != Some(&bundle) {
            return self.apply(&services, bundle).await;
        }
        let mut conditions = present.status.and_then(|it| it.conditions).into_iter().flatten();
        let Some(fault) = conditions.find(|it| it.type_ == "Available" && it.status == "False") else {
            return Ok(());
        };
        if doubts.unreachable_since.insert(unreachable_since.unwrap_or_else(Instant::now)).elapsed()
            > PATIENCE
        {
            services.delete(NAME, &DeleteParams::default()).await?;
            anyhow::bail!(
                "the APIService is withdrawn for {RETRY_PAUSE:?}: {}",
                fault.message.unwrap_or_default()
            );
        }
        Ok(())
    }

    async fn front_proxy(&self) -> Result<FrontProxy> {
        let maps = Api::<ConfigMap>::namespaced(self.client.clone(), "kube-system");
        let mut data = maps.get("extension-apiserver-authentication").await?.data.unwrap_or_default();
        let names =
            data.get("requestheader-allowed-names").map(|list| serde_json::from_str(list)).transpose()?;
        let authority = data.remove("requestheader-client-ca-file").context("it has no aggregation layer")?;
        Ok(FrontProxy { authority, names: names.flatten().unwrap_or_default() })
    }

    async fn apply(&self, services: &Api<APIService>, bundle: ByteString) -> Result<()> {
        let owner = Api::<ClusterRole>::all(self.client.clone()).get(OWNER).await?.owner_ref(&());
        let (group, version) = API.split_once('/').unwrap_or_default();
        let service = json!({
            "apiVersion": "apiregistration.k8s.io/v1",
            "kind": "APIService",
            "metadata": {"name": NAME, "labels": {"app.kubernetes.io/name": "hostlane"}, "ownerReferences": [owner]},
            "spec": {
                "group": group,
                "version": version,
                "groupPriorityMinimum": 100,
                "versionPriority": 100,
                "service": {"namespace": self.namespace, "name": CONTROLLER, "port": 443},
                "caBundle": bundle,
            },
        });
        services.patch(NAME, &PatchParams::apply(CONTROLLER).force(), &Patch::Apply(service)).await?;
        Ok(())
    }
}
