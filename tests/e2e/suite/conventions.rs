//! The CLI behaves as kubectl does, and the chart as others do.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use hostlane_e2e::*;

#[test]
fn the_cli_takes_kubectls_flags_files_and_proxies() {
    let (test, folder) = (Test::start(), tempfile::tempdir().unwrap());
    let mut config: Value =
        serde_json::from_str(&kubectl(&["config", "view", "--flatten", "--minify", "-o", "json"])).unwrap();
    let with = |config: &Value, arguments: &str| {
        let file = folder.path().join("config");
        std::fs::write(&file, config.to_string()).unwrap();
        let mut command = test.hostlane_command(arguments);
        command.env("KUBECONFIG", format!("{0}/missing:{0}/config", folder.path().display()));
        command
    };
    let names = ["clusters", "users"].map(|kind| api::text(&config[kind][0]["name"]).to_owned());
    let flags = format!("status --cluster {} --user {} --request-timeout 1m", names[0], names[1]);
    Output::of(&mut with(&config, &flags)).success();
    assert!(
        test.hostlane("status --as nobody --as-group none").stderr.contains(r#"User "nobody" cannot list"#)
    );
    assert!(test.hostlane("status --token wrong").stderr.contains("Unauthorized"));

    // The proxy is a program of this test's, and ends with its input.
    let proxy = "import socket, sys, threading
def copy(source, sink):
    while data := source.recv(65536): sink.sendall(data)
def serve(listener):
    while client := listener.accept()[0]:
        host, _, port = client.recv(4096).split()[1].decode().rpartition(':'); print(host, flush=True)
        server = socket.create_connection((host.strip('[]'), int(port))); client.sendall(b'HTTP/1.1 200 OK\\r\\n\\r\\n')
        for ends in (client, server), (server, client): threading.Thread(target=copy, args=ends, daemon=True).start()
listener = socket.create_server(('127.0.0.1', 0)); print(listener.getsockname()[1], flush=True)
threading.Thread(target=serve, args=[listener], daemon=True).start(); sys.stdin.read()";
    let mut proxy = std::process::Command::new("python3")
        .args(["-c", proxy])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let mut heard = BufReader::new(proxy.stdout.take().unwrap()).lines().map(Result::unwrap);
    let url = format!("http://127.0.0.1:{}", heard.next().unwrap());
    Output::of(with(&config, "status").env("HTTPS_PROXY", url).env("NO_PROXY", "").env("no_proxy", ""))
        .success();
    proxy.wait().unwrap();
    assert!(heard.count() > 0, "the proxy was not used");

    let user = config["users"][0]["user"].take();
    let pem = |key: &str| shell(&format!("base64 -d <<<{}", user[key])).success();
    let status = json!({"clientCertificateData": pem("client-certificate-data"), "clientKeyData": pem("client-key-data")});
    let version = "client.authentication.k8s.io/v1";
    let credential = json!({"apiVersion": version, "kind": "ExecCredential", "status": status}).to_string();
    let runs = folder.path().join("runs");
    let arguments = json!(["-c", r#"echo >>"$0"; printf %s "$1""#, runs, credential]);
    let plugin =
        json!({"apiVersion": version, "command": "sh", "args": arguments, "interactiveMode": "Never"});
    config["users"][0]["user"] = json!({"exec": plugin});
    let mut watch = with(&config, "connections --watch -o json").stdout(Stdio::piped()).spawn().unwrap();
    let lines = BufReader::new(watch.stdout.take().unwrap()).lines().map(Result::unwrap);
    let counts = lines.filter(|line| line == "}").take(2).map(|_| std::fs::read(&runs).unwrap().len());
    let counts = Vec::from_iter(counts);
    watch.wait().unwrap();
    assert!(counts.len() == 2 && counts[0] == counts[1], "the plugin ran again: {counts:?}");
}

#[test]
fn the_chart_works_as_a_dependency_and_by_digest_and_renders_the_same_each_time() {
    let parent = tempfile::tempdir().unwrap();
    let dependency = json!([{"name": "hostlane", "version": "*", "condition": "hostlane.enabled"}]);
    let chart =
        json!({"apiVersion": "v2", "name": "platform", "version": "1.0.0", "dependencies": dependency});
    let parent = parent.path().display();
    shell(&format!("mkdir {parent}/charts; cp -r deploy/helm/hostlane {parent}/charts; echo '{chart}' >{parent}/Chart.yaml")).success();
    let render = |settings: &str| {
        let settings = Vec::from_iter(settings.split(',').map(|it| format!("hostlane.{it}"))).join(",");
        shell(&format!("helm template platform {parent} --set '{settings}'"))
    };
    assert!(!render("enabled=false").success().contains("DaemonSet"));
    let monitored =
        "enabled=true,serviceMonitor.enabled=true,metrics.tokenSecret=own,prometheusRule.enabled=true";
    assert_eq!(render(monitored).success(), render(monitored).success());

    let digest = format!("sha256:{}", "ab".repeat(32));
    for setting in ["image.digest=", "image.repository=hostlane@", "image.tag=0.1.0@"] {
        let rendered = render(&format!("{setting}{digest}")).success();
        assert!(rendered.contains(&format!("image: \"hostlane:0.1.0@{digest}\"")), "{setting}");
    }
    assert!(
        render(&format!("image.digest={digest},image.tag=1@sha256:0")).stderr.contains("different digests")
    );

    let near = "podAffinity.preferredDuringSchedulingIgnoredDuringExecution[0].weight=7";
    for component in ["router", "controller"] {
        let rendered = render(&format!(
            "{component}.minReadySeconds=9,{component}.podLabels.team=net,{component}.affinity.{near}"
        ))
        .success();
        assert!(
            ["minReadySeconds: 9", "team: net", "weight: 7", "podAntiAffinity"]
                .iter()
                .all(|it| rendered.contains(it))
        );
    }
    assert!(render("router.updateStrategy=OnDelete").success().contains("type: OnDelete"));
}
