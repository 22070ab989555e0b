//! The NRI plugin, through which the container runtime lets the router add the shim to containers.

pub mod framing;
pub mod plugin;

pub mod api {
    include!(concat!(env!("OUT_DIR"), "/nri.rs"));
}

use std::convert::Infallible;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use hostlane_model::view::LocalPod;
use prost::Message;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

use self::framing::{Decoder, Frame};
use crate::state::{SharedState, State};

const PLUGIN_NAME: &str = "hostlane";
/// Late, so that the plugin sees what others have put in `LD_PRELOAD`.
const PLUGIN_INDEX: &str = "90";
/// Short, because a container that is created meanwhile goes without the shim.
const RECONNECT_DELAY: Duration = Duration::from_millis(250);
/// How long it waits to hear from the controller which pods are stopping.
const VIEW_PATIENCE: Duration = Duration::from_secs(2);

/// What the plugin asks of the router. The runtime waits on each call, so each answers from memory.
pub trait Injector: Send + Sync + 'static {
    /// `None` leaves this sandbox's containers alone.
    fn injection(&self, sandbox_container_id: &str) -> Option<Injection>;
    /// Called for each container as it is created, and for each running one on connecting.
    fn observed(&self, sandbox_container_id: &str, container_name: &str, injected: bool);
}

pub struct Injection {
    /// The pod's own, to mount.
    pub directory: PathBuf,
    /// Whether the container's command starts through the launcher.
    pub launcher: bool,
}

/// A handle on the running plugin.
#[derive(Clone, Debug, Default)]
pub struct Nri {
    connected: Arc<AtomicBool>,
}

impl Nri {
    /// Whether new containers are being offered to the plugin.
    pub fn connected(&self) -> bool {
        self.connected.load(Ordering::Relaxed)
    }
}

/// A pod that must end before the plugin registers. containerd makes a new plugin wait for every container
/// that is stopping, and holds up all of the node's other containers meanwhile (containerd#14083).
pub fn awaited_pod(state: &State) -> Option<String> {
    let pods = state.sandboxes.values().filter_map(|sandbox| state.pod_of(sandbox));
    pods.filter(|pod| pod.stopping).map(LocalPod::full_name).next()
}

/// Serves the runtime at `socket` on a task of its own, reconnecting for ever.
pub fn start(socket: PathBuf, injector: Arc<dyn Injector>, state: SharedState) -> Nri {
    let nri = Nri::default();
    let connected = nri.connected.clone();
    tokio::spawn(async move {
        let (started, mut last_error) = (Instant::now(), String::new());
        let must_wait = |state: &State| {
            awaited_pod(state).is_some() || state.generation.is_none() && started.elapsed() < VIEW_PATIENCE
        };
        loop {
            while must_wait(&state.read()) {
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
            let Err(error) = serve(&socket, &*injector, &connected).await;
            let error = format!("{error:#}");
            if connected.swap(false, Ordering::Relaxed) || error != last_error {
                tracing::warn!(error, "no NRI connection: new containers will use the overlay");
            }
            last_error = error;
            tokio::time::sleep(RECONNECT_DELAY).await;
        }
    });
    nri
}

async fn serve(socket: &Path, injector: &dyn Injector, connected: &AtomicBool) -> anyhow::Result<Infallible> {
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
                        connected.store(true, Ordering::Relaxed);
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
