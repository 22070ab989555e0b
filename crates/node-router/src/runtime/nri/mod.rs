//! The NRI plugin, through which the container runtime lets the router add the shim and RDMA devices to containers.

pub mod framing;
pub mod plugin;

pub mod api {
    include!(concat!(env!("OUT_DIR"), "/nri.rs"));
}

use std::convert::Infallible;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use hostlane_kernel::host;
use hostlane_model::paths::Paths;
use hostlane_model::reason::Reason;
use hostlane_model::sandbox::Sandbox;
use prost::Message;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::sync::watch;
use tokio::time::timeout;

use self::framing::{Decoder, Frame};
use super::adoption::{Adoption, wait};
use crate::lane::Running;
use crate::snapshot::{Snapshot, Snapshots};
use crate::{platform, rdma};

const PLUGIN_NAME: &str = "hostlane";
/// Late, so that the plugin sees what others have put in `LD_PRELOAD`.
const PLUGIN_INDEX: &str = "90";
/// Short, because a container that is created meanwhile goes without the shim.
const RECONNECT_DELAY: Duration = Duration::from_millis(250);
/// How long it waits to hear from the controller which pods are stopping.
const VIEW_TIMEOUT: Duration = Duration::from_secs(2);

/// What the plugin asks of the router. The runtime waits on each call.
pub trait Injector: Send + Sync + 'static {
    /// `None` leaves this sandbox's containers alone.
    fn injection(&self, sandbox_container_id: &str) -> Option<Injection>;
    /// Called for each container as it is created, and for each running one on connecting.
    fn observed(&self, sandbox_container_id: &str, container_name: &str, injected: bool);
    fn rdma(&self, _sandbox_container_id: &str) -> Option<rdma::Access> {
        None
    }
    /// `None` where the CNI plugin tells of sandboxes.
    fn adoption(&self) -> Option<&Adoption> {
        None
    }
}

pub struct Injection {
    /// The pod's own, to mount.
    pub directory: PathBuf,
    /// Whether the container's command starts through the launcher.
    pub launcher: bool,
}

#[derive(Clone)]
pub struct LaneInjector {
    pub lane: Option<Running>,
    pub adoption: Option<Adoption>,
    pub snapshots: Snapshots,
    pub rdma: rdma::Status,
}

impl Injector for LaneInjector {
    fn injection(&self, sandbox_container_id: &str) -> Option<Injection> {
        // The loader would complain of the shim in every program.
        if platform::selinux(host::ROOT.as_ref()).is_some() {
            return None;
        }
        let snapshot = self.snapshots.borrow().clone();
        let sandbox = sandbox_of(&snapshot, sandbox_container_id)?;
        let pod = snapshot.pod_of(sandbox);
        // A drained pod is to come back.
        if pod.and_then(|pod| pod.ineligible).is_some_and(|reason| reason != Reason::Drained) {
            return None;
        }
        if let Some(Err(error)) = pod.and(self.adoption.as_ref()).map(|it| it.stage(sandbox)) {
            tracing::warn!(cause = format!("{error:#}"), "a container goes without the shim");
            return None;
        }
        let others_have_it = self.lane.as_ref().is_some_and(|lane| wait(lane.prepare(sandbox.id())));
        let (directory, launcher) =
            (Paths::default().staged(sandbox.id()), pod.is_some_and(|pod| pod.seccomp));
        // Until the controller is heard from, a restarted container gets what the others have.
        (pod.is_some() || others_have_it).then_some(Injection { directory, launcher })
    }

    fn observed(&self, sandbox_container_id: &str, container_name: &str, injected: bool) {
        if let Some((sandbox, lane)) =
            sandbox_of(&self.snapshots.borrow(), sandbox_container_id).zip(self.lane.as_ref())
        {
            lane.note_container(sandbox.id(), container_name.into(), injected);
        }
    }

    fn rdma(&self, sandbox_container_id: &str) -> Option<rdma::Access> {
        self.rdma.access(sandbox_of(&self.snapshots.borrow(), sandbox_container_id)?.id())
    }

    fn adoption(&self) -> Option<&Adoption> {
        self.adoption.as_ref()
    }
}

fn sandbox_of<'a>(snapshot: &'a Snapshot, container_id: &str) -> Option<&'a Sandbox> {
    snapshot.sandboxes.values().map(|sandbox| &**sandbox).find(|sandbox| sandbox.container_id == container_id)
}

/// A pod that must end before the plugin registers. containerd makes a new plugin wait for every container
/// that is stopping, and holds up all of the node's other containers meanwhile (containerd#14083).
pub fn awaited_pod(snapshot: &Snapshot) -> Option<String> {
    let has_sandbox = |uid| snapshot.sandboxes.values().flat_map(|it| &it.pod).any(|pod| pod.uid == uid);
    // An add-on hears of most sandboxes only once it has registered.
    let mut pods = snapshot.view.pods.iter();
    pods.find(|(uid, pod)| pod.stopping && (snapshot.is_addon || has_sandbox(uid.as_str())))
        .map(|(_, pod)| pod.full_name())
}

/// Serves the runtime at `socket`, reconnecting for ever. `connected` says whether it offers new containers.
pub async fn run(socket: PathBuf, injector: LaneInjector, connected: watch::Sender<bool>) {
    let (mut snapshots, mut last_error) = (injector.snapshots.clone(), String::new());
    let _ = timeout(VIEW_TIMEOUT, snapshots.wait_for(|snapshot| snapshot.generation.is_some())).await;
    while snapshots.wait_for(|snapshot| awaited_pod(snapshot).is_none()).await.is_ok() {
        let Err(error) = serve(&socket, &injector, &connected).await;
        let error = format!("{error:#}");
        if connected.send_replace(false) || error != last_error {
            tracing::warn!(error, "no NRI connection: new containers will use the overlay");
        }
        last_error = error;
        tokio::time::sleep(RECONNECT_DELAY).await;
    }
}

async fn serve(
    socket: &Path,
    injector: &dyn Injector,
    connected: &watch::Sender<bool>,
) -> anyhow::Result<Infallible> {
    let mut stream =
        UnixStream::connect(socket).await.with_context(|| format!("connecting to {}", socket.display()))?;
    stream.write_all(&registration().encode()).await.context("registering")?;

    let (mut decoder, mut buffer) = (Decoder::default(), vec![0; 16 << 10]);
    loop {
        let length = stream.read(&mut buffer).await.context("reading from the runtime")?;
        ensure!(length > 0, "the runtime closed the connection");
        for frame in decoder.feed(&buffer[..length])? {
            match (frame.channel, frame.kind) {
                (framing::RUNTIME_CHANNEL, framing::RESPONSE) => check_registration(&frame)?,
                (framing::PLUGIN_CHANNEL, framing::REQUEST) => {
                    let request = api::Request::decode(&*frame.payload).context("decoding a request")?;
                    let answer = plugin::answer(injector, &request.method, &request.payload);
                    let payload = api::Response { status: None, payload: answer.payload }.encode_to_vec();
                    let response = Frame { kind: framing::RESPONSE, payload, ..frame };
                    stream.write_all(&response.encode()).await.context("answering the runtime")?;
                    if answer.synchronized {
                        connected.send_replace(true);
                        tracing::info!("registered with the container runtime");
                    }
                }
                _ => {}
            }
        }
    }
}

fn registration() -> Frame {
    let plugin =
        api::RegisterPluginRequest { plugin_name: PLUGIN_NAME.into(), plugin_index: PLUGIN_INDEX.into() };
    let request = api::Request {
        service: "nri.pkg.api.v1alpha1.Runtime".into(),
        method: "RegisterPlugin".into(),
        payload: plugin.encode_to_vec(),
    };
    Frame {
        channel: framing::RUNTIME_CHANNEL,
        call: 1,
        kind: framing::REQUEST,
        payload: request.encode_to_vec(),
    }
}

fn check_registration(response: &Frame) -> anyhow::Result<()> {
    match api::Response::decode(&*response.payload).context("decoding the runtime's answer")?.status {
        Some(status) if status.code != 0 => bail!("the runtime refused the plugin: {}", status.message),
        _ => Ok(()),
    }
}
