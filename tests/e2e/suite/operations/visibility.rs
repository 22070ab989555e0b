//! Captures under a real tshark, the dashboard under a real Prometheus, the flow log, and an API that is out of reach.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use hostlane_e2e::api::{items, text};
use hostlane_e2e::*;

use crate::prometheus::Prometheus;

const API_SERVICE: &str = "/apis/apiregistration.k8s.io/v1/apiservices/v1.hostlane.io";
const BODY: usize = 3 << 20;

#[test]
fn tshark_follows_an_http_exchange_on_each_path_from_either_end() {
    let (test, folder) = (Test::exclusive(), tempfile::tempdir().unwrap());
    let [server, lane, near, shortcut, slow] = test.pods([
        pod("server").on(1),
        pod("lane"),
        pod("near").on(1),
        pod("shortcut").path(Path::Overlay),
        pod("slow").path(Path::Overlay).annotate("kubernetes.io/ingress-bandwidth", "100M"),
    ]);
    server.write("/tmp/body", vec![b'x'; BODY]);
    let _web = server.start(&[
        "python3",
        "-m",
        "http.server",
        "-d",
        "/tmp",
        "-b",
        &server.address().to_string(),
        "8000",
    ]);
    server.await_listener(8000);
    server.serve(80);
    for (client, path) in [(&lane, "lane"), (&near, "lane"), (&shortcut, "shortcut"), (&slow, "overlay")] {
        client.await_path(server.at(80), if path == "lane" { Path::Lane } else { Path::Overlay });
        let file = |pod: &Pod| format!("{}/{}.pcap", folder.path().display(), pod.name);
        let captures = [client, &server].map(|pod| {
            let mut command = test.hostlane_command(&format!("capture {} -w {}", pod.name, file(pod)));
            let mut capture = command.stderr(Stdio::piped()).spawn().unwrap();
            let mut said = BufReader::new(capture.stderr.take().unwrap()).lines().map(Result::unwrap);
            assert_eq!(said.next().unwrap(), format!("Capturing {}.", pod.name));
            (capture, said)
        });
        let fetch = || client.sh(&format!("curl -sf -o /dev/null http://{}/body", server.at(8000)));
        assert_carried(
            &[client],
            if path == "lane" { Path::Lane } else { Path::Overlay },
            BODY as u64,
            fetch,
        );
        eventually(&format!("a record of the {path}"), || {
            let closed =
                test.hostlane(&format!("flows {} --event closed --port 8000 --path {path}", client.name));
            check(closed.stdout.contains("closed"), closed)
        });
        for ((mut capture, mut said), pod) in captures.into_iter().zip([client, &server]) {
            shell(&format!("kill -INT {}", capture.id())).success();
            let summary = said.next().unwrap();
            assert!(summary.contains("and 0 dropped"), "{path} at {}: {summary}", pod.name);
            assert!(capture.wait().unwrap().success());
            let tshark =
                |arguments: &str| shell(&format!("tshark -n -r {} {arguments}", file(pod))).success();
            let fields =
                "-e ip.src -e ip.dst -e http.request.uri -e http.response.code -e http.content_length";
            let exchange = tshark(&format!("-o tcp.reassemble_out_of_order:TRUE -Y http -T fields {fields}"));
            let (from, to) = (client.address(), server.address());
            let expected = format!("{from} {to} /body {to} {from} 200 {BODY}");
            assert_eq!(
                Vec::from_iter(exchange.split_whitespace()).join(" "),
                expected,
                "{path} at {}",
                pod.name
            );
            assert!(tshark("-Y 'tcp.flags == 0x12 && tcp.srcport == 8000'").contains("SYN, ACK"));
            assert_eq!(tshark("-Y 'tcp.option_kind == 254 || _ws.malformed'"), "");
        }
    }
}

#[test]
fn every_query_of_the_dashboard_has_data_and_the_flow_log_is_json() {
    let test = Test::exclusive();
    let token = json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "scraper", "namespace": cluster::system_namespace()}, "stringData": {"token": Prometheus::TOKEN}});
    api::apply(&token);
    let _changed = Release::change("flows.log=true,metrics.tokenSecret=scraper");
    let prometheus = Prometheus::start();
    let [client, slow, server] = test.pods([
        pod("client"),
        pod("slow").path(Path::Overlay).annotate("kubernetes.io/egress-bandwidth", "1G"),
        pod("server").on(1),
    ]);
    server.serve(80);
    let _traffic = [
        Traffic::start(&client, server.at(80), Path::Lane),
        Traffic::start(&slow, server.at(80), Path::Overlay),
    ];

    let dashboard = std::fs::read_to_string(in_repository("deploy/grafana/hostlane.json")).unwrap();
    let dashboard: Value = serde_json::from_str(&dashboard).unwrap();
    let targets =
        Vec::from_iter(items(&dashboard["panels"]).iter().flat_map(|panel| items(&panel["targets"])));
    assert!(targets.len() > 15);
    for target in targets {
        let query = text(&target["expr"]).replace("$__rate_interval", "1m").replace("$namespace", &test.name);
        // Leaves out what is not a number.
        prometheus.await_query(&format!("({query}) >= 0"));
    }
    let (label, series) = ("label_values(", text(&dashboard["templating"]["list"][1]["query"]));
    prometheus.await_query(series.strip_prefix(label).unwrap().split(',').next().unwrap());

    let logs = test.logs(Component::Router);
    let lines = logs.lines().filter_map(|line| serde_json::from_str::<Value>(&line[line.find('{')?..]).ok());
    let closed =
        Vec::from_iter(lines.filter(|it| it["event"] == "closed" && it["pod"]["namespace"] == test.name));
    assert!(
        closed.iter().any(|it| it["path"] == "lane") && closed.iter().any(|it| it["reason"] == "opted-out")
    );
}

#[test]
fn an_api_that_the_api_server_cannot_reach_is_withdrawn_so_that_namespaces_can_still_be_deleted() {
    let test = Test::exclusive();
    let shells = test.pods([node_shell(0), node_shell(1)]);
    let await_api = || {
        eventually("the CLI to ask through the API", || {
            let output = test.hostlane("status");
            check(output.status == 0 && output.stderr.is_empty(), output)
        })
    };
    await_api();
    let blocks = shells.each_ref().map(|it| it.firewall("input", "tcp dport 9644 reject with tcp reset"));
    let doomed = Namespace::create().own_path();
    within(3 * TIMEOUT, "the APIService to go", || check(api::get(API_SERVICE).is_none(), "it is there"));
    within(3 * TIMEOUT, "the namespace to go", || check(api::get(&doomed).is_none(), "it is there"));
    let output = test.hostlane("status");
    assert!(output.status == 0 && output.stderr.contains("was asked by exec"), "{output:?}");
    assert!(
        test.logs(Component::Controller).contains("the APIService is withdrawn")
            && api::get(API_SERVICE).is_none()
    );

    drop(blocks);
    api::delete(&Component::Controller.selection());
    Component::Controller.await_rollout();
    await_api();
}
