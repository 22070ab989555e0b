//! The backends that each node is given are those among which its kube-proxy would choose.

use hostlane_model::reason::Reason;
use hostlane_model::service::MAX_BACKENDS;
use serde_json::{Value, json};

use crate::world::*;

const FRONTEND: &str = "10.96.0.1:80";

pub fn slice(name: &str, service: &str, port: u16, endpoints: Vec<Value>) -> Value {
    object("EndpointSlice", name)
        .with("metadata.labels", json!({"kubernetes.io/service-name": service}))
        .with("addressType", json!("IPv4"))
        .with("ports", json!([{"port": port}]))
        .with("endpoints", json!(endpoints))
}

fn service(name: &str) -> Value {
    object("Service", name).with("spec", json!({"clusterIPs": ["10.96.0.1"], "ports": [{"port": 80}]}))
}

/// The one backend on a node.
fn on(node: usize) -> Value {
    json!({"addresses": [format!("10.0.{node}.1")], "nodeName": NODES[node]})
}

fn draining(node: usize) -> Value {
    on(node).with("conditions", json!({"ready": false, "serving": true, "terminating": true}))
}

fn using(frontends: &[&str]) -> World {
    let mut world = World::new();
    NODES.into_iter().for_each(|node| drop(world.uses(node, frontends)));
    world
}

fn serving(service: Value, endpoints: Vec<Value>) -> World {
    let mut world = using(&[FRONTEND]);
    world.apply([service, slice("x/web-1", "web", 8080, endpoints)]);
    world
}

fn backends(world: &World, node: &str, frontend: &str) -> Option<Result<Vec<String>, Reason>> {
    let backends = world.routers[node].view.services.get(&frontend.parse().unwrap())?.backends.clone();
    Some(backends.map(|all| all.iter().map(ToString::to_string).collect()))
}

/// For each node, the nodes of its backends, or why it has none.
fn choices(world: &World) -> [String; 3] {
    NODES.map(|node| match backends(world, node, FRONTEND).unwrap() {
        Ok(backends) => backends.iter().map(|backend| backend.split('.').nth(2).unwrap()).collect(),
        Err(reason) => reason.to_string(),
    })
}

#[test]
fn a_named_target_port_can_differ_per_backend() {
    let mut world = serving(service("x/web"), vec![on(0)]);
    world.apply([slice("x/web-2", "web", 9090, vec![on(1)])]);
    assert_eq!(backends(&world, "n2", FRONTEND).unwrap().unwrap(), ["10.0.0.1:8080", "10.0.1.1:9090"]);
}

#[test]
fn ports_are_matched_by_name_and_family_and_only_for_tcp() {
    let ports = |offset: u16| json!([{"name": "a", "port": 80 + offset}, {"name": "b", "port": 81 + offset}, {"name": "c", "port": 82, "protocol": "UDP"}]);
    let mut world = using(&["10.96.0.1:81", "10.96.0.1:82", "[fd96::1]:80"]);
    world.apply([
        service("x/web").with("spec", json!({"clusterIPs": ["10.96.0.1", "fd96::1"], "ports": ports(0)})),
        slice("x/v4", "web", 1, vec![on(0)]).with("ports", ports(8000)),
        slice("x/v6", "web", 1, vec![json!({"addresses": ["fd00:1::1"]})])
            .with("ports", ports(9000))
            .with("addressType", json!("IPv6")),
        slice("y/namesake", "web", 1, vec![on(2)]).with("ports", ports(0)),
    ]);
    assert_eq!(backends(&world, "n0", "10.96.0.1:81").unwrap().unwrap(), ["10.0.0.1:8081"]);
    assert_eq!(backends(&world, "n0", "[fd96::1]:80").unwrap().unwrap(), ["[fd00:1::1]:9080"]);
    assert_eq!(backends(&world, "n0", "10.96.0.1:82"), None);
}

#[test]
fn unready_endpoints_get_nothing_and_draining_ones_only_as_a_last_resort() {
    let unready = on(1).with("conditions", json!({"ready": false, "serving": false, "terminating": true}));
    assert_eq!(choices(&serving(service("x/web"), vec![on(0), unready.clone(), draining(2)])), ["0"; 3]);
    assert_eq!(choices(&serving(service("x/web"), vec![unready.clone(), draining(2)])), ["2"; 3]);
    assert_eq!(choices(&serving(service("x/web"), vec![unready])), ["no-endpoints"; 3]);
    assert_eq!(choices(&serving(service("x/web"), vec![])), ["no-endpoints"; 3]);
}

#[test]
fn an_endpoint_in_two_slices_gets_one_share() {
    let mut world = serving(service("x/web"), vec![on(0), on(1)]);
    world.apply([slice("x/web-2", "web", 8080, vec![on(0), draining(1)])]);
    assert_eq!(choices(&world), ["01"; 3]);
}

#[test]
fn a_local_traffic_policy_keeps_each_node_to_its_own_backends() {
    let local = service("x/web").with("spec.internalTrafficPolicy", json!("Local"));
    let mut world = serving(local, vec![on(0), draining(1)]);
    assert_eq!(choices(&world), ["0", "1", "no-endpoints"]);
    world.apply([service("x/web")]);
    assert_eq!(choices(&world), ["0"; 3]);
}

#[test]
fn hints_count_only_if_every_ready_endpoint_has_one_and_some_is_for_this_place() {
    let zoned =
        |number, zone| node(number).with("metadata.labels", json!({"topology.kubernetes.io/zone": zone}));
    let hinted = |number, zone| on(number).with("hints.forZones", json!([{"name": zone}]));
    let mut world = serving(service("x/web"), vec![hinted(0, "east"), hinted(1, "west")]);
    world.apply([zoned(0, "east"), zoned(1, "west"), zoned(2, "north")]);
    assert_eq!(choices(&world), ["0", "1", "01"]);
    world.apply([zoned(2, "west")]);
    assert_eq!(choices(&world), ["0", "1", "1"]);
    world.apply([slice("x/web-1", "web", 8080, vec![hinted(0, "east"), on(1)])]);
    assert_eq!(choices(&world), ["01"; 3]);
    let same_node =
        |number: usize| hinted(number, "west").with("hints.forNodes", json!([{"name": NODES[number]}]));
    world.apply([slice("x/web-1", "web", 8080, vec![same_node(0), same_node(1)])]);
    assert_eq!(choices(&world), ["0", "1", "01"]);
}

#[test]
fn what_only_kube_proxy_honours_stays_with_it() {
    let address = |host| format!("10.0.{}.{}", host / 256, host % 256);
    let crowd = (0..=MAX_BACKENDS).map(|host| json!({"addresses": [address(host)]})).collect();
    let other_proxy = json!({"service.kubernetes.io/service-proxy-name": "other"});
    for (service, endpoints) in [
        (service("x/web").with("spec.sessionAffinity", json!("ClientIP")), vec![on(0)]),
        (service("x/web").with("spec.internalTrafficPolicy", json!("Novel")), vec![on(0)]),
        (service("x/web").with("metadata.labels", other_proxy), vec![on(0)]),
        (service("x/web"), crowd),
    ] {
        assert_eq!(choices(&serving(service, endpoints)), ["service-feature"; 3]);
    }
}

#[test]
fn a_slice_that_kube_proxy_ignores_is_ignored() {
    for label in ["service.kubernetes.io/headless", "service.kubernetes.io/service-proxy-name"] {
        let mut world = serving(service("x/web"), vec![on(0)]);
        let labels = json!({"kubernetes.io/service-name": "web", label: ""});
        world.apply([slice("x/web-2", "web", 8080, vec![on(1)]).with("metadata.labels", labels)]);
        assert_eq!(choices(&world), ["0"; 3], "{label}");
    }
}

#[test]
fn a_headless_service_has_no_frontend() {
    let world = serving(service("x/web").with("spec.clusterIPs", json!(["None"])), vec![on(0)]);
    assert!(world.routers["n0"].view.services.is_empty());
}

#[test]
fn a_reused_cluster_ip_survives_the_deletion_of_its_earlier_service() {
    let mut world = serving(service("x/old"), vec![on(0)]);
    world.apply([service("x/web")]);
    world.delete(service("x/old"));
    assert_eq!(choices(&world), ["0"; 3]);
    world.delete(service("x/web"));
    assert_eq!(backends(&world, "n0", FRONTEND), None);
}

#[test]
fn only_a_node_that_uses_a_service_hears_of_its_backends() {
    for policy in ["Cluster", "Local"] {
        let mut world = World::new();
        let backends =
            |nodes: &[usize]| slice("x/web-1", "web", 8080, nodes.iter().copied().map(on).collect());
        world.apply([service("x/web").with("spec.internalTrafficPolicy", json!(policy)), backends(&[1])]);
        assert_eq!(choices(&world), ["unfetched"; 3]);
        world.uses("n1", &[FRONTEND]);
        assert_eq!(choices(&world), ["unfetched", "1", "unfetched"]);
        assert_eq!(Vec::from_iter(world.apply([backends(&[])]).into_keys()), ["n1"]);
        assert_eq!(choices(&world)[1], "no-endpoints");
        world.uses("n1", &[]);
        assert_eq!(choices(&world), ["unfetched"; 3]);
    }
}
