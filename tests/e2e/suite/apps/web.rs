//! HTTP and gRPC servers, and the runtimes that they are written in.

use std::fs;
use std::process::Command;

use hostlane_e2e::*;

use crate::IMAGE;
use crate::load::*;

const REQUESTS: u64 = 2000;

/// A name and contents.
type File<'a> = (&'a str, &'a [u8]);

const NODE: File = ("web.js", include_bytes!("programs/web.js"));
const PYTHON: File = ("python_web.py", include_bytes!("programs/python_web.py"));
const JAVA: File = ("Web.java", include_bytes!("programs/Web.java"));

/// Starts a server that reads `$ADDRESS`, `$HOST` and /tmp/body, and loads it.
fn assert_serves((name, contents): File, script: &str, way: Way) -> (Test, [Pod; 2]) {
    let test = Test::start();
    let pods = pair(&test, IMAGE);
    let [client, server] = &pods;
    write_body(server);
    pods.iter().for_each(|pod| pod.write(&format!("/tmp/{name}"), contents));
    serve(
        server,
        80,
        &format!("cd /tmp; export ADDRESS={} HOST={}; {script}", server.at(80), server.address()),
    );
    requests(client, server, 80, 100);
    assert_http([client, server], 80, way, REQUESTS);
    (test, pods)
}

/// Runs a client that fetches the body 200 times from the host that it is given.
fn assert_fetches([client, server]: &[Pod; 2], command: &str, way: Way) {
    assert_on_lane([client, server], way, 200, 200 * BODY, || {
        let fetched = client.sh(&format!("cd /tmp; {command} {}", server.address()));
        assert_eq!(fetched.trim(), (200 * BODY).to_string());
    });
}

#[test]
fn haproxy_proxies_through_a_reload() {
    let test = Test::start();
    let [origin, proxy] = &pair(&test, IMAGE);
    write_body(origin);
    origin.write("/tmp/web.js", NODE.1);
    serve(origin, 80, "cd /tmp; exec node web.js");
    let configuration = format!(
        "global\n maxconn 500\n nbthread 2\n stats socket /tmp/admin level admin expose-fd listeners
        defaults\n mode http\n timeout connect 20s\n timeout client 20s\n timeout server 20s
        listen web\n option http-server-close\n bind {}\n server origin {}\n",
        proxy.at(80),
        origin.at(80)
    );
    proxy.write("/tmp/haproxy.cfg", configuration);
    let master = serve(proxy, 80, "exec haproxy -W -db -f /tmp/haproxy.cfg");
    let reload = || {
        let workers = || proxy.sh(&format!("pgrep -P {} || :", master.pid));
        let old = workers();
        master.signal("USR2");
        eventually("a new worker alone", || {
            let now = workers();
            check(now.lines().count() == 1 && now != old, now)
        });
    };
    assert_http([origin, proxy], 80, Way::Direct, REQUESTS);
    throughout(reload, || requests(origin, proxy, 80, 200));
    assert_http([origin, proxy], 80, Way::Direct, REQUESTS);
}

#[test]
fn apache_prefork() {
    let configuration = "LoadModule mpm_prefork_module /usr/lib/apache2/modules/mod_mpm_prefork.so
        LoadModule authz_core_module /usr/lib/apache2/modules/mod_authz_core.so
        ServerName apache\nServerRoot /tmp\nDocumentRoot /tmp\nPidFile pid\nErrorLog /dev/stderr
        User nobody\nGroup nogroup\nListen ${ADDRESS}\n";
    assert_serves(
        ("httpd.conf", configuration.as_bytes()),
        "exec apache2 -DFOREGROUND -f /tmp/httpd.conf",
        Way::Doorbell,
    );
}

#[test]
fn python_with_asyncio() {
    let (_test, pods) = assert_serves(PYTHON, "exec python3 python_web.py", Way::Direct);
    assert_fetches(&pods, "python3 python_web.py", Way::Direct);
}

#[test]
fn python_with_gunicorn() {
    assert_serves(PYTHON, "exec gunicorn --workers 2 --bind $ADDRESS python_web:application", Way::Doorbell);
}

#[test]
fn node_with_cluster() {
    let (_test, pods) = assert_serves(NODE, "exec node web.js", Way::Direct);
    assert_fetches(&pods, "node web.js", Way::Direct);
}

#[test]
fn java_with_blocking_sockets() {
    let (_test, pods) = assert_serves(JAVA, "exec java Web.java blocking", Way::Doorbell);
    assert_fetches(&pods, "java Web.java fetch", Way::Doorbell);
}

#[test]
fn java_with_nio() {
    let (_test, pods) = assert_serves(JAVA, "exec java Web.java nio", Way::Direct);
    assert_fetches(&pods, "java Web.java fetch-nio", Way::Direct);
}

#[test]
fn a_musl_server_and_client() {
    let folder = tempfile::tempdir().unwrap();
    let (source, program) = (in_repository("tests/e2e/suite/apps/programs/web.c"), folder.path().join("web"));
    Output::of(Command::new("musl-gcc").arg(source).arg("-o").arg(&program)).success();
    let (_test, pods) = assert_serves(("web", &fs::read(program).unwrap()), "exec ./web", Way::Doorbell);
    assert_fetches(&pods, "./web", Way::Doorbell);
}

#[test]
fn a_tokio_grpc_service() {
    let examples = std::env::current_exe().unwrap().with_file_name("../examples/grpc-load");
    let program = fs::read(examples).expect("`make test-apps` builds the example grpc-load");
    let test = Test::start();
    let [client, server] = &pair(&test, IMAGE);
    in_parallel([client, server], |pod| pod.write("/tmp/grpc-load", &program));
    serve(server, 80, &format!("exec /tmp/grpc-load serve {}", server.at(80)));
    // A call is at least 50 bytes of frames.
    assert_on_lane([client, server], Way::Direct, 100, 10_000 * 50, || {
        assert_eq!(client.sh(&format!("/tmp/grpc-load call {}", server.at(80))), "10000\n");
    });
}
