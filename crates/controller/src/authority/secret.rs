//! The authority's Secret, and the ConfigMap from which routers learn its certificate.
//!
//! Whichever replica starts first makes them. From then on every replica follows the Secret, and puts back
//! what it holds if either object is deleted or damaged.
//!
//! An authority that the operator supplies takes over in three steps: it is trusted, then it signs, and then its
//! predecessor is trusted no more. Each step lasts long enough for the kubelets to update the routers' ConfigMap.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use clap::Args;
use hostlane_api::tls;
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::{ConfigMap, Secret, ServiceAccount};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use k8s_openapi::jiff::Timestamp;
use kube::api::{DeleteParams, Patch, PatchParams, Preconditions};
use kube::{Api, Client, Resource};
use tokio::sync::watch;

use super::Authority;
use crate::release;

/// The name of both objects.
const NAME: &str = "hostlane-ca";
const CERTIFICATE_KEY: &str = "ca.crt";
const PRIVATE_KEY: &str = "ca.key";
const PREDECESSOR_KEY: &str = "previous.crt";

const CHECK_INTERVAL: Duration = Duration::from_secs(3);
const RETRY_PAUSE: Duration = Duration::from_secs(1);
/// How long a new replica leaves a lost Secret for an older one to restore, before it starts afresh.
const RESTORE_TIMEOUT: Duration = Duration::from_secs(10);

pub type Held = Option<Arc<Authority>>;

#[derive(Args)]
#[group(id = "authority")]
pub struct Options {
    /// A TLS Secret with the authority that is to sign the routers' certificates.
    #[arg(long)]
    authority_secret: Option<String>,

    /// How long each step of a rotation lasts.
    #[arg(long, default_value_t = 300)]
    authority_step_seconds: u32,
}

/// Never returns.
pub async fn keep(client: Client, namespace: String, options: Options, held: watch::Sender<Held>) {
    let mut store = Store {
        accounts: Api::namespaced(client.clone(), &namespace),
        secrets: Api::namespaced(client.clone(), &namespace),
        maps: Api::namespaced(client, &namespace),
        missed_since: None,
        options,
        published: Instant::now(),
        refusal: None,
    };
    loop {
        let own = held.borrow().clone();
        match store.reconcile(own.as_deref()).await {
            Ok(stored) if own.is_none_or(|own| own.bundle() != stored.bundle()) => {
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
    options: Options,
    /// Since when the ConfigMap and this replica have agreed.
    published: Instant,
    /// Why the supplied authority cannot be used.
    refusal: Option<String>,
}

impl Store {
    /// Returns the authority that both objects then hold.
    async fn reconcile(&mut self, own: Option<&Authority>) -> anyhow::Result<Authority> {
        let (secret, map) = (self.secrets.get_opt(NAME).await?, self.maps.get_opt(NAME).await?);
        let (supplied, step) = (self.supplied().await, self.options.authority_step_seconds);
        let secret = match (secret, own) {
            (Some(secret), _) if read(&secret).is_some() => secret,
            (damaged, Some(own)) => {
                tracing::warn!("the Secret {NAME} was deleted or damaged; restoring it");
                self.store(own, None, damaged).await?
            }
            (damaged, None) => {
                let waited = self.missed_since.get_or_insert_with(Instant::now).elapsed();
                ensure!(
                    map.is_none() || waited > RESTORE_TIMEOUT,
                    "another replica may yet restore the Secret"
                );
                self.store(supplied.as_ref().unwrap_or(&Authority::generate()?), None, damaged).await?
            }
        };
        let mut stored = read(&secret).context("the Secret does not hold what was written")?;
        let successor = supplied.filter(|it| it.certificate != stored.certificate);
        let age = secret
            .metadata
            .creation_timestamp
            .as_ref()
            .map(|it| Timestamp::now().as_second() - it.0.as_second());
        let predecessor = text(&secret, PREDECESSOR_KEY).filter(|_| age <= Some(step.into()));
        stored.also_trusted =
            predecessor.into_iter().chain(successor.as_ref().map(Authority::certificate)).collect();

        let bundle = stored.bundle();
        let is_published = map.and_then(|map| map.data?.remove(CERTIFICATE_KEY)).as_ref() == Some(&bundle);
        if !is_published || own.is_none_or(|own| own.bundle() != bundle) {
            self.published = Instant::now();
        }
        if !is_published {
            let data = Some([(CERTIFICATE_KEY.into(), bundle)].into());
            let map = ConfigMap { metadata: self.metadata().await?, data, ..ConfigMap::default() };
            self.maps.patch(NAME, &apply(), &Patch::Apply(map)).await.context("writing the ConfigMap")?;
        }
        if let Some(successor) = successor.filter(|_| self.published.elapsed().as_secs() >= step.into()) {
            tracing::info!("the supplied authority signs from now on");
            self.store(&successor, Some(&stored.certificate), Some(secret)).await?;
        }
        Ok(stored)
    }

    /// One that cannot be used changes nothing.
    async fn supplied(&mut self) -> Option<Authority> {
        let name = self.options.authority_secret.as_ref()?;
        let outcome = self.secrets.get(name).await.map_err(anyhow::Error::from).and_then(|secret| {
            let pem = |key| text(&secret, key).with_context(|| format!("it has no {key}"));
            ensure!(
                tls::is_authority(pem("tls.crt")?),
                "its tls.crt is not an authority's, or is out of date"
            );
            Authority::from_pem(pem("tls.crt")?, pem("tls.key")?)
                .context("its tls.key is not that certificate's, in PKCS #8")
        });
        let refusal = outcome.as_ref().err().map(ToString::to_string);
        if refusal.is_some() && refusal != self.refusal {
            tracing::error!(
                cause = refusal,
                "the Secret {name} cannot be the authority, so the present one stays"
            );
        }
        self.refusal = refusal;
        outcome.ok()
    }

    /// The Secret is immutable, so of two replicas that write different ones, only the first succeeds.
    async fn store(
        &self,
        authority: &Authority,
        predecessor: Option<&str>,
        replaced: Option<Secret>,
    ) -> anyhow::Result<Secret> {
        let key = authority.issuer.key().serialize_pem();
        let data = [(CERTIFICATE_KEY, &*authority.certificate), (PRIVATE_KEY, &key)];
        let data = data.into_iter().chain(predecessor.map(|pem| (PREDECESSOR_KEY, pem)));
        let data = Some(data.map(|(key, pem)| (key.into(), ByteString(pem.into()))).collect());
        let secret =
            Secret { metadata: self.metadata().await?, data, immutable: Some(true), ..Secret::default() };
        if let Some(replaced) = replaced {
            let only_that = Preconditions { uid: replaced.metadata.uid, resource_version: None };
            self.secrets.delete(NAME, &DeleteParams::default().preconditions(only_that)).await?;
        }
        self.secrets.patch(NAME, &apply(), &Patch::Apply(secret)).await.context("writing the Secret")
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
    Authority::from_pem(text(secret, CERTIFICATE_KEY)?, text(secret, PRIVATE_KEY)?)
}

fn text<'a>(secret: &'a Secret, key: &str) -> Option<&'a str> {
    str::from_utf8(&secret.data.as_ref()?.get(key)?.0).ok()
}
