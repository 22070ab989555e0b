//! The certificate authority is supplied, rotated, or replaced behind one node's back.

use hostlane_e2e::cluster::system_namespace;
use hostlane_e2e::*;

use crate::faults::assert_check_fails;
use crate::prometheus::Prometheus;

/// Runs `script` where ca.crt and ca.key hold a new authority, made as docs/install.md says. Returns the certificate.
fn with_new_authority(script: &str) -> String {
    let command = r"sed -n '/^openssl req/,/[^\\]$/p' docs/install.md";
    let make = format!("make=$({command}); cd $(mktemp -d); trap 'rm -r $PWD' EXIT; eval \"$make\"");
    shell(&format!("{make}; {{ {script} --namespace {}; }} >&2; cat ca.crt", system_namespace())).success()
}

fn trusted() -> String {
    let map = api::get(&format!("/api/v1/namespaces/{}/configmaps/hostlane-ca", system_namespace()));
    api::text(&map.unwrap()["data"]["ca.crt"]).into()
}

#[test]
fn a_supplied_authority_takes_over_with_no_outage() {
    let test = Test::exclusive();
    let [client, server, shells @ ..] =
        test.pods([pod("client"), pod("server").on(1).serving(80), node_shell(0), node_shell(1)]);
    let (original, secret) = (trusted(), format!("/api/v1/namespaces/{}/secrets/own", system_namespace()));
    let _changed = Release::change("authority.secret=own,authority.stepSeconds=15");
    eventually("the missing Secret to be named", || {
        check(test.logs(Component::Controller).contains("own cannot be the authority"), "it is not")
    });
    assert_eq!(trusted(), original);

    let (prometheus, traffic) = (Prometheus::start(), Traffic::start(&client, server.at(80), Path::Lane));
    let _remove = Undo::by(|| api::delete(&secret));
    let supplied = with_new_authority("kubectl create secret tls own --cert ca.crt --key ca.key");
    let mut round = 0;
    within(2 * TIMEOUT, "both routers to trust the supplied authority alone", || {
        // A kubelet updates a pod's ConfigMap when the pod changes. The default step waits for its own round instead.
        round += 1;
        let routers = "pods --selector app.kubernetes.io/component=router --overwrite";
        shell(&format!("kubectl annotate --namespace {} {routers} round={round}", system_namespace()))
            .success();
        let held = shells.each_ref().map(|shell| shell.sh("cat /proc/1/root/run/hostlane/credentials.json"));
        let held = held.map(|json| serde_json::from_str::<Value>(&json).unwrap()["authority"].take());
        check(held.iter().all(|authority| *authority == supplied), trusted())
    });
    let report = traffic.assert_undisturbed();
    assert!(report.overlay * 100 < report.lane, "{report:?}");
    assert_eq!(prometheus.query(r#"max_over_time(ALERTS{alertstate="firing"}[1h])"#), [Value::Null; 0]);
    prometheus.await_query(r#"hostlane_certificate_expiry_seconds{certificate="authority"} < 3651 * 86400"#);
    api::delete(&Component::Router.selection_on(0));
    Component::Router.await_rollout();
    client.await_path(server.at(80), Path::Lane);
}

#[test]
fn routers_under_different_authorities_are_told_apart_from_a_closed_port() {
    let (test, prometheus) = (Test::exclusive(), Prometheus::start());
    let shells = test.pods([node_shell(0), node_shell(1)]);
    let mend = Undo::by(|| {
        api::delete(&Component::Router.selection());
        Component::Router.await_rollout();
    });
    let cut_off = shells[1].firewall("output", "tcp dport 9640 tcp flags syn drop");
    let frozen = Undo::by(|| shells.iter().for_each(|shell| shell.signal("hostlane-controller", "CONT")));
    shells.iter().for_each(|shell| shell.signal("hostlane-controller", "STOP"));
    api::delete(&format!("/api/v1/namespaces/{}/secrets/hostlane-ca", system_namespace()));
    let other =
        with_new_authority("kubectl create secret generic hostlane-ca --from-file ca.crt --from-file ca.key");
    drop(frozen);
    eventually("the other authority", || check(trusted() == other, trusted()));
    api::delete(&Component::Router.selection_on(0));

    prometheus.await_alert("HostlaneLaneBlocked", 0);
    assert_check_fails(&test, 0, "peers", "certificate");
    assert!(test.hostlane("status").success().contains(": certificate"));
    drop((cut_off, mend));
    prometheus.await_calm(&test);
}
