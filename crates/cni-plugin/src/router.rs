//! Calls to the node's router, each bounded in time.

use std::time::Duration;

use hostlane_api::node::node_client::NodeClient;
use hostlane_api::node::{Call, SandboxRef};
use hostlane_model::paths::Paths;
use hostlane_model::sandbox::SandboxId;
use tokio::time::{Instant, sleep, timeout_at};
use tonic::transport::{Channel, Endpoint};
use tonic::{Code as Grpc, Status};

use crate::error::{Code, Result};

/// Long enough for the router to restart, or to hear of a new pod.
const TIMEOUT: Duration = Duration::from_secs(30);
const UNREGISTER_TIME: Duration = Duration::from_secs(5);
const RECORD_TIME: Duration = Duration::from_millis(100);

pub struct Router<'a>(pub &'a Paths);

impl Router<'_> {
    /// Returns once the pod's policy is in force.
    pub async fn register(&self, id: SandboxId) -> Result<()> {
        let outcome =
            self.patiently(async |mut client| client.register(SandboxRef { id: id.0 }).await.map(drop)).await;
        outcome.map_err(|status| {
            Code::TryAgain.because(format!("the router did not register the pod: {}", status.message()))
        })
    }

    /// Whether the router heard. One that is down finds the record gone when it starts.
    pub async fn unregister(&self, id: SandboxId) -> bool {
        let call = async { self.connect().await?.unregister(SandboxRef { id: id.0 }).await };
        matches!(tokio::time::timeout(UNREGISTER_TIME, call).await, Ok(Ok(_)))
    }

    /// Runs an ADD or a DEL, and tells the router how it went, if the router is there.
    pub async fn record<T>(&self, is_add: bool, command: impl Future<Output = Result<T>>) -> Result<T> {
        let (began, outcome) = (Instant::now(), command.await);
        let call = Call { is_add, failed: outcome.is_err(), micros: began.elapsed().as_micros() as u64 };
        let _ = tokio::time::timeout(RECORD_TIME, async { self.connect().await?.record(call).await }).await;
        outcome
    }

    async fn patiently(
        &self,
        call: impl AsyncFn(NodeClient<Channel>) -> Result<(), Status>,
    ) -> Result<(), Status> {
        let deadline = Instant::now() + TIMEOUT;
        let mut pause = Duration::from_millis(5);
        let mut last = Status::unavailable(format!("no answer within {TIMEOUT:?}"));
        while Instant::now() < deadline {
            match timeout_at(deadline, async { call(self.connect().await?).await }).await {
                // A router that dies in mid-call shows as one of the latter two.
                Ok(Err(status))
                    if matches!(status.code(), Grpc::Unavailable | Grpc::Unknown | Grpc::Cancelled) =>
                {
                    last = status
                }
                Ok(outcome) => return outcome,
                Err(_) => break,
            }
            sleep(pause).await;
            pause = (2 * pause).min(Duration::from_millis(200));
        }
        Err(last)
    }

    async fn connect(&self) -> Result<NodeClient<Channel>, Status> {
        let socket = self.0.node_socket();
        let channel =
            async { Endpoint::from_shared(format!("unix://{}", socket.display()))?.connect().await };
        let absent = |_| {
            Status::unavailable(format!(
                "nothing listens at {}; is hostlane-router running?",
                socket.display()
            ))
        };
        channel.await.map(NodeClient::new).map_err(absent)
    }
}
