//! From the released version to this one, to another build of this one, and back, under live traffic.
//!
//! It needs a lab without hostlane, and what `tests/e2e/upgrade-images` builds.

mod scene;

use std::collections::BTreeSet;

use hostlane_e2e::*;

use crate::scene::{Scene, replace};

static HOSTILE: Module = Module { name: "hostile", source: include_str!("hostile.py"), imports: &[&ECHO] };

const BANDWIDTH: f64 = 20e6;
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
    shimless: [Pod; 2],
    addresses: Value,
}

impl Generation {
    fn start(test: &Test, tag: &str) -> Self {
        let named = |role| pod(&format!("{role}-{tag}"));
        let limited = named("limited").annotate("kubernetes.io/egress-bandwidth", &BANDWIDTH.to_string());
        let [near, far, limited] = test.pods([named("near"), named("far").on(1), limited]);
        near.serve(80);
        far.serve(80);
        far.serve_by(81, Accept::Blocking);
        let trapped = [near.trapped(), far.trapped()];
        trapped[1].serve(82);
        near.await_path(far.at(80), Path::Lane);
        let shimless = [83, 84].map(|port| far.serve_without_shim(port));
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

/// What flows through a generation of pods from its start to the end of the test.
struct Load<'a> {
    pods: &'a Generation,
    held: Vec<Held<'a>>,
    traffic: Vec<Traffic<'a>>,
    flood: Flood<'a>,
}

impl<'a> Load<'a> {
    fn start(pods: &'a Generation, scene: &'a Scene) -> Self {
        let (near, far) = (&pods.near, &pods.far);
        let mut held = vec![Held::open(near, &pods.shimless[0], far.at(83), Path::Relay)];
        let mut traffic = vec![Traffic::start(near, far.at(84), Path::Relay)];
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
        // Either version's CLI understands either version's routers.
        scene.test.hostlane("check").success();
        shell(&format!("{0} check && {0} status && {0} pods -A", released("hostlane"))).success();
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
    }
}

/// One node at a time, and the controller in between, so that every mix of versions has its turn.
fn upgrade(loads: &[&Load], scene: &Scene, tag: &str) {
    let pause = |paused| api::patch(&Component::Controller.workload(), json!({"spec": {"paused": paused}}));
    Load::through(loads, scene, &format!("the first node goes to {tag}"), || {
        pause(true);
        install(tag);
        replace_router(scene, 0, tag);
    });
    Load::through(loads, scene, &format!("the controller goes to {tag}"), || {
        pause(false);
        Component::Controller.await_rollout();
    });
    Load::through(loads, scene, &format!("the second node goes to {tag}"), || replace_router(scene, 1, tag));
}

#[test]
fn pods_connections_policy_and_limits_outlast_two_upgrades_and_a_rollback() {
    install("released");
    let scene = Scene::set();
    api::patch(&Component::Router.workload(), json!({"spec": {"updateStrategy": {"type": "OnDelete"}}}));
    let old = Generation::start(&scene.test, "released");
    let old = Load::start(&old, &scene);
    upgrade(&[&old], &scene, "dev");

    let new = Generation::start(&scene.test, "dev");
    let new = Load::start(&new, &scene);
    upgrade(&[&old, &new], &scene, "next");
    scene.test.pods([pod("next")])[0].await_path(old.pods.far.at(80), Path::Lane);

    Load::through(&[&old, &new], &scene, "everything goes back to released", || {
        install("released");
        Component::Controller.await_rollout();
        replace(Component::Router);
    });
    Load::finish([old, new], &scene.test);
    // The keepers that were replaced stayed only for their relays.
    for shell in &scene.shells {
        eventually("one keeper", || check(shell.processes(KEEPER).len() == 1, shell.processes(KEEPER)));
    }
}
