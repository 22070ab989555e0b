//! The address records, which the CNI plugin writes, and the router reads and rebuilds.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use hostlane_kernel::{host, netns};
use hostlane_model::address::PodIp;
use hostlane_model::paths::Paths;
use hostlane_model::sandbox::{NETWORK, PodRef, Sandbox};
use ipnet::IpNet;
use serde::Deserialize;

use crate::install;

const BOOT_ID: &str = "/proc/sys/kernel/random/boot_id";
/// Where libcni keeps the result of every ADD for the container runtime. It outlasts an uninstall.
const RUNTIME_CACHE: &str = "/var/lib/cni/results";

pub fn read(path: &Path) -> anyhow::Result<Sandbox> {
    let parse = || {
        let sandbox: Sandbox = serde_json::from_slice(&fs::read(path)?)?;
        ensure!(sandbox.version == Sandbox::VERSION, "its version is {}", sandbox.version);
        Ok(sandbox)
    };
    parse().with_context(|| format!("reading the address record {}", path.display()))
}

/// The sandboxes that exist now. Those whose records are damaged or gone come from the runtime's cache.
pub fn recover(paths: &Paths) -> Vec<Sandbox> {
    let boot_id = boot_id();
    let exists = |sandbox: &Sandbox| {
        boot_id.as_ref().is_none_or(|id| *id == sandbox.boot_id) && netns::open(&sandbox.netns).is_ok()
    };
    let records = files(paths.records()).filter(|path| path.extension().is_some_and(|it| it == "json"));
    let records =
        records.filter_map(|path| read(&path).inspect_err(|error| tracing::warn!("{error:#}")).ok());
    let mut sandboxes: Vec<_> = records.filter(exists).collect();

    let cached = files(host::on_node(RUNTIME_CACHE)).filter_map(|path| {
        serde_json::from_slice::<Attachment>(&fs::read(path).ok()?).ok()?.into_sandbox(boot_id.clone()?)
    });
    for mut sandbox in cached.filter(exists) {
        if sandboxes.iter().all(|known| known.id() != sandbox.id()) {
            sandbox.addresses.retain(|own| sandboxes.iter().all(|known| !known.addresses.contains(own)));
            if let Err(error) = restore(paths, &sandbox) {
                tracing::error!("{error:#}");
            }
            sandboxes.push(sandbox);
        }
    }
    sandboxes
}

pub fn boot_id() -> Option<String> {
    fs::read_to_string(host::on_node(BOOT_ID)).ok().map(|id| id.trim().to_owned())
}

pub fn write(paths: &Paths, sandbox: &Sandbox) -> anyhow::Result<()> {
    install::place(&paths.record(sandbox.id()), &serde_json::to_vec(sandbox)?, 0o644)
}

pub fn restore(paths: &Paths, sandbox: &Sandbox) -> anyhow::Result<()> {
    write(paths, sandbox)?;
    tracing::warn!(pod = sandbox.pod.as_ref().map(ToString::to_string), "rebuilt an address record");
    Ok(())
}

pub fn files(folder: PathBuf) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

/// One file of the runtime's cache.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Attachment {
    network_name: String,
    container_id: String,
    if_name: String,
    netns: PathBuf,
    #[serde(default)]
    cni_args: Vec<(String, String)>,
    result: AttachmentResult,
}

#[derive(Deserialize)]
struct AttachmentResult {
    ips: Vec<AttachedAddress>,
}

#[derive(Deserialize)]
struct AttachedAddress {
    address: IpNet,
}

impl Attachment {
    fn into_sandbox(self, boot_id: String) -> Option<Sandbox> {
        let argument = |name| Some(self.cni_args.iter().find(|(key, _)| key == name)?.1.clone());
        // A sandbox that is no pod has no policy, so one must not be taken for that by mistake.
        let pod = PodRef {
            namespace: argument("K8S_POD_NAMESPACE")?,
            name: argument("K8S_POD_NAME")?,
            uid: argument("K8S_POD_UID")?,
        };
        (self.network_name == NETWORK).then(|| Sandbox {
            version: Sandbox::VERSION,
            boot_id,
            container_id: self.container_id,
            interface: self.if_name,
            netns: self.netns,
            addresses: self.result.ips.iter().map(|ip| PodIp(ip.address.addr())).collect(),
            pod: Some(pod),
        })
    }
}
