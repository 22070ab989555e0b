//! No input panics a parser, and what one accepts means what it says.

use hostlane_api::controller::{Assembler, Chunk, End};
use hostlane_controller::annotations::Annotations;
use hostlane_controller::quantity;
use proptest::collection::{btree_map, vec};
use proptest::prelude::*;
use proptest::sample::{Index, select};
use serde_json::json;

use crate::world::*;

const KEYS: &[&str] = &[
    "hostlane.io/mode",
    "hostlane.io/dscp",
    "hostlane.io/max-connections",
    "hostlane.io/connection-bandwidth",
    "kubernetes.io/egress-bandwidth",
];

#[test]
fn quantities_mean_what_they_do_in_kubernetes() {
    let good = [
        ("0", 0),
        ("+7", 7),
        ("1.5Gi", 3 << 29),
        (".5k", 500),
        ("5.", 5),
        ("1001m", 2),
        ("12e-1", 2),
        ("1E3", 1000),
        ("2E", 2 * 10u64.pow(18)),
    ];
    for (text, value) in good {
        assert_eq!(quantity::parse(text), Some(value), "{text}");
    }
    for text in ["", ".", "M", "1K", "1 M", "1Mb", "-1", "1.2.3", "1e", "16Ei", "1e400", "++1", "١"] {
        assert_eq!(quantity::parse(text), None, "{text}");
    }
}

proptest! {
    #![proptest_config(crate::seeded(2000))]

    #[test]
    fn a_quantity_is_its_number_times_its_suffix(
        thousandths in 0..10_000_000u64,
        (suffix, scale) in select(vec![("", 1), ("k", 1000), ("G", 10u64.pow(9)), ("Ki", 1 << 10), ("Ti", 1 << 40), ("e6", 10u64.pow(6))]),
    ) {
        let text = format!("{}.{:03}{suffix}", thousandths / 1000, thousandths % 1000);
        prop_assert_eq!(quantity::parse(&text), Some((thousandths * scale).div_ceil(1000)));
    }

    #[test]
    fn a_quantity_that_parses_agrees_with_floating_point(text in "[0-9]{0,45}\\.?[0-9]{0,45}([eE][-+]?[0-9]{1,4})?") {
        if let Some(value) = quantity::parse(&text) {
            let expected: f64 = text.parse().unwrap();
            prop_assert!((value as f64 - expected).abs() <= 1.0 + expected * 1e-12);
        }
    }

    #[test]
    fn a_warning_is_one_short_line_whatever_the_annotation_holds(all in btree_map(select(KEYS).prop_map(String::from), "(?s).{0,300}", 0..6)) {
        for warning in Annotations::parse(&all, false).warnings {
            prop_assert!(warning.len() < 1024 && !warning.contains(char::is_control), "{warning}");
        }
    }

    #[test]
    fn a_block_admits_only_what_it_names_however_it_is_written(cidr in "[0-9+]{1,3}(\\.[0-9]{1,3}){2,4}/[0-9]{1,2}|\\PC{0,20}") {
        let mut world = World::new();
        world.apply([pod("x/a", "10.0.0.1"), policy("x/policy", json!({"ingress": [{"from": [{"ipBlock": {"cidr": cidr}}]}]}))]);
        let wide = cidr.split_once('/').is_some_and(|(_, length)| length.parse::<u8>().is_ok_and(|length| length < 8));
        prop_assert!(!world.admits("x/a", "0.0.0.0") || !world.admits("x/a", "1.0.0.0") || wide);
    }

    #[test]
    fn every_spelling_of_a_block_admits_the_same(
        octets: [u8; 4], length in 0..=32u8, zeros in vec("0{0,3}", 5), form in 0..3, flipped in 0..32u8,
    ) {
        let dotted = octets.iter().zip(&zeros).map(|(octet, zeros)| format!("{zeros}{octet}")).collect::<Vec<_>>().join(".");
        let ([a, b, c, d], pad) = (octets, &zeros[4]);
        let cidr = match form {
            0 => format!("{dotted}/{pad}{length}"),
            1 => format!("::{pad}ffff:{dotted}/{pad}{}", 96 + length),
            _ => format!("0::FFFF:{pad}{a:02x}{b:02X}:{c:x}{d:02x}/{}", 96 + length),
        };
        let mut world = World::new();
        world.apply([pod("x/a", "10.0.0.1"), policy("x/policy", json!({"ingress": [{"from": [{"ipBlock": {"cidr": cidr}}]}]}))]);
        let client = std::net::Ipv4Addr::from(u32::from_be_bytes(octets) ^ (1u32 << 31 >> flipped));
        prop_assert_eq!(world.admits("x/a", &client.to_string()), flipped >= length, "{}", cidr);
    }

    #[test]
    fn a_damaged_chunk_is_refused_or_yields_a_view(damage in vec((any::<Index>(), any::<u8>()), 1..4)) {
        let mut world = World::new();
        let rule = json!({"to": [{"podSelector": {}}, {"ipBlock": {"cidr": "10.0.0.0/8"}}], "ports": [{"port": "web"}, {"port": 1}]});
        world.apply([pod("x/a", "10.0.0.1"), policy("x/policy", json!({"egress": [rule]}))]);
        let mut parts = world.hub.subscribe("n0").unwrap().1.try_recv().unwrap().remove(0).parts;
        parts.sort();
        let mut bytes = parts.concat();
        for (index, byte) in damage {
            *index.get_mut(&mut bytes) = byte;
        }
        let outcome = Assembler::default().push(Chunk { parts: vec![bytes.into()], end: Some(End::default()) });
        prop_assert!(!matches!(outcome, Ok(None)));
    }
}
