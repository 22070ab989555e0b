//! The same workloads on lane pods and overlay pods at once, under a seeded random schedule of faults.

use std::thread::sleep;
use std::time::{Duration, Instant};

use hostlane_e2e::*;

use crate::scene::{Scene, replace};

const LENGTH: Duration = Duration::from_secs(30 * 60);

#[derive(Clone, Copy, Debug)]
enum Fault {
    Stall(&'static str),
    Kill(&'static str),
    /// Every packet between the nodes is lost.
    Loss,
    /// `lane.ports` is changed, which replaces both routers.
    Setting,
}

const FAULTS: [Fault; 7] = [
    Fault::Stall("hostlane-router"),
    Fault::Stall("hostlane-keeper"),
    Fault::Kill("hostlane-router"),
    Fault::Kill("hostlane-keeper"),
    Fault::Loss,
    Fault::Loss,
    Fault::Setting,
];

impl Fault {
    fn strike(self, scene: &Scene, release: &Release, random: &mut fastrand::Rng) {
        let node = random.usize(..2);
        let shell = &scene.shells[node];
        match self {
            Self::Stall(program) => {
                let stalled = shell.processes(program);
                let signal = |name| {
                    stalled
                        .iter()
                        .for_each(|pid| drop(shell.run(&["sh", "-c", &format!("kill -{name} {pid}")])))
                };
                let _resume = Undo::by(|| signal("CONT"));
                signal("STOP");
                sleep(Duration::from_millis(random.u64(200..6000)));
            }
            Self::Kill(program) => {
                shell.signal(program, "KILL");
                // The kubelet would wait longer and longer before each restart.
                if program == "hostlane-router" {
                    replace(Component::Router);
                }
            }
            Self::Loss => {
                let (other, lane) = (nodes()[1 - node].address, shell.in_lane());
                let rule = format!("{} saddr {other} drop", if other.is_ipv4() { "ip" } else { "ip6" });
                let _cut = [shell, &lane].map(|it| it.firewall("prerouting", &rule));
                sleep(Duration::from_millis(random.u64(100..1500)));
            }
            Self::Setting => {
                let first = 61_000 + 500 * random.u16(..6);
                release.install(&format!("lane.ports={first}-{}", first + 999));
            }
        }
    }

    /// A client has one connection in setup at a time, and a keeper that stalls for long is killed.
    fn in_mid_setup(self) -> usize {
        matches!(self, Self::Kill(_) | Self::Stall("hostlane-keeper")).into()
    }
}

/// A server with an event loop and a blocking one, and clients on its own node and the other.
fn workloads<'a>([near, far, server]: &'a [Pod; 3], path: Path) -> Vec<Traffic<'a>> {
    let routes = [(near, 80), (far, 80), (far, 81)];
    // After many short connections, two of these rightly take the overlay for a minute.
    let start = |(index, (client, port)): (usize, (&'a Pod, u16))| match index {
        1 => Traffic::start(client, server.at(port), path),
        _ => Traffic::short(client, server.at(port)),
    };
    routes.into_iter().enumerate().map(start).collect()
}

#[test]
fn no_request_fails_on_the_lane_in_a_fault_that_the_overlay_survives() {
    let seed = std::env::var("SEED").map_or(1, |seed| seed.parse().expect("SEED is a number"));
    let (scene, release, mut random) = (Scene::set(), Release::find(), fastrand::Rng::with_seed(seed));
    let _restore = Undo::by(|| release.install(""));
    let paths = [Path::Lane, Path::Overlay];
    let twins = paths.map(|path| {
        let named = |role| pod(&format!("{role}-{path:?}").to_lowercase()).path(path);
        let pods = scene.test.pods([named("near").on(1), named("far"), named("server").on(1)]);
        pods[2].serve(80);
        pods[2].serve_by(81, Accept::Blocking);
        pods
    });
    let held = [0, 1].map(|twin| {
        let [near, far, server] = &twins[twin];
        [(near, 80), (far, 81)].map(|(client, port)| Held::open(client, server, server.at(port), paths[twin]))
    });
    let intrusion = Traffic::short(&scene.stranger, Target::hasty(scene.server.at(80)));

    let (began, mut on_lane) = (Instant::now(), 0);
    while began.elapsed() < LENGTH {
        let fault = FAULTS[random.usize(..FAULTS.len())];
        let traffic = [0, 1].map(|twin| workloads(&twins[twin], paths[twin]));
        sleep(Duration::from_millis(random.u64(100..1000)));
        fault.strike(&scene, &release, &mut random);
        sleep(Duration::from_secs(3));
        let [lane, overlay] = traffic.map(|all| Vec::from_iter(all.into_iter().map(Traffic::stop)));
        eprintln!(
            "{:4} s: {fault:?}: {:?}",
            began.elapsed().as_secs(),
            Vec::from_iter(lane.iter().map(|it| (it.lane, it.overlay, it.failed.len())))
        );
        for (lane, overlay) in lane.iter().zip(&overlay) {
            let is_no_worse = lane.failed.len() <= overlay.failed.len() + fault.in_mid_setup();
            assert!(
                is_no_worse && lane.broken.is_empty(),
                "seed {seed}, {fault:?}: {lane:?}, against {overlay:?}"
            );
            on_lane += lane.lane;
        }
        held.as_flattened().iter().for_each(Held::assert_alive);
    }
    let intrusion = intrusion.stop();
    assert!(intrusion.lane + intrusion.overlay == 0 && !intrusion.failed.is_empty(), "{intrusion:?}");
    assert!(on_lane > 10_000, "only {on_lane} connections took the lane");
}
