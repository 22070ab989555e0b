//! The authority's Secret, and the ConfigMap from which routers learn its certificate.
//!
//! Whichever replica starts first makes them. From then on every replica follows the Secret, and puts back
//! what it holds if either object is deleted or damaged.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::{ConfigMap, Secret, ServiceAccount};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::api::{DeleteParams, Patch, PatchParams, Preconditions};
use kube::{Api, Client, Resource};
use tokio::sync::watch;

use super::Authority;
use crate::release;

/// The name of both objects.
const NAME: &str = "hostlane-ca";
const CERTIFICATE_KEY: &str = "ca.crt";
const PRIVATE_KEY: &str = "ca.key";

const CHECK_INTERVAL: Duration = Duration::from_secs(3);
const RETRY_PAUSE: Duration = Duration::from_secs(1);
/// How long a new replica leaves a lost Secret for an older one to restore, before it starts afresh.
const RESTORE_TIMEOUT: Duration = Duration::from_secs(10);

pub type Held = Option<Arc<Authority>>;

/// Never returns.
pub async fn keep(client: Client, namespace: String, held: watch::Sender<Held>) {
    let mut store = Store {
        accounts: Api::namespaced(client.clone(), &namespace),
        secrets: Api::namespaced(client.clone(), &namespace),
        maps: Api::namespaced(client, &namespace),
        missed_since: None,
    };
    loop {
        let own = held.borrow().clone();
        match store.reconcile(own.as_deref()).await {
            Ok(stored) if own.is_none_or(|own| own.certificate != stored.certificate) => {
                tracing::info!("loaded the certificate authority");
                held.send_replace(Some(Arc::new(stored)));
            }
            Ok(_) => tokio::time::sleep(CHECK_INTERVAL).await,
            Err(error) => {
                tracing::warn!(cause = format!("{error:#}"), "cannot keep {namespace}/{NAME}; retrying");
                tokio::time::sleep(RETRY_PAUSE).await;
            }
        }
    }
}

struct Store {
    accounts: Api<ServiceAccount>,
    secrets: Api<Secret>,
    maps: Api<ConfigMap>,
    missed_since: Option<Instant>,
}

impl Store {
    /// Returns the authority that both objects then hold.
    async fn reconcile(&mut self, own: Option<&Authority>) -> anyhow::Result<Authority> {
        let (secret, map) = (self.secrets.get_opt(NAME).await?, self.maps.get_opt(NAME).await?);
        let stored = match (secret.as_ref().and_then(read), own) {
            (Some(stored), _) => stored,
            (None, Some(own)) => {
                tracing::warn!("the Secret {NAME} was deleted or damaged; restoring it");
                self.store(own, secret).await?
            }
            (None, None) => {
                let waited = self.missed_since.get_or_insert_with(Instant::now).elapsed();
                ensure!(
                    map.is_none() || waited > RESTORE_TIMEOUT,
                    "another replica may yet restore the Secret"
                );
                self.store(&Authority::generate()?, secret).await?
            }
        };
        if map.and_then(|map| map.data?.remove(CERTIFICATE_KEY)).as_ref() != Some(&stored.certificate) {
            let data = Some([(CERTIFICATE_KEY.into(), stored.certificate.clone())].into());
            let map = ConfigMap { metadata: self.metadata().await?, data, ..ConfigMap::default() };
            self.maps.patch(NAME, &apply(), &Patch::Apply(map)).await.context("writing the ConfigMap")?;
        }
        Ok(stored)
    }

    /// The Secret is immutable, so of two replicas that write different ones, only the first succeeds.
    async fn store(&self, authority: &Authority, damaged: Option<Secret>) -> anyhow::Result<Authority> {
        if let Some(damaged) = damaged {
            let only_that = Preconditions { uid: damaged.metadata.uid, resource_version: None };
            self.secrets.delete(NAME, &DeleteParams::default().preconditions(only_that)).await?;
        }
        let key = authority.issuer.key().serialize_pem();
        let data = [(CERTIFICATE_KEY, authority.certificate.clone()), (PRIVATE_KEY, key)];
        let data = Some(data.map(|(key, pem)| (key.into(), ByteString(pem.into()))).into());
        let secret =
            Secret { metadata: self.metadata().await?, data, immutable: Some(true), ..Secret::default() };
        let stored = self.secrets.patch(NAME, &apply(), &Patch::Apply(secret)).await;
        read(&stored.context("writing the Secret")?).context("the Secret does not hold what was written")
    }

    /// The account owns both objects, so that they go when it does.
    async fn metadata(&self) -> anyhow::Result<ObjectMeta> {
        let account = self.accounts.get(release::CONTROLLER).await;
        let owner = account.context("reading the controller's ServiceAccount")?.owner_ref(&());
        Ok(ObjectMeta {
            name: Some(NAME.into()),
            labels: Some([("app.kubernetes.io/name".into(), "hostlane".into())].into()),
            owner_references: Some(owner.into_iter().collect()),
            ..ObjectMeta::default()
        })
    }
}

/// Unlike a plain create, an apply names its object, so RBAC can limit it to that name.
fn apply() -> PatchParams {
    PatchParams::apply(release::CONTROLLER).force()
}

fn read(secret: &Secret) -> Option<Authority> {
    let pem = |key| str::from_utf8(&secret.data.as_ref()?.get(key)?.0).ok();
    Authority::from_pem(pem(CERTIFICATE_KEY)?, pem(PRIVATE_KEY)?)
}
