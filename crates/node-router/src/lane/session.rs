//! The connection behind a session with another node's router: it carries notices, and renews the lease.

use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use hostlane_api::peer::peer_client::PeerClient;
use hostlane_api::peer::{Notice, Renew, Request, Welcome, notice, request};
use hostlane_ebpf::guard;
use hostlane_model::reason::Reason;
use tokio::sync::{Notify, mpsc};
use tokio::time::timeout;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::Streaming;
use tonic::transport::Endpoint;

use super::client::grants::Link;
use super::client::sessions::{Opened, RENEW_INTERVAL};
use super::handle::Lane;
use super::keeper_client::Keeper;
use super::probe;
use crate::controller_client::Controller;

/// A peer that is silent for this long loses the session.
const TIMEOUT: Duration = Duration::from_secs(3);
const RETRY: Duration = Duration::from_millis(250);

#[derive(Clone)]
pub struct Connector {
    pub lane: Lane,
    pub keeper: Keeper,
    pub controller: Controller,
    pub peer_port: u16,
}

impl Connector {
    pub async fn run(self, mut opened: mpsc::UnboundedReceiver<Opened>) {
        while let Some(Opened { link, requests, renewals }) = opened.recv().await {
            let (connector, link) = (self.clone(), Arc::new(link));
            tokio::spawn(async move {
                // On a task of its own, so that even a panic ends the session.
                let reason =
                    match tokio::spawn(connector.clone().carry(link.clone(), requests, renewals)).await {
                        Ok(Ok(())) => return,
                        Ok(Err(error)) if is_refused_by_tls(&error) => Reason::Certificate,
                        _ => Reason::PeerUnreachable,
                    };
                let failed = link.clone();
                connector.lane.tell(move |it| it.client.fail(&it.facts, &failed, reason));
                tokio::time::sleep(RETRY).await;
                connector.lane.tell(move |it| it.client.sessions.reopen(&link, it.facts.now));
            });
        }
    }

    /// Returns `Ok` once the lane has closed the session.
    async fn carry(
        self,
        link: Arc<Link>,
        requests: mpsc::UnboundedReceiver<Request>,
        renewals: mpsc::Receiver<()>,
    ) -> Result<()> {
        let running = async {
            let ((welcome, notices), echoes) =
                (timeout(TIMEOUT, self.connect(&link, requests)).await??, Notify::new());
            tokio::select! {
                Err(error) = self.heed(&link, notices, &echoes) => Err(error),
                ended = self.renew(&link, welcome, renewals, &echoes) => ended,
            }
        };
        running.await.inspect_err(|error| tracing::debug!(node = link.node, "a session ended: {error:#}"))
    }

    async fn connect(
        &self,
        link: &Link,
        requests: mpsc::UnboundedReceiver<Request>,
    ) -> Result<(Welcome, Streaming<Notice>)> {
        let credentials =
            self.controller.credentials().borrow().clone().context("this router has no certificate yet")?;
        let endpoint =
            Endpoint::from_shared(format!("https://{}", SocketAddr::new(link.ends.1.0, self.peer_port)))?
                .tls_config(credentials.client_config(&link.node))?;
        let mut client = PeerClient::new(endpoint.connect().await?).max_decoding_message_size(1024);
        let mut notices = client.session(UnboundedReceiverStream::new(requests)).await?.into_inner();
        match notices.message().await?.and_then(|notice| notice.kind) {
            Some(notice::Kind::Welcome(welcome)) => Ok((welcome, notices)),
            other => bail!("the peer began with {other:?}"),
        }
    }

    /// An echo counts only once the lane has every notice that came before it.
    async fn heed(
        &self,
        link: &Arc<Link>,
        mut notices: Streaming<Notice>,
        echoes: &Notify,
    ) -> Result<Infallible> {
        loop {
            match (notices.message().await?.context("the peer closed it")?.kind, link.clone()) {
                (Some(notice::Kind::Renewed(_)), _) => echoes.notify_one(),
                (Some(notice), link) => {
                    self.lane.call(move |it| it.client.hear(&it.facts, &link, notice)).await
                }
                (None, _) => {}
            }
        }
    }

    async fn renew(
        &self,
        link: &Arc<Link>,
        welcome: Welcome,
        mut renewals: mpsc::Receiver<()>,
        echoes: &Notify,
    ) -> Result<()> {
        while renewals.recv().await.is_some() {
            let (began, link) = (guard::now(), link.clone());
            link.send(request::Kind::Renew(Renew::default()));
            let probe = probe::run(&self.lane, &self.keeper, link.ends, welcome);
            let echo = async { timeout(TIMEOUT, echoes.notified()).await.map(|()| guard::now() - began) };
            let (echo, probe) = tokio::join!(echo, probe);
            // While nothing at all gets through, a lost probe says nothing of the lane's ports. And without a
            // keeper, nothing can be probed. The lease then just runs out.
            let was_reachable = echo.context("the peer did not renew the lease")? < RENEW_INTERVAL / 4;
            let probe = probe.filter(|outcome| outcome.is_ok() || was_reachable);
            if let Some(probe) = probe.map(|outcome| outcome.map_err(|error| format!("{error:#}"))) {
                self.lane.call(move |it| it.client.renewed(&it.facts, &link, began, probe)).await;
            }
        }
        Ok(())
    }
}

/// That is the kind of error in which TLS wraps its own.
fn is_refused_by_tls(error: &anyhow::Error) -> bool {
    error
        .chain()
        .filter_map(|it| it.downcast_ref::<io::Error>())
        .any(|it| it.kind() == io::ErrorKind::InvalidData)
}
