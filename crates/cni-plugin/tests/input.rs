//! Address allocation and the parser of calls, which need no kernel.

use std::collections::{BTreeMap, HashSet};
use std::ffi::OsString;
use std::net::IpAddr;

use hostlane_cni::call::{Call, MAX_INPUT};
use hostlane_cni::error::{Code, Result};
use hostlane_cni::pool::Pool;
use hostlane_model::address::{PodIp, tunnel_address};
use ipnet::IpNet;
use proptest::collection::{btree_map, vec};
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

const ENVIRONMENT: [(&str, &str); 5] = [
    ("CNI_COMMAND", "ADD"),
    ("CNI_CONTAINERID", "c1"),
    ("CNI_IFNAME", "eth0"),
    ("CNI_NETNS", "/run/netns/c1"),
    ("CNI_ARGS", "IgnoreUnknown=1;K8S_POD_NAMESPACE=shop;K8S_POD_NAME=web;K8S_POD_UID=u1"),
];

fn parse_bytes(overrides: &[(&str, &str)], input: &[u8]) -> Result<Call> {
    let variables: BTreeMap<_, _> = ENVIRONMENT.iter().chain(overrides).copied().collect();
    Call::parse(|name| variables.get(name).map(OsString::from), input)
}

fn parse(overrides: &[(&str, &str)], fields: &Value) -> Result<Call> {
    let mut config = json!({"cniVersion": "1.1.0", "name": "n", "ranges": ["10.1.0.0/24"], "mtu": 1450});
    config.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    parse_bytes(overrides, config.to_string().as_bytes())
}

#[track_caller]
fn assert_refused(outcome: Result<Call>, code: Code, cause: &str) {
    let error = outcome.unwrap_err();
    assert!(error.code == code && error.message.contains(cause), "{error:?} is not {code:?} about {cause}");
}

#[test]
fn a_bad_configuration_gets_the_specifications_code_and_names_its_cause() {
    for (fields, code, cause) in [
        (json!({"cniVersion": "0.3.1"}), Code::IncompatibleVersion, "0.3.1"),
        (json!({"cniVersion": 1}), Code::InvalidConfig, "cniVersion"),
        (json!({"ranges": null}), Code::InvalidConfig, "no ranges"),
        (json!({"ranges": []}), Code::InvalidConfig, "ranges"),
        (json!({"ranges": ["10.1.0.0"]}), Code::InvalidConfig, "invalid ranges"),
        (json!({"ranges": ["10.1.0.0/24", "10.2.0.0/24"]}), Code::InvalidConfig, "one of each"),
        (json!({"ranges": ["10.1.0.0/31"]}), Code::InvalidConfig, "no room"),
        (json!({"ranges": ["fd00::/64"], "mtu": 1279}), Code::InvalidConfig, "1280"),
        (json!({"mtu": "1450"}), Code::InvalidConfig, "invalid mtu"),
        (json!({"prevResult": {"ips": 3}}), Code::InvalidConfig, "prevResult"),
    ] {
        assert_refused(parse(&[], &fields), code, cause);
    }
    for input in [&b""[..], b"[]", b"{\"cniVersion\":", b"\xff\xfe{\0}\0"] {
        assert_refused(parse_bytes(&[], input), Code::Undecodable, "JSON");
    }
    assert_refused(parse_bytes(&[], &vec![b' '; MAX_INPUT + 1]), Code::Undecodable, "larger");
}

#[test]
fn a_bad_environment_names_its_variable() {
    for (name, value) in [
        ("CNI_COMMAND", ""),
        ("CNI_COMMAND", "add"),
        ("CNI_CONTAINERID", "../x"),
        ("CNI_IFNAME", "../../kernel"),
        ("CNI_IFNAME", "sixteen-letters!"),
        ("CNI_NETNS", ""),
        ("CNI_NETNS", "relative"),
        ("CNI_ARGS", "K8S_POD_NAME"),
        ("CNI_ARGS", "K8S_POD_NAMESPACE=shop;K8S_POD_UID=u1"),
    ] {
        assert_refused(parse(&[(name, value)], &json!({})), Code::InvalidEnvironment, name);
    }
}

#[test]
fn del_needs_neither_a_namespace_nor_valid_ranges() {
    let call = parse(&[("CNI_COMMAND", "DEL"), ("CNI_NETNS", ""), ("CNI_ARGS", "?")], &json!({"ranges": 7}));
    assert!(matches!(call, Ok(Call::Del(_))));
}

#[test]
fn gc_without_a_list_is_refused_rather_than_taken_for_an_empty_one() {
    let gc = |fields| parse(&[("CNI_COMMAND", "GC")], &fields);
    assert_refused(gc(json!({})), Code::InvalidConfig, "valid-attachments");
    assert_refused(gc(json!({"cniVersion": "1.0.0"})), Code::IncompatibleVersion, "1.1.0");
    assert!(
        matches!(gc(json!({"cni.dev/valid-attachments": null})), Ok(Call::Gc { valid }) if valid.is_empty())
    );
}

/// A range with `host_bits` free bits, anywhere in either family, its very ends included.
fn range(host_bits: impl Strategy<Value = u8>) -> impl Strategy<Value = IpNet> {
    let ends = ["0.0.0.0", "255.255.255.255", "::", "ffff:ffff:ffff:ffff:ffff:ffff:ffff:ffff"];
    let address = prop_oneof![any::<IpAddr>(), select(ends.map(|end| end.parse().unwrap()).to_vec())];
    (address, host_bits).prop_map(|(address, bits)| {
        IpNet::new(address, IpNet::from(address).prefix_len().saturating_sub(bits)).unwrap()
    })
}

fn any_json() -> impl Strategy<Value = Value> {
    let leaf = prop_oneof![
        Just(Value::Null),
        any::<i64>().prop_map(Value::from),
        (0..70_000).prop_map(Value::from),
        ".{0,12}".prop_map(Value::from),
        range(0..=128u8).prop_map(|range| json!(range)),
    ];
    leaf.prop_recursive(3, 12, 3, |inner| {
        let object = btree_map("ips|ifname|containerID|dns", inner.clone(), 0..3);
        prop_oneof![vec(inner, 0..3).prop_map(Value::from), object.prop_map(|object| json!(object))]
    })
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(2), cases: 512, ..ProptestConfig::default() })]

    #[test]
    fn a_pool_hands_out_each_usable_address_once_and_in_order(range in range(0..7u8)) {
        let usable: Vec<_> = range.hosts().filter(|address| *address > tunnel_address(range)).map(PodIp).collect();
        let (mut taken, mut order) = (HashSet::new(), Vec::new());
        let pool = Pool::new(range);
        while let Some(next) = pool.and_then(|pool| pool.next_free(order.last().copied().as_slice(), &taken)) {
            prop_assert!(taken.insert(next));
            order.push(next);
        }
        prop_assert_eq!(order, if range.max_prefix_len() - range.prefix_len() < 2 { Vec::new() } else { usable });
    }

    #[test]
    fn a_freed_address_is_not_the_next_while_another_is_free(range in range(3..100u8), frees in vec(any::<Option<Index>>(), 0..60)) {
        let pool = Pool::new(range).unwrap();
        let (mut live, mut recent) = (Vec::new(), Vec::new());
        for free in frees {
            if let Some(free) = free.filter(|_| !live.is_empty()) {
                live.swap_remove(free.index(live.len()));
            } else if live.len() < 5 {
                let next = pool.next_free(&recent, &live.iter().copied().collect()).unwrap();
                prop_assert!(range.contains(&next.0) && !live.contains(&next) && !recent.contains(&next));
                live.push(next);
                recent = vec![next];
            }
        }
    }

    #[test]
    fn any_call_is_either_sound_or_refused_with_a_short_message(
        command in "ADD|DEL|CHECK|GC|STATUS|VERSION",
        (name, value) in ("CNI_(CONTAINERID|IFNAME|NETNS|ARGS|PATH)", "[a-c0/.;= é]{0,18}"),
        fields in btree_map("cniVersion|ranges|mtu|prevResult|cni\\.dev/valid-attachments|other", any_json(), 0..3),
    ) {
        match parse(&[("CNI_COMMAND", &command), (&name, &value)], &json!(fields)) {
            Ok(Call::Add(request) | Call::Check(request)) => {
                prop_assert!(request.interface.len() < 16 && !request.interface.contains('/'));
                prop_assert!(request.netns.is_absolute() && (1..=2).contains(&request.pools.len()));
                prop_assert!(request.pools.iter().all(|pool| pool.next_free(&[], &HashSet::new()).is_some()));
            }
            Ok(_) => prop_assert!(command != "ADD" && command != "CHECK"),
            Err(error) => prop_assert!((1..400).contains(&error.message.len())),
        }
    }
}
