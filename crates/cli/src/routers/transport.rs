//! How a question reaches a router: through the API server and the controller, under ordinary RBAC.
//!
//! When the controller is what has failed, whoever may exec in the routers' pods can still ask them that way.

use std::sync::Once;

use anyhow::{Context, Result, anyhow, bail};
use hostlane_model::report::{API, Question};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use kube::api::AttachParams;
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::time::timeout;

use super::{Routers, checked, plainly};

const FORBIDDEN: u16 = 403;
/// The API is not registered, does not answer, or has no stream to that router.
const OUT_OF_REACH: [u16; 2] = [404, 503];

impl Routers {
    /// The answer's JSON.
    pub(super) async fn put(&self, node: &str, question: &Question) -> Result<String> {
        let router = self.by_node.as_ref().ok().map(|all| running(all.get(node))).transpose()?;
        let cause = match timeout(self.timeout, self.through_api(checked(node)?, question)).await {
            Ok(Ok(answer)) => return Ok(answer),
            Ok(Err(kube::Error::Api(status))) if OUT_OF_REACH.contains(&status.code) => {
                anyhow!("the API {API} does not reach it ({})", status.message.trim())
            }
            Ok(Err(error)) => return Err(plainly(error)),
            Err(_) => anyhow!("its router did not answer in time"),
        };
        let Some(router) = router else { return Err(cause) };
        let answer = timeout(self.timeout, self.exec(&router.name_any(), question)).await;
        let answer =
            answer.context("its router did not answer in time")?.with_context(|| cause.to_string())?;
        static WARNED: Once = Once::new();
        WARNED.call_once(|| eprintln!("warning: node {node} was asked by exec: {cause}"));
        Ok(answer)
    }

    /// For the whole cluster if the user may, since an answer for one namespace hides the others' pods.
    async fn through_api(&self, node: &str, question: &Question) -> kube::Result<String> {
        let resource = question.resource();
        let ask = async |scope: &str| {
            let query = form_urlencoded::Serializer::new(String::new())
                .append_pair("question", &serde_json::json!(question).to_string())
                .finish();
            let url = format!("/apis/{API}/{scope}{}/{node}?{query}", resource.name());
            let request = if resource.acts() { http::Request::post(url) } else { http::Request::get(url) };
            self.client.request_text(request.body(Vec::new()).map_err(kube::Error::HttpError)?).await
        };
        let namespace = question.pods().and_then(|pods| pods.namespace.as_ref()).unwrap_or(&self.namespace);
        let is_within = question.is_within(namespace);
        if !(is_within && self.confined.borrow().contains(&resource)) {
            match ask("").await {
                Err(kube::Error::Api(status)) if status.code == FORBIDDEN && is_within => {}
                answer => return answer,
            }
            self.confined.borrow_mut().push(resource);
        }
        ask(&format!("namespaces/{namespace}/")).await
    }

    async fn exec(&self, router: &str, question: &Question) -> Result<String> {
        let command = ["hostlane-router", "inspect", &serde_json::to_string(question)?];
        let process = self.system.exec(router, command, &AttachParams::default().container("router")).await;
        let mut process = process
            .map_err(plainly)
            .with_context(|| format!("exec in pod {router} (needs get and create on pods/exec)"))?;
        let status = process.take_status();
        let (stdout, stderr) = tokio::try_join!(read(process.stdout()), read(process.stderr()))?;
        match futures::future::OptionFuture::from(status).await.flatten() {
            Some(status) if status.status.as_deref() == Some("Success") => Ok(stdout),
            _ if !stderr.is_empty() => bail!("{}", stderr.trim()),
            status => bail!(
                "{}",
                status.and_then(|status| status.message).unwrap_or("the exec was cut short".into())
            ),
        }
    }
}

fn running(router: Option<&Pod>) -> Result<&Pod> {
    let router = router.context("it has no router")?;
    let statuses = router.status.iter().flat_map(|status| status.container_statuses.iter().flatten());
    match statuses.filter_map(|status| status.state.as_ref()?.waiting.as_ref()).next() {
        Some(waiting) => {
            bail!(
                "its router {} is not running: {}",
                router.name_any(),
                waiting.reason.as_deref().unwrap_or("waiting")
            )
        }
        None => Ok(router),
    }
}

async fn read(pipe: Option<impl AsyncRead + Unpin>) -> Result<String> {
    let mut text = String::new();
    pipe.context("the exec has no output")?.read_to_string(&mut text).await?;
    Ok(text)
}
