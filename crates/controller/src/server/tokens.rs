//! Which node a router's token was issued for.

use hostlane_api::tls::TOKEN_AUDIENCE;
use k8s_openapi::api::authentication::v1::{TokenReview, TokenReviewSpec, TokenReviewStatus};
use kube::Api;
use kube::api::PostParams;
use tonic::Status;

const NODE_CLAIM: &str = "authentication.kubernetes.io/node-name";

#[tonic::async_trait]
pub trait Reviewer: Send + Sync + 'static {
    async fn review(&self, token: String) -> Result<TokenReviewStatus, Status>;
}

#[tonic::async_trait]
impl Reviewer for Api<TokenReview> {
    async fn review(&self, token: String) -> Result<TokenReviewStatus, Status> {
        let spec = TokenReviewSpec { token: Some(token), audiences: Some(vec![TOKEN_AUDIENCE.into()]) };
        match self.create(&PostParams::default(), &TokenReview { spec, ..TokenReview::default() }).await {
            Ok(review) => Ok(review.status.unwrap_or_default()),
            Err(error) => {
                tracing::warn!(%error, "could not review a token");
                Err(Status::unavailable("the API server did not review the token"))
            }
        }
    }
}

pub(super) fn node_of(review: TokenReviewStatus, router_user: &str) -> Result<String, Status> {
    // An authenticator that knows nothing of audiences lists none.
    let meant_for_us = review.audiences.iter().flatten().any(|audience| audience == TOKEN_AUDIENCE);
    if review.authenticated != Some(true) || !meant_for_us {
        return Err(Status::unauthenticated(format!("the token is not valid for audience {TOKEN_AUDIENCE}")));
    }
    let user = review.user.unwrap_or_default();
    if user.username.as_deref() != Some(router_user) {
        return Err(Status::permission_denied("the token is not of the routers' ServiceAccount"));
    }
    match user.extra.unwrap_or_default().remove(NODE_CLAIM).as_deref() {
        Some([node]) => Ok(node.clone()),
        _ => Err(Status::permission_denied(
            "the token names no node: it must be a pod's, on Kubernetes 1.30 or later",
        )),
    }
}
