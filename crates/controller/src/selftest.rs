//! What `helm test` runs, in ordinary pods: echo servers, and a client for each path.

use std::net::{Ipv6Addr, SocketAddr};
use std::time::Duration;

use anyhow::{Context, ensure};
use clap::ValueEnum;
use hostlane_api::listener::Listener;
use k8s_openapi::api::apps::v1::{DaemonSet, Deployment};
use kube::{Api, Client};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpStream, lookup_host};

use crate::annotations::Mode;
use crate::release::{CONTROLLER, ROUTER, rolled_out, wait_for};

/// The servers' Deployment and their Service. A headless one has the suffix `-pods`.
const NAME: &str = "hostlane-test";
const PORT: u16 = 8080;
/// It fills many packets of the full MTU.
const SIZE: usize = 1 << 20;
const MAX_CONNECTIONS: usize = 64;
const STEP_TIMEOUT: Duration = Duration::from_secs(5);

pub async fn serve() -> anyhow::Result<()> {
    let mut listener = Listener::bind((Ipv6Addr::UNSPECIFIED, PORT).into(), MAX_CONNECTIONS)?;
    loop {
        let (mut reader, mut writer) = tokio::io::split(listener.accept().await);
        tokio::spawn(async move { tokio::io::copy(&mut reader, &mut writer).await });
    }
}

pub async fn run(client: Client, namespace: &str, path: Mode, timeout: Duration) -> anyhow::Result<()> {
    let daemon_sets = Api::<DaemonSet>::namespaced(client.clone(), namespace);
    let deployments = Api::<Deployment>::namespaced(client, namespace);
    wait_for(timeout, async || {
        let ready = deployments.get(CONTROLLER).await?.status.and_then(|status| status.ready_replicas);
        ensure!(ready.unwrap_or(0) > 0, "no replica of the controller is ready");
        rolled_out(&daemon_sets, ROUTER).await?;
        let servers = deployments.get(NAME).await?.spec.and_then(|spec| spec.replicas).unwrap_or(1) as usize;
        let (pods, service) = (resolve(&format!("{NAME}-pods")).await?, resolve(NAME).await?);
        ensure!(pods.len() >= servers, "DNS names {} of the {servers} test servers", pods.len());
        for (kind, address) in
            pods.iter().map(|it| ("pod", it)).chain(service.iter().map(|it| ("Service", it)))
        {
            let outcome = tokio::time::timeout(STEP_TIMEOUT, exchange(*address, path)).await;
            outcome.context("no answer").flatten().with_context(|| format!("the {kind} at {address}"))?;
        }
        Ok(())
    })
    .await?;
    let path = path.to_possible_value().map(|it| it.get_name().to_owned());
    tracing::info!(path, "every router is ready, DNS answers, and pods and their Service are reached");
    Ok(())
}

async fn resolve(name: &str) -> anyhow::Result<Vec<SocketAddr>> {
    let addresses = tokio::time::timeout(STEP_TIMEOUT, lookup_host((name, PORT))).await;
    Ok(addresses
        .context("DNS does not answer")?
        .with_context(|| format!("looking up {name} in DNS"))?
        .collect())
}

/// The kernel's counters tell the path: the lane does not cross the pod's interface.
async fn exchange(address: SocketAddr, path: Mode) -> anyhow::Result<()> {
    let sent = || {
        anyhow::Ok(
            std::fs::read_to_string("/sys/class/net/eth0/statistics/tx_bytes")?.trim().parse::<usize>()?,
        )
    };
    let (before, message, mut echo) = (sent()?, vec![b'h'; SIZE], vec![0; SIZE]);
    let (mut reader, mut writer) = TcpStream::connect(address).await?.into_split();
    tokio::try_join!(writer.write_all(&message), reader.read_exact(&mut echo))?;
    ensure!(echo == message, "the echo differs");
    let taken = if sent()? - before < SIZE { Mode::Lane } else { Mode::Overlay };
    ensure!(taken == path, "it was reached on the other path; `kubectl hostlane check` may say why");
    Ok(())
}
