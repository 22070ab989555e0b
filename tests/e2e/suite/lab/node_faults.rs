//! A node's disk or ports fail while hostlane restarts.

use hostlane_e2e::*;

use crate::scene::{Scene, replace};
use crate::uninstall::{await_objects, roll_back, uninstall};

/// For processes of the node, and for containers that start afterwards.
fn read_only(folder: &'static str) -> Undo<'static> {
    on_node(1, &format!("mount --bind {folder} {folder}; mount -o remount,bind,ro {folder}")).success();
    Undo::by(move || drop(on_node(1, &format!("umount --lazy {folder}")).success()))
}

const STATE: &str = "/var/lib/hostlane";
const REMOUNT_BIND: u32 = 0x1020;

/// `fault` leaves the server's node without the lane until it is undone.
fn revokes_and_recovers<'a>(scene: &'a Scene, fault: impl FnOnce() -> Undo<'a>) {
    let address = scene.server.at(80);
    let [other] = scene.test.pods([pod("other")]);
    let [doomed, spared] =
        [&scene.client, &other].map(|from| Held::open(from, &scene.server, address, Path::Lane));
    let fault = fault();
    other.await_path(address, Path::Overlay);
    scene.shut_out(&["stranger", "client"]);
    doomed.assert_cut();
    spared.assert_alive();
    drop(fault);
    other.await_path(address, Path::Lane);
    other.assert_transfer(address, Path::Lane);
    spared.assert_alive();
}

#[test]
fn a_router_whose_port_is_taken_still_revokes_and_starts_its_lane_when_the_port_is_free() {
    let scene = Scene::set();
    let mut newcomer = None;
    revokes_and_recovers(&scene, || {
        let squat = "until socat TCP4-LISTEN:9641,reuseaddr,fork /dev/null; do :; done";
        let squatter = scene.shells[1].start(&["sh", "-c", squat]);
        replace(Component::Router);
        assert!(scene.test.await_check(1, "guard", "fail").contains("in use"));
        newcomer = scene.test.many_pods([pod("newcomer").on(1).serving(80)]).pop();
        Undo::by(move || drop(squatter.finish(std::time::Duration::ZERO)))
    });
    // It started while its node had no lane.
    let newcomer = newcomer.unwrap();
    newcomer.await_path(scene.server.at(80), Path::Lane);
    scene.client.await_path(newcomer.at(80), Path::Lane);
    assert_eq!(scene.test.ask("pods --needs-restart")["items"], json!([]));
}

#[test]
fn a_router_on_a_read_only_disk_still_revokes_and_returns_its_pods_to_the_lane_with_the_disk() {
    let scene = Scene::set();
    let _fresh_mounts = Undo::by(|| replace(Component::Router));
    let _disk = read_only(STATE);
    revokes_and_recovers(&scene, || {
        replace(Component::Router);
        assert!(scene.test.await_check(1, "pods", "warn").contains("Read-only"));
        // The router's image has no `mount`.
        let remount = format!(
            "import ctypes, os; libc = ctypes.CDLL(None); assert libc.setns(os.open('/proc/{}/ns/mnt', 0), 0) == 0
assert libc.mount(None, b'{STATE}', None, ctypes.c_ulong({}), None) == 0",
            scene.shells[1].processes("hostlane-router")[0],
            REMOUNT_BIND
        );
        let node = &scene.shells[1];
        Undo::by(move || drop(node.run(&["python3", "-c", &remount]).success()))
    });
}

#[test]
fn a_keeper_on_a_read_only_disk_fails_no_connection_and_serves_again_with_the_disk() {
    let scene = Scene::set();
    scene.server.serve_by(81, Accept::Blocking);
    let address = scene.server.at(81);
    scene.client.await_path(address, Path::Lane);
    let disk = read_only(STATE);
    scene.shells[1].signal("hostlane-keeper", "KILL");
    assert!(scene.test.await_check(1, "pods", "warn").contains("Read-only"));
    scene.client.await_path(address, Path::Overlay);
    scene.client.connect_many(address, 50);
    drop(disk);
    scene.client.await_path(address, Path::Lane);
    scene.client.assert_transfer(address, Path::Lane);
    scene.test.await_check(1, "pods", "pass");
}

#[test]
fn an_uninstall_that_would_fail_on_one_node_names_it_and_changes_nothing_on_any() {
    let scene = Scene::set();
    let routers =
        || Component::Router.pods().iter().map(|pod| pod["metadata"]["uid"].clone()).collect::<Vec<_>>();
    let before = routers();
    scene.ride_out(|| {
        let _disk = read_only("/opt/cni/bin");
        let _mend = Undo::by(|| roll_back(0));
        let refusal = uninstall("");
        let said = refusal.stdout + &refusal.stderr;
        for words in ["nothing was changed", &nodes()[1].name, "Read-only"] {
            assert!(refusal.status != 0 && said.contains(words), "{said}");
        }
        await_objects(|name| !name.contains("uninstall"));
    });
    assert_eq!(routers(), before);
}
