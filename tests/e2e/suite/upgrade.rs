//! From the released version to this one, to another build of this one, and back, under live traffic.
//!
//! It needs a lab without hostlane, and what `tests/e2e/upgrade-images` builds.

mod scene;

use std::collections::BTreeSet;

use hostlane_e2e::*;

use crate::scene::{Scene, replace};

static HOSTILE: Module = Module { name: "hostile", source: include_str!("hostile.py"), imports: &[&ECHO] };

const BANDWIDTH: f64 = 20e6;
const FIRST_RELAYED: u16 = 100;
/// As the changelog has it.
const ROLLBACK_STEP: &str = "nsenter --net=/run/hostlane/lane.netns ss --kill --tcp
    ip link delete hostlane.lane
    umount --lazy /run/hostlane/lane.netns";
const KEEPER: &str = "hostlane-keeper";

fn released(path: &str) -> String {
    format!("{}/{path}", std::env::var("HOSTLANE_RELEASED").expect("`make test-upgrade` sets it"))
}

/// With the command that the docs give.
fn install(tag: &str) {
    let chart = if tag == "released" { released("chart") } else { "deploy/helm/hostlane".into() };
    shell(&format!(
        "helm upgrade --install hostlane {chart} --namespace kube-system --reset-then-reuse-values \
         --values tests/e2e/values.yaml --set image.tag={tag}"
    ))
    .success();
}

/// Replaces one node's router, and waits until a keeper of that router's build has taken over.
fn replace_router(scene: &Scene, node: usize, tag: &str) {
    let shell = &scene.shells[node];
    let builds = || -> BTreeSet<_> {
        let checksum = |pid| shell.run(&["sh", "-c", &format!("cksum </proc/{pid}/exe")]).stdout;
        shell.processes(KEEPER).into_iter().map(checksum).collect()
    };
    let (before, pids) = (builds(), shell.processes(KEEPER));
    api::delete(&Component::Router.selection_on(node));
    eventually("the new router", || {
        let pods = api::list(&Component::Router.selection_on(node));
        let is_new = |pod: &Value| api::text(&pod["spec"]["containers"][0]["image"]).ends_with(tag);
        check(matches!(&pods[..], [pod] if is_new(pod) && api::is_ready(pod)), "it is not ready")
    });
    let router = shell.processes("hostlane-router")[0];
    let shipped = shell.sh(&format!("cksum </proc/{router}/root/usr/lib/hostlane/{KEEPER}"));
    let newest = shell.processes(KEEPER).into_iter().find(|pid| !pids.contains(pid)).expect("a new keeper");
    assert_eq!(shell.sh(&format!("cksum </proc/{newest}/exe")), shipped);
    assert!(before != [shipped].into(), "the two builds have the same keeper");
}

/// Pods of one version, with connections of every kind from the first node to the second, and back.
struct Generation {
    near: Pod,
    far: Pod,
    limited: Pod,
    /// The same two pods, without the shim and under the seccomp filter.
    trapped: [Pod; 2],
    /// Two for each load, since a listener leaves the lane after its first relay.
    shimless: Vec<Pod>,
    addresses: Value,
}

impl Generation {
    fn start(test: &Test, tag: &str, loads: u16) -> Self {
        let named = |role| pod(&format!("{role}-{tag}"));
        let limited = named("limited").annotate("kubernetes.io/egress-bandwidth", &BANDWIDTH.to_string());
        let [near, far, limited] = test.pods([named("near"), named("far").on(1), limited]);
        near.serve(80);
        far.serve(80);
        far.serve_by(81, Accept::Blocking);
        let trapped = [near.trapped(), far.trapped()];
        trapped[1].serve(82);
        near.await_path(far.at(80), Path::Lane);
        let shimless = (0..2 * loads).map(|index| far.serve_without_shim(FIRST_RELAYED + index)).collect();
        let addresses = json!([&near, &far, &limited].map(|pod| pod.sh("ip -brief address show eth0")));
        Self { near, far, limited, trapped, shimless, addresses }
    }

    fn routes<'a>(&'a self, scene: &'a Scene) -> [(&'a Pod, &'a Pod, u16, Path); 5] {
        let Self { near, far, trapped, .. } = self;
        [
            (near, far, 80, Path::Lane),
            (far, near, 80, Path::Lane),
            (near, far, 81, Path::Lane),
            (&trapped[0], &trapped[1], 82, Path::Lane),
            (&scene.opted_out, far, 80, Path::Overlay),
        ]
    }

    /// Its pods are as they were, and new connections of every kind take their path.
    fn assert_well(&self, scene: &Scene) {
        let pods = [&self.near, &self.far, &self.limited];
        assert_eq!(json!(pods.map(|pod| pod.sh("ip -brief address show eth0"))), self.addresses);
        for (client, server, port, path) in self.routes(scene) {
            client.await_path(server.at(port), path);
            client.assert_transfer(server.at(port), path);
        }
    }
}

/// What flows through a generation of pods.
struct Load<'a> {
    pods: &'a Generation,
    held: Vec<Held<'a>>,
    traffic: Vec<Traffic<'a>>,
    flood: Flood<'a>,
}

impl<'a> Load<'a> {
    fn start(pods: &'a Generation, scene: &'a Scene, number: u16) -> Self {
        let (near, far, relayed) = (&pods.near, &pods.far, FIRST_RELAYED + 2 * number);
        pods.assert_well(scene);
        let mut held =
            vec![Held::open(near, &pods.shimless[usize::from(2 * number)], far.at(relayed), Path::Relay)];
        let mut traffic = vec![Traffic::start(near, far.at(relayed + 1), Path::Relay)];
        for (client, server, port, path) in pods.routes(scene) {
            held.push(Held::open(client, server, server.at(port), path));
            // So many short connections would rightly move the blocking server to the overlay.
            traffic.extend((port != 81).then(|| Traffic::start(client, server.at(port), path)));
        }
        Self { pods, held, traffic, flood: Flood::start(&pods.limited, far, 80, Path::Lane, 2) }
    }

    fn through(loads: &[&Self], scene: &Scene, step: &str, change: impl FnOnce()) {
        eprintln!("{step}");
        let before: Vec<_> = loads.iter().map(|load| load.flood.read()).collect();
        scene.ride_out(change);
        for (load, before) in loads.iter().zip(before) {
            load.held.iter().for_each(Held::assert_alive);
            load.pods.assert_well(scene);
            let rate = load.flood.read().rate_since(before);
            assert!(0.0 < rate && rate < 1.06 * BANDWIDTH, "{rate} bit/s under a limit of {BANDWIDTH}");
        }
        assert_checks_pass(scene);
    }

    /// For a change that moves a node's host sockets to another namespace. That resets its lane connections, at
    /// both ends. Nothing else breaks, no new connection fails, and policy holds.
    fn across(self, scene: &Scene, step: &str, change: impl FnOnce()) {
        eprintln!("{step}");
        let intrusion = Traffic::short(&scene.stranger, Target::hasty(scene.server.at(80)));
        self.flood.stop();
        change();
        self.pods.assert_well(scene);
        for held in &self.held {
            if held.connection.path() == Path::Overlay { held.assert_alive() } else { held.assert_cut() }
        }
        let reports = Vec::from_iter(self.traffic.into_iter().map(Traffic::stop));
        assert!(
            reports.iter().all(|it| it.failed.is_empty() && (it.lane > 0 || it.overlay > 0)),
            "{reports:?}"
        );
        assert!(reports.last().is_some_and(|overlay| overlay.broken.is_empty()), "{reports:?}");
        let intrusion = intrusion.stop();
        assert!(intrusion.lane + intrusion.overlay == 0 && !intrusion.failed.is_empty(), "{intrusion:?}");
        assert_checks_pass(scene);
    }

    /// Nothing has broken or failed, and policy can still cut all of it.
    fn finish(loads: [Self; 2], test: &Test) {
        let mut held = Vec::new();
        for load in loads {
            load.flood.stop();
            load.traffic.into_iter().for_each(|traffic| drop(traffic.assert_undisturbed()));
            held.extend(load.held);
        }
        test.policy("deny", json!({"podSelector": {}}));
        held.iter().for_each(Held::assert_cut);
        test.policy("deny", json!({"podSelector": {"matchLabels": {"pod": "none"}}}));
    }
}

/// Either version's CLI understands either version's routers.
fn assert_checks_pass(scene: &Scene) {
    scene.test.hostlane("check").success();
    shell(&format!("{0} check && {0} status && {0} pods -A", released("hostlane"))).success();
}

/// One node at a time, and the controller in between, so that every mix of versions has its turn.
fn steps<'a>(scene: &'a Scene, tag: &'a str) -> [(String, Box<dyn FnOnce() + 'a>); 3] {
    let pause = |paused| api::patch(&Component::Controller.workload(), json!({"spec": {"paused": paused}}));
    let first = move || {
        pause(true);
        install(tag);
        replace_router(scene, 0, tag);
    };
    let controller = move || {
        pause(false);
        Component::Controller.await_rollout();
    };
    [
        (format!("the first node goes to {tag}"), Box::new(first)),
        (format!("the controller goes to {tag}"), Box::new(controller)),
        (format!("the second node goes to {tag}"), Box::new(move || replace_router(scene, 1, tag))),
    ]
}

/// The host sockets that `hostile` took under the released version are the node's own, and of no use to it.
fn assert_guarded(hostile: &Pod, scene: &Scene) {
    scene.shells[0].serve(18080);
    hostile.await_path(scene.server.at(80), Path::Lane);
    let tries = |function, arguments| hostile.call::<bool>(&HOSTILE, function, arguments);
    assert!(!tries("binds", json!({"port": 18081})) && !tries("marks", json!({})));
    for host in [[127, 0, 0, 1].into(), nodes()[0].address] {
        assert!(!tries("connects", json!({"host": host, "port": 18080})), "it reached {host}");
    }
    assert!(!tries("connects", json!({"host": scene.server.address(), "port": 80})), "it used a grant");
}

#[test]
fn pods_connections_policy_and_limits_outlast_two_upgrades_and_a_rollback() {
    install("released");
    let scene = Scene::set();
    api::patch(&Component::Router.workload(), json!({"spec": {"updateStrategy": {"type": "OnDelete"}}}));
    let (old, [hostile]) = (Generation::start(&scene.test, "released", 4), scene.test.pods([pod("hostile")]));
    hostile.await_path(scene.server.at(80), Path::Lane);
    hostile.call::<()>(&HOSTILE, "take", json!({"host": scene.server.address(), "port": 80}));

    let [first, controller, second] = steps(&scene, "dev");
    Load::start(&old, &scene, 0).across(&scene, &first.0, first.1);
    assert_guarded(&hostile, &scene);
    let mixed = Load::start(&old, &scene, 1);
    Load::through(&[&mixed], &scene, &controller.0, controller.1);
    mixed.across(&scene, &second.0, second.1);

    let new = Generation::start(&scene.test, "dev", 1);
    let loads = [Load::start(&old, &scene, 2), Load::start(&new, &scene, 0)];
    for (step, change) in steps(&scene, "next") {
        Load::through(&loads.each_ref(), &scene, &step, change);
    }
    scene.test.pods([pod("next")])[0].await_path(old.far.at(80), Path::Lane);
    Load::finish(loads, &scene.test);

    Load::start(&old, &scene, 3).across(&scene, "everything goes back to released", || {
        install("released");
        Component::Controller.await_rollout();
        replace(Component::Router);
        scene
            .shells
            .iter()
            .for_each(|shell| drop(shell.under(&["nsenter", "--target=1", "--mount"]).sh(ROLLBACK_STEP)));
    });
    new.assert_well(&scene);
    scene.ride_out(|| ());
    // The keepers that were replaced stayed only for their relays.
    for shell in &scene.shells {
        eventually("one keeper", || check(shell.processes(KEEPER).len() == 1, shell.processes(KEEPER)));
    }
}
