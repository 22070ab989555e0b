//! What each command does, in an order that a crash at any point leaves for DEL to finish.

use hostlane_model::paths::Paths;
use hostlane_model::sandbox::SandboxId;
use serde_json::{Value, json};

use crate::call::{Call, Request, VERSIONS};
use crate::error::{Code, OrFail, Result};
use crate::link::{Node, Pod};
use crate::records::Records;
use crate::router::Router;
use crate::{result, stage};

/// Returns what to print, if anything.
pub fn execute(call: Call) -> Result<Option<Value>> {
    // One thread, which enters the pod's namespace and comes back.
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let paths = Paths::default();
    runtime.or_fail(Code::Io, "cannot start")?.block_on(async {
        match call {
            Call::Add(request) => Router(&paths).record(true, add(&paths, &request)).await.map(Some),
            Call::Check(request) => check(&paths, &request).await.map(|()| None),
            Call::Del(id) => {
                Router(&paths).record(false, delete(&paths, &Node::open()?, id)).await.map(|()| None)
            }
            Call::Gc { valid } => collect(&paths, &valid).await.map(|()| None),
            Call::Status => status(&paths).map(|()| None),
            Call::Version { asked_in } => {
                Ok(Some(json!({"cniVersion": asked_in, "supportedVersions": VERSIONS})))
            }
        }
    })
}

async fn add(paths: &Paths, request: &Request) -> Result<Value> {
    let (id, node, pod) = (request.id(), Node::open()?, Pod::open(&request.netns)?);
    node.ensure_vacant(&pod, request).await?;
    let sandbox = Records(paths).allocate(request, &node).await?;
    let attach = async {
        node.connect(&pod, &sandbox, request.mtu).await?;
        stage::create(paths, id)?;
        Router(paths).register(id).await
    };
    if let Err(error) = attach.await {
        if let Err(leftover) = delete(paths, &node, id).await {
            eprintln!("hostlane: the failed ADD was not undone: {leftover}");
        }
        return Err(error);
    }
    Ok(result::of(request, &sandbox))
}

async fn delete(paths: &Paths, node: &Node, id: SandboxId) -> Result<()> {
    node.disconnect(id).await?;
    // The address is free only once the router has let go of it.
    let heard = Router(paths).unregister(id).await;
    Records(paths).release(id)?;
    if !heard {
        // A router that was just starting may have read the record.
        Router(paths).unregister(id).await;
    }
    Ok(())
}

/// CRI-O forgets the address of a pod that fails. So neither routes, which a pod may change, nor the router count.
async fn check(paths: &Paths, request: &Request) -> Result<()> {
    let sandbox = Records(paths).read(request.id())?;
    let listed = |address| request.previous.as_ref().is_some_and(|previous| result::lists(previous, address));
    if let Some(address) = sandbox.addresses.iter().find(|address| !listed(**address)) {
        return Err(Code::Drifted.because(format!("prevResult lacks the container's address, {address}")));
    }
    Node::open()?.check(&Pod::open(&request.netns)?, &sandbox).await
}

/// Removes all that it can, and reports the first failure.
async fn collect(paths: &Paths, valid: &[SandboxId]) -> Result<()> {
    let (node, mut outcome) = (Node::open()?, Ok(()));
    for id in Records(paths).ids()?.into_iter().filter(|id| !valid.contains(id)) {
        outcome = outcome.and(delete(paths, &node, id).await);
    }
    outcome
}

/// A failure makes the whole node NotReady, so a router that is merely restarting passes: ADD waits for it.
fn status(paths: &Paths) -> Result<()> {
    let started = paths.run.read_dir().is_ok_and(|mut files| files.next().is_some());
    if started {
        Ok(())
    } else {
        Err(Code::NotAvailable.because("hostlane-router has not started since the node booted"))
    }
}
