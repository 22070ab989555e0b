//! The controller loses the API server, its authority or its descriptors.

use std::net::{SocketAddr, TcpStream};

use hostlane_e2e::cluster::system_namespace;
use hostlane_e2e::*;

use crate::scene::{Scene, replace};

/// The user that the controller runs as. The kubelet keeps its own connections.
const CONTROLLER: &str = "meta skuid 65532 tcp dport { 443, 6443 }";

#[test]
fn the_routers_of_a_replica_that_loses_the_api_server_move_to_one_that_has_it() {
    let scene = Scene::set();
    let followers =
        |node: usize| scene.shells[node].gauge(Component::Controller, "hostlane_controller_routers");
    let cut = &scene.shells[usize::from(followers(1) > followers(0))];
    let [other] = scene.test.pods([pod("other")]);
    other.serve(80);
    // A server on each node, whichever router follows that replica.
    let held =
        [&scene.server, &other].map(|server| Held::open(&scene.client, server, server.at(80), Path::Lane));
    let _cut = cut.firewall("output", &format!("{CONTROLLER} drop"));
    scene.test.policy("known", json!({"podSelector": {}}));
    for server in [&scene.server, &other] {
        scene.client.await_failure(server.at(80), "ETIMEDOUT");
    }
    held.iter().for_each(Held::assert_cut);
    // Its watches may have brought the change, unacknowledged.
    eventually("the replica to give up its routers", || {
        let state = ["synced", "routers"]
            .map(|name| cut.gauge(Component::Controller, &format!("hostlane_controller_{name}")));
        check(state == [Some(0); 2], state)
    });
    scene.test.pods([pod("later"), pod("later-too").on(1)]);
}

#[test]
fn while_the_api_server_is_silent_the_last_policy_holds_and_shows_its_age_and_soon_after_changes_land() {
    let scene = Scene::set();
    let (test, address) = (&scene.test, scene.server.at(80));
    // The connections that exist never hear again, as when the server's machine loses power.
    let _dead = scene.shells.each_ref().map(|shell| {
        let sockets = shell.sh(
            "ss -Htne state established | awk '/uid:65532/ && /:443 / { sub(/.*:/, \"\", $3); print $3 }'",
        );
        let ports = sockets.lines().collect::<Vec<_>>().join(", ");
        shell.firewall("prerouting", &format!("tcp sport 6443 tcp dport {{ {ports} }} drop"))
    });
    scene.ride_out(|| {
        let outage =
            scene.shells.each_ref().map(|shell| shell.firewall("output", &format!("{CONTROLLER} drop")));
        assert!(test.await_check(1, "controller", "fail").contains(" s old"));
        let status = &test.ask(&format!("status {}", nodes()[1].name))["items"][0];
        assert!(
            status["controllerConnected"] == false && status["policyAgeSeconds"].as_u64() >= Some(30),
            "{status}"
        );
        assert!(scene.shells[1].gauge(Component::Router, "hostlane_policy_age_seconds") >= Some(30));
        assert_eq!(scene.client.connect(address).path(), Path::Lane);
        drop(outage);
        test.pods([pod("later").on(1)]);
    });
}

#[test]
fn the_authority_is_restored_when_its_objects_are_deleted_or_damaged() {
    let scene = Scene::set();
    let path = |kind: &str| format!("/api/v1/namespaces/{}/{kind}/hostlane-ca", system_namespace());
    let stored =
        || ["secrets", "configmaps"].map(|kind| api::get(&path(kind)).map(|object| object["data"].clone()));
    let intact = stored();
    let await_repair = || eventually("the same authority", || check(stored() == intact, "it differs"));
    scene.ride_out(|| {
        api::delete(&path("configmaps"));
        await_repair();
        api::patch(&path("configmaps"), json!({"data": {"ca.crt": "garbled"}}));
        await_repair();

        // No replica may see the gap, or it would fill it first.
        let frozen = Undo::by(|| scene.shells.iter().for_each(|shell| shell.signal("hostlane-controller", "CONT")));
        scene.shells.iter().for_each(|shell| shell.signal("hostlane-controller", "STOP"));
        api::delete(&path("secrets"));
        let secret = |kind| {
            let metadata = json!({"namespace": system_namespace(), "name": "hostlane-ca", "annotations": {"kubernetes.io/service-account.name": "default"}});
            json!({"apiVersion": "v1", "kind": "Secret", "type": kind, "metadata": metadata, "stringData": {"ca.key": "garbled"}})
        };
        let stolen = secret("kubernetes.io/service-account-token");
        let user = format!("system:serviceaccount:{}:hostlane-controller", system_namespace());
        let refusal = shell(&format!("kubectl apply --server-side --as {user} -f - <<<'{stolen}'"));
        assert!(refusal.stderr.contains("must be of type Opaque"), "{refusal:?}");
        api::apply(&secret("Opaque"));
        drop(frozen);
        await_repair();

        // A replica that starts meanwhile must not make another.
        api::delete(&path("secrets"));
        api::delete(&Component::Controller.selection_on(0));
        Component::Controller.await_rollout();
        await_repair();
        replace(Component::Router);
    });
}

#[test]
fn idle_connections_from_outside_do_not_keep_routers_from_the_controller() {
    let scene = Scene::set();
    // The limit with which a container runtime starts a process.
    for shell in &scene.shells {
        let pid = shell.processes("hostlane-controller")[0];
        let limits = shell.sh(&format!("grep 'open files' /proc/{pid}/limits"));
        let limits: Vec<_> = limits.split_whitespace().filter_map(|word| word.parse::<u64>().ok()).collect();
        assert_eq!(limits[0], limits[1], "the soft limit was not raised");
        shell.sh(&format!(
            "setpriv --reuid 65532 --regid 65532 --clear-groups prlimit --pid {pid} --nofile=400:"
        ));
    }
    let _restore = Undo::by(|| replace(Component::Controller));
    let ports = (0..900).map(|index| SocketAddr::new(nodes()[index % 2].address, 9640));
    let _idle: Vec<_> = ports.map(|port| TcpStream::connect(port).unwrap()).collect();
    for shell in &scene.shells {
        let open =
            shell.sh(&format!("ls /proc/{}/fd", shell.processes("hostlane-controller")[0])).lines().count();
        assert!(open < 300, "the controller holds {open} descriptors");
    }
    replace(Component::Router);
    scene.test.pods([pod("later")])[0].await_path(scene.server.at(80), Path::Lane);
}
