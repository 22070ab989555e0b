//! Every scenario, probed between nine pods on two ports and two protocols, with the path of each probe.

use std::net::SocketAddr;

use hostlane_e2e::*;

use super::scenarios::{self, Flow};

const PODS: [&str; 9] = ["xa", "xb", "xc", "ya", "yb", "yc", "za", "zb", "zc"];
const PORTS: [(u16, bool); 4] = [(80, false), (81, false), (80, true), (81, true)];

fn index(name: &str) -> usize {
    PODS.iter().position(|&pod| pod == name).unwrap()
}

fn spec(name: &str, path: Path) -> PodSpec {
    let ports = PORTS.map(|(port, udp)| {
        let protocol = if udp { "UDP" } else { "TCP" };
        let number = if name.ends_with('c') { 161 - port } else { port };
        json!({"name": format!("{}-{port}", protocol.to_lowercase()), "containerPort": number, "protocol": protocol})
    });
    pod(&name[1..]).on(index(name) % 2).path(path).container(json!({"ports": ports}))
}

/// Probes from one pod, and describes each outcome that differs from the table.
fn mismatches(pods: &[Pod], from: &'static str, expected: impl Fn(&Flow) -> Option<Path>) -> Vec<String> {
    let flows = PODS.map(|to| PORTS.map(|(port, udp)| Flow { from, to, port, udp }));
    let flows = flows.as_flattened();
    let address = |flow: &Flow| -> SocketAddr { pods[index(flow.to)].at(flow.port) };
    let outcomes = pods[index(from)]
        .probe(flows.iter().map(|flow| Target { udp: flow.udp, ..Target::hasty(address(flow)) }));
    let compare = |(flow, outcome): (&Flow, Outcome)| {
        let seen = outcome.map(|connection| connection.path());
        let wanted = expected(flow);
        let is_right = seen
            .as_ref()
            .map_or_else(|error| wanted.is_none() && is_error(error, "ETIMEDOUT"), |it| Some(*it) == wanted);
        let protocol = if flow.udp { "UDP" } else { "TCP" };
        (!is_right)
            .then(|| format!("\n{from} to {}:{}/{protocol}: {seen:?}, not {wanted:?}", flow.to, flow.port))
    };
    flows.iter().zip(outcomes).filter_map(compare).collect()
}

/// Where kube-router allows more than Kubernetes says, which `holds_on_the_overlay` confirms. The lane is withheld there.
fn base_lets_through(scenario: &str, Flow { from, to, udp, .. }: &Flow) -> bool {
    let (from_x, to_x) = (from.starts_with('x'), to.starts_with('x'));
    // It takes a named egress port with no peer for every port, and a rule of one direction for both.
    let by_port = scenario.starts_with("a named port") && from.starts_with('y') && !udp && !to_x;
    let by_one_side = scenario.starts_with("both sides") && from_x && to_x && (*from == "xa" || *to == "xb");
    over_kube_router() && (by_port || by_one_side)
}

fn holds_with(path_of: fn(&str) -> Path) {
    let test = Test::start();
    let others = [Namespace::create(), Namespace::create()];
    let namespaces = [&*test, &others[0], &others[1]];
    let namespace = |letter: char| namespaces["xyz".find(letter).unwrap()];
    let pods = in_parallel(PODS, |name| {
        let home = namespace(name.chars().next().unwrap());
        home.label("ns", Some(&name[..1]));
        let [pod] = home.pods([spec(name, path_of(name))]);
        pod.serve(80);
        pod.serve(81);
        pod
    });
    let block = |name: &str| {
        let address = pods[index(name)].address();
        format!("{address}/{}", if address.is_ipv4() { 32 } else { 128 })
    };

    for scenario in scenarios::all(block) {
        namespaces.iter().for_each(|namespace| namespace.delete_policies());
        for (number, (letter, policy)) in scenario.policies.into_iter().enumerate() {
            namespace(letter).policy(&format!("policy-{number}"), policy);
        }
        let expected = |flow: &Flow| {
            let own = flow.from == flow.to;
            let lane = !flow.udp && !own && [flow.from, flow.to].map(path_of) == [Path::Lane; 2];
            let allowed = own || (scenario.allows)(flow);
            (allowed.then_some(if lane { Path::Lane } else { Path::Overlay })).or(base_lets_through(
                scenario.name,
                flow,
            )
            .then_some(Path::Overlay))
        };
        in_parallel(PODS, |from| {
            eventually(&format!("the table of '{}'", scenario.name), || {
                let wrong = mismatches(&pods, from, expected);
                if wrong.is_empty() { Ok(()) } else { Err(wrong.concat()) }
            })
        });
    }
}

#[test]
fn holds_on_the_lane() {
    holds_with(|_| Path::Lane);
}

#[test]
fn holds_on_the_overlay() {
    holds_with(|_| Path::Overlay);
}

#[test]
fn holds_with_both_paths_mixed() {
    holds_with(|name| if matches!(name, "xb" | "yc" | "za" | "zb") { Path::Overlay } else { Path::Lane });
}
