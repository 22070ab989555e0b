//! A Prometheus that scrapes the lab, with the chart's rules. Their five minutes are cut to fifteen seconds.

use std::net::SocketAddr;
use std::process::{Child, Command, Stdio};

use hostlane_e2e::*;
use tempfile::TempDir;

const ADDRESS: &str = "127.0.0.1:9090";

pub struct Prometheus {
    server: Child,
    _folder: TempDir,
}

impl Prometheus {
    /// For the series that name pods, if the routers have been given it.
    pub const TOKEN: &str = "for-the-lab";

    pub fn start() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let rules = std::fs::read_to_string(in_repository("deploy/helm/hostlane/rules.yaml")).unwrap();
        std::fs::write(folder.path().join("rules.yaml"), rules.replace("for: 5m", "for: 15s")).unwrap();
        // As the chart's ServiceMonitor has it.
        let jobs = [Component::Router, Component::Controller].map(|component| {
            let targets = nodes().iter().map(|node| {
                json!({"targets": [SocketAddr::new(node.address, component.http_port())], "labels": {"node": node.name}})
            });
            json!({"job_name": component.name(), "honor_labels": true, "authorization": {"credentials": Self::TOKEN}, "static_configs": Vec::from_iter(targets)})
        });
        let global = json!({"scrape_interval": "1s", "evaluation_interval": "1s"});
        let config = json!({"global": global, "rule_files": ["rules.yaml"], "scrape_configs": jobs});
        std::fs::write(folder.path().join("prometheus.yml"), config.to_string()).unwrap();
        let mut server = Command::new("prometheus");
        server.args([
            "--config.file=prometheus.yml",
            "--storage.tsdb.path=data",
            "--web.listen-address",
            ADDRESS,
        ]);
        let server =
            server.current_dir(&folder).stderr(Stdio::null()).spawn().expect("prometheus is on PATH");
        let prometheus = Self { server, _folder: folder };
        prometheus.await_query(&format!("count(hostlane_probe_success == 1) == {}", 3 * nodes().len()));
        prometheus
    }

    pub fn query(&self, query: &str) -> Vec<Value> {
        let mut curl = Command::new("curl");
        curl.args(["-s", "--noproxy", "*", &format!("http://{ADDRESS}/api/v1/query")]);
        let answer = Output::of(curl.args(["--data-urlencode", &format!("query={query}")])).stdout;
        api::items(&serde_json::from_str::<Value>(&answer).unwrap_or_default()["data"]["result"]).to_vec()
    }

    #[track_caller]
    pub fn await_query(&self, query: &str) {
        within(2 * TIMEOUT, query, || check(!self.query(query).is_empty(), self.query("ALERTS")));
    }

    #[track_caller]
    pub fn await_alert(&self, name: &str, node: usize) {
        self.await_query(&format!(
            r#"ALERTS{{alertname="{name}", alertstate="firing", node="{}"}}"#,
            nodes()[node].name
        ));
    }

    /// Until no alert is even pending, and `check` passes.
    #[track_caller]
    pub fn await_calm(&self, test: &Test) {
        self.await_query("absent(ALERTS) and absent(up == 0)");
        eventually("`check` to pass", || {
            let output = test.hostlane("check");
            check(output.status == 0, output)
        });
    }
}

impl Drop for Prometheus {
    fn drop(&mut self) {
        let _ = self.server.kill().and_then(|()| self.server.wait());
    }
}
