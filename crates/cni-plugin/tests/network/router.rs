//! The router's real overlay, behind as little of its node API as the plugin needs.

use std::fs;
use std::sync::Arc;

use clap::{Args, Command, FromArgMatches};
use hostlane_api::node::node_server::{Node, NodeServer};
use hostlane_api::node::{Answer, Call, Question, Recorded, Registered, SandboxRef, Unregistered};
use hostlane_model::paths::Paths;
use hostlane_model::sandbox::{Sandbox, SandboxId};
use hostlane_model::view::Wireguard;
use hostlane_router::config::Config;
use hostlane_router::flows::Flows;
use hostlane_router::network::{self, Status as Network};
use hostlane_router::shaping::Shaping;
use hostlane_router::snapshot::Snapshot;
use hostlane_router::tasks::Tasks;
use prometheus_client::registry::Registry;
use tokio::net::UnixListener;
use tokio::runtime::{Builder, Runtime};
use tokio::sync::watch;
use tokio_stream::wrappers::UnixListenerStream;
use tonic::{Request, Response, Status};

pub const CNI_FOLDER: &str = "/run/cni";

/// Stands for the daemon, which publishes the snapshots.
#[derive(Clone)]
pub struct Publisher(pub watch::Sender<Arc<Snapshot>>);

impl Publisher {
    pub fn read(&self) -> Arc<Snapshot> {
        self.0.borrow().clone()
    }

    /// Returns the new revision.
    pub fn edit<T>(&self, edit: impl FnOnce(&mut Snapshot) -> T) -> u64 {
        self.0.send_modify(|snapshot| {
            let snapshot = Arc::make_mut(snapshot);
            edit(snapshot);
            snapshot.view.index = Default::default();
            snapshot.revision += 1;
        });
        self.read().revision
    }
}

pub struct Router {
    runtime: Runtime,
    config: Arc<Config>,
    api: Api,
    registry: Registry,
}

#[derive(Clone)]
struct Api {
    state: Publisher,
    network: Network,
}

impl Router {
    /// Call it inside the node's namespaces.
    pub fn start(state: Publisher, flags: &[&str]) -> Self {
        let name = state.read().node_name.clone();
        let fixed =
            ["router", "--node-name", &name, "--controller-host", "127.0.0.1", "--controller-port", "1"];
        let folders = ["--cni-conf-dir", CNI_FOLDER, "--cni-bin-dir", CNI_FOLDER];
        let matches = Config::augment_args(Command::new("router"))
            .get_matches_from([&fixed, &folders[..], flags].concat());
        let config = Arc::new(Config::from_arg_matches(&matches).unwrap());

        let runtime = Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        let _context = runtime.enter();
        let (flows, mut registry) = (Flows::new().0, Registry::default());
        flows.register(&mut registry);
        let shaping = Shaping::default();
        let network =
            network::start(config.clone(), state.0.subscribe(), shaping, flows, &Tasks::new().0).unwrap();

        let paths = Paths::default();
        fs::create_dir_all(&paths.run).unwrap();
        fs::remove_file(paths.node_socket()).ok();
        let calls = UnixListenerStream::new(UnixListener::bind(paths.node_socket()).unwrap());
        let api = Api { state, network };
        runtime.spawn(
            tonic::transport::Server::builder().serve_with_incoming(NodeServer::new(api.clone()), calls),
        );
        Self { runtime, config, api, registry }
    }

    pub fn sync(&self) -> Result<(), String> {
        self.runtime.block_on(self.api.sync(())).map(drop).map_err(|error| error.message().into())
    }

    pub fn key(&self) -> Option<Wireguard> {
        self.api.network.encryption.borrow().own
    }

    pub fn metrics(&self) -> String {
        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &self.registry).unwrap();
        text
    }

    /// Call it inside the node's namespaces.
    pub fn uninstall(self) {
        drop(self.runtime);
        Runtime::new().unwrap().block_on(network::uninstall(&Paths::default().run)).unwrap();
        hostlane_router::install::remove(&self.config.cni).unwrap();
    }
}

impl Api {
    async fn sync<T>(&self, reply: T) -> Result<Response<T>, Status> {
        self.network
            .applied(self.state.edit(|_| ()))
            .await
            .map(|()| Response::new(reply))
            .map_err(|error| Status::unavailable(error.to_string()))
    }
}

#[tonic::async_trait]
impl Node for Api {
    async fn register(&self, request: Request<SandboxRef>) -> Result<Response<Registered>, Status> {
        let id = SandboxId(request.get_ref().id);
        let sandbox: Sandbox = serde_json::from_slice(&fs::read(Paths::default().record(id))?).unwrap();
        match &sandbox.pod {
            Some(pod) if pod.name == "refused" => return Err(Status::internal("the test says no")),
            Some(_) if self.state.read().pod_of(&sandbox).is_none() => {
                return Err(Status::unavailable("unknown pod"));
            }
            _ => self.state.edit(|it| it.sandboxes.insert(id, Arc::new(sandbox.clone()))),
        };
        self.sync(Registered {}).await
    }

    async fn unregister(&self, request: Request<SandboxRef>) -> Result<Response<Unregistered>, Status> {
        self.state.edit(|it| it.sandboxes.remove(&SandboxId(request.get_ref().id)));
        self.sync(Unregistered {}).await
    }

    async fn record(&self, _: Request<Call>) -> Result<Response<Recorded>, Status> {
        Ok(Response::new(Recorded {}))
    }

    async fn inspect(&self, _: Request<Question>) -> Result<Response<Answer>, Status> {
        Err(Status::unimplemented("the plugin does not ask"))
    }
}
