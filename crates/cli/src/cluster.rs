//! Reaching the API server, by the flags and files that kubectl takes.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Context;
use clap::Args;
use k8s_openapi::jiff::SignedDuration;
use kube::config::{AuthInfo, KubeConfigOptions, Kubeconfig};
use kube::{Client, Config};

#[derive(Args)]
#[command(next_help_heading = "Cluster")]
pub struct Cluster {
    /// The kubeconfig file, instead of KUBECONFIG or ~/.kube/config.
    #[arg(long, global = true)]
    kubeconfig: Option<PathBuf>,

    /// The kubeconfig's context.
    #[arg(long, global = true)]
    context: Option<String>,

    /// The kubeconfig's cluster, instead of the context's.
    #[arg(long, global = true)]
    cluster: Option<String>,

    /// The kubeconfig's user, instead of the context's.
    #[arg(long, global = true)]
    user: Option<String>,

    /// The API server's URL, instead of the cluster's.
    #[arg(short, long, global = true)]
    server: Option<String>,

    /// A bearer token, instead of the user's credentials.
    #[arg(long, global = true)]
    token: Option<String>,

    /// Take any certificate from the API server.
    #[arg(long, global = true, num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    insecure_skip_tls_verify: Option<bool>,

    /// A user to impersonate.
    #[arg(long = "as", global = true, value_name = "USER")]
    impersonate: Option<String>,

    /// A group to impersonate. It can be repeated.
    #[arg(long, global = true, value_name = "GROUP")]
    as_group: Vec<String>,

    /// How long to wait for each answer, as in 5s or 2m. 0 is for ever.
    #[arg(long, global = true, default_value = "20s", value_parser = parse_timeout)]
    pub request_timeout: Duration,

    /// The namespace of pods and Services, instead of the context's.
    #[arg(short, long, global = true)]
    namespace: Option<String>,

    /// The namespace that hostlane is installed in.
    #[arg(long, global = true, env = "HOSTLANE_NAMESPACE", default_value = "kube-system")]
    pub hostlane_namespace: String,
}

impl Cluster {
    pub async fn connect(&self) -> anyhow::Result<Client> {
        let options = KubeConfigOptions {
            context: self.context.clone(),
            cluster: self.cluster.clone(),
            user: self.user.clone(),
        };
        let mut config = match self.read()? {
            Some(kubeconfig) => Config::from_custom_kubeconfig(kubeconfig, &options).await?,
            None => Config::incluster()
                .ok()
                .context("found no kubeconfig; pass --kubeconfig, or set KUBECONFIG")?,
        };
        if let Some(server) = &self.server {
            config.cluster_url = server.parse().context("--server is not a URL")?;
        }
        if let Some(token) = self.token.clone() {
            config.auth_info = AuthInfo { token: Some(token.into()), ..AuthInfo::default() };
        }
        if let Some(user) = self.impersonate.clone() {
            config.auth_info.impersonate = Some(user);
            config.auth_info.impersonate_groups = Some(self.as_group.clone());
        }
        config.accept_invalid_certs = self.insecure_skip_tls_verify.unwrap_or(config.accept_invalid_certs);
        config.default_namespace = self.namespace.clone().unwrap_or(config.default_namespace);
        (config.connect_timeout, config.read_timeout) =
            (Some(self.request_timeout), Some(self.request_timeout));
        // The library would wait for minutes on an API that is unavailable.
        config.default_retry = false;
        Ok(Client::try_from(config)?)
    }

    /// Like kubectl, it skips a file of KUBECONFIG that is missing.
    fn read(&self) -> anyhow::Result<Option<Kubeconfig>> {
        let listed = std::env::var_os("KUBECONFIG").filter(|list| !list.is_empty());
        let mut files = match &listed {
            Some(list) => Vec::from_iter(std::env::split_paths(list)),
            None => Vec::from_iter(std::env::home_dir().map(|home| home.join(".kube/config"))),
        };
        files.retain(|file| file.is_file());
        let mut merged = None::<Kubeconfig>;
        for file in self.kubeconfig.clone().map_or(files, |file| vec![file]) {
            let next = Kubeconfig::read_from(&file).with_context(|| format!("reading {}", file.display()))?;
            merged = Some(merged.unwrap_or_default().merge(next)?);
        }
        Ok(merged)
    }
}

pub fn parse_timeout(text: &str) -> anyhow::Result<Duration> {
    const FOR_EVER: Duration = Duration::from_secs(365 * 86_400);
    let timeout = text.parse().map(SignedDuration::from_secs).or_else(|_| text.parse::<SignedDuration>());
    let timeout = timeout
        .ok()
        .and_then(|it| Duration::try_from(it).ok())
        .context("expected a time such as 5s or 2m")?;
    Ok(if timeout.is_zero() { FOR_EVER } else { timeout.min(FOR_EVER) })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_timeout_is_written_as_for_kubectl() {
        let millis = |text| parse_timeout(text).ok().map(|it| it.as_millis());
        assert_eq!(["5", "5s", "1m30s", "250ms"].map(millis), [5000, 5000, 90_000, 250].map(Some));
        assert!(millis("0") > millis("1000h"));
        assert_eq!(["-1s", "soon", ""].map(millis), [None; 3]);
    }
}
