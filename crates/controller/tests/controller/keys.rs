//! What routers are told of each other's keys.

use std::time::Instant;

use hostlane_controller::cluster::Report;
use hostlane_model::view::Encryption::{self, Keyless, Off, On};
use hostlane_model::view::Wireguard;

use crate::world::*;

fn key(number: usize) -> Encryption {
    On(Wireguard { public_key: [number as u8; 32], port: 9645 })
}

/// The router reports, and then falls silent.
fn report(world: &mut World, node: &str, encryption: Encryption) -> Told {
    let stream = world.hub.open_reports(node);
    world.hub.report(node, stream, Some(Report { encryption, ..Report::default() }));
    world.hub.report(node, stream, None);
    world.settle()
}

fn known(world: &World) -> [Encryption; 3] {
    NODES.map(|node| world.routers["n0"].view.nodes[node].encryption)
}

#[test]
fn a_key_stands_until_its_own_node_replaces_it_or_goes() {
    let mut world = World::new();
    assert!(report(&mut world, "n1", Off).is_empty());
    report(&mut world, "n0", key(1));
    assert_eq!(known(&world), [key(1), Off, Keyless]);
    report(&mut world, "n1", Keyless);
    assert!(report(&mut world, "n0", Keyless).is_empty() && report(&mut world, "n2", key(1)).is_empty());
    assert_eq!(known(&world), [key(1), Keyless, Keyless]);
    report(&mut world, "n0", key(2));
    report(&mut world, "n2", Off);
    assert_eq!(known(&world), [key(2), Keyless, Off]);

    world.delete(node(2));
    world.hub.tick(Instant::now());
    world.apply([node(2)]);
    assert_eq!(known(&world)[2], Keyless);
}

#[test]
fn a_replica_that_hears_from_many_nodes_at_once_tells_of_them_together() {
    let mut world = World::new();
    world.apply((3..100).map(|it| node(0).with("metadata.name", format!("n{it}").into())));
    let updates = (0..100).filter(|it| !report(&mut world, &format!("n{it}"), key(*it)).is_empty()).count();
    assert!(updates < 20, "{updates}");
    world.hub.tick(Instant::now());
    world.settle();
    assert!((0..100).all(|it| world.routers["n1"].view.nodes[&format!("n{it}")].encryption == key(it)));
}
