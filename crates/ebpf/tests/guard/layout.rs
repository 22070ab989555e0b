//! The Rust records against the C structures, as the compiler describes those in each object's BTF.

use std::mem::offset_of;

use hostlane_ebpf::guard::load::OBJECT;
use hostlane_ebpf::guard::records::*;
use libbpf_rs::btf::Btf;
use libbpf_rs::btf::types::{MemberAttr, Struct};

/// The name of each field, and its offset in bytes.
fn fields_in_c(btf: &Btf<'_>, name: &str) -> Vec<(String, usize)> {
    let structure = btf.type_by_kind::<Struct<'_>>().find(|it| it.name().is_some_and(|own| own == name));
    let structure = structure.unwrap_or_else(|| panic!("there is no struct {name}"));
    let fields = structure.iter().map(|field| {
        let MemberAttr::Normal { offset } = field.attr else { panic!("{name} has a bit field") };
        (field.name.unwrap().to_string_lossy().into_owned(), offset as usize / 8)
    });
    fields.collect()
}

macro_rules! compare {
    ($object:expr; $($c:ident $rust:ident: $($field:ident)*;)*) => {
        let btf = Btf::from_raw("object", $object).unwrap().unwrap();
        $(
            let in_rust = [$((stringify!($field).to_owned(), offset_of!($rust, $field))),*];
            assert_eq!(fields_in_c(&btf, stringify!($c)), in_rust);
        )*
    };
}

#[test]
fn every_field_lies_where_the_guard_has_it() {
    compare! {
        OBJECT;
        tag Tag: sandbox port_id ticket local peer peer_pod local_port peer_port peer_pod_port role slot reserved shadow;
        pod Pod: max_connections time_waits;
        namespace Namespace: cookie id link inner_link encrypted_link;
        peer Peer: own_node next_hop uplink;
        usage Usage: dialed accepted closed released bytes_sent bytes_received;
        close_counts CloseCounts: closed short_lived;
        accept_counts AcceptCounts: arrived close_counts;
        grant_key GrantKey: sandbox destination port reserved;
        grant Grant: id last_used close_counts source routes reserved;
        route_key RouteKey: grant index;
        route Route: lease ticket own_node node pod lane_port pod_port reserved;
        ticket Ticket: port_id client_node client server;
        lane_port LanePort: id sandbox bound port slots ipv6 ipv6_only;
    }
}

#[test]
fn every_field_lies_where_the_shortcut_has_it() {
    use hostlane_ebpf::shortcut::{Entry, OBJECT, Origin, Outcome, Settings, Tuple, Usage};
    compare! {
        OBJECT;
        settings Settings: generation seed tcp_timeout vni port reserved;
        tuple Tuple: source destination ports protocol ipv6 hops dscp;
        origin Origin: source destination link;
        outcome Outcome: tuple wrapping link priority mark tunnel_size skips_link;
        entry Entry: lock nonce longest tuple origin outcome generation began bytes has_left is_proven is_closed reserved;
        usage Usage: sent received;
    }
}

#[test]
fn every_field_lies_where_the_flow_table_and_a_capture_have_it() {
    use hostlane_ebpf::capture::{self, Capture};
    use hostlane_ebpf::flows::{self, Flow, FlowKey, Losses};
    compare! {
        flows::OBJECT;
        flow_key FlowKey: owner peer local_port peer_port protocol;
        flow Flow: began ended bytes next_sequence backend backend_port is_server is_established took_shortcut has_finished reserved;
        losses Losses: flows bytes;
    }
    compare! {
        capture::OBJECT;
        capture Capture: sandbox dropped;
    }
}
