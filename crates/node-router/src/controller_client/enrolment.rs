//! Obtains and renews the node's certificate.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, ensure};
use hostlane_api::controller::EnrolRequest;
use hostlane_api::tls::{self, Credentials};
use rcgen::{KeyPair, PublicKeyData};
use serde::{Deserialize, Serialize};

use super::{CALL_TIMEOUT, Retry, Shared, connect, replace_if_changed};
use crate::config::Config;
use crate::install;

/// Half of a certificate's life, so that a long outage of the API server passes unnoticed.
const RENEW_WITHIN: Duration = Duration::from_secs(12 * 3600);
/// How soon a replaced authority is noticed, once the kubelet has updated its file.
const RECHECK_INTERVAL: Duration = Duration::from_secs(5);

/// What a restarted router finds, so that it needs no API server.
#[derive(Serialize, Deserialize)]
struct Cached {
    version: u32,
    authority: String,
    certificate: String,
    key: String,
}

const CACHE_VERSION: u32 = 1;

pub(super) async fn keep_enrolled(shared: Arc<Shared>, config: Config, cache: PathBuf) {
    let mut held = load(&cache);
    let mut retry = Retry::default();
    loop {
        match refresh(&shared, &config, &cache, &mut held).await {
            Ok(()) => {
                retry = Retry::default();
                tokio::time::sleep(RECHECK_INTERVAL).await;
            }
            Err(error) => retry.after("enrol", error).await,
        }
    }
}

async fn refresh(
    shared: &Shared,
    config: &Config,
    cache: &Path,
    held: &mut Option<Arc<Credentials>>,
) -> anyhow::Result<()> {
    let authority = read(&config.ca_file)?;
    if let Some(left) = held.as_ref().and_then(|held| life_left(held, &authority, &config.node_name)) {
        replace_if_changed(&shared.credentials, held.clone());
        if left > RENEW_WITHIN {
            return Ok(());
        }
    }
    let fresh = enrol(shared, config, authority).await?;
    if let Err(error) = store(cache, &fresh) {
        tracing::warn!(
            error = format!("{error:#}"),
            "could not cache the node's certificate; a restart will need the API server"
        );
    }
    tracing::info!("enrolled with the controller");
    *held = Some(Arc::new(fresh));
    replace_if_changed(&shared.credentials, held.clone());
    Ok(())
}

fn life_left(credentials: &Credentials, authority: &str, node_name: &str) -> Option<Duration> {
    let (node, expiry) = credentials.subject()?;
    let ours = node == node_name && credentials.authority == authority;
    expiry.duration_since(SystemTime::now()).ok().filter(|_| ours)
}

async fn enrol(shared: &Shared, config: &Config, authority: String) -> anyhow::Result<Credentials> {
    let key = KeyPair::generate()?;
    let enrolment = EnrolRequest {
        token: read(&config.token_file)?.trim().into(),
        public_key: key.subject_public_key_info(),
    };
    let mut client = connect(shared.next_address(), tls::enrolment_config(&authority)).await?;
    let certificate = tokio::time::timeout(CALL_TIMEOUT, client.enrol(enrolment)).await??.into_inner().pem;
    let credentials = Credentials { authority, certificate, key: key.serialize_pem() };
    let (node, _) = credentials.subject().context("the controller's certificate names no node")?;
    ensure!(node == config.node_name, "the token is for node {node}, but this is {}", config.node_name);
    Ok(credentials)
}

fn read(path: &Path) -> anyhow::Result<String> {
    fs::read_to_string(path).with_context(|| format!("reading {}", path.display()))
}

fn load(cache: &Path) -> Option<Arc<Credentials>> {
    let Cached { version, authority, certificate, key } =
        serde_json::from_slice(&fs::read(cache).ok()?).ok()?;
    (version == CACHE_VERSION && KeyPair::from_pem(&key).is_ok())
        .then(|| Arc::new(Credentials { authority, certificate, key }))
}

fn store(cache: &Path, credentials: &Credentials) -> anyhow::Result<()> {
    let Credentials { authority, certificate, key } = credentials.clone();
    let json = serde_json::to_vec(&Cached { version: CACHE_VERSION, authority, certificate, key })?;
    install::place(cache, &json, 0o600)
}
