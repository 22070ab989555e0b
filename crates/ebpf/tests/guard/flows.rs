//! What the flow table and a capture learn of a lane connection, with the guard beside them.

use std::io::{Read, Write};

use hostlane_ebpf::capture::LaneTap;
use hostlane_ebpf::flows::{FlowTable, Losses};

use crate::rig::*;

#[test]
fn a_flow_is_recorded_with_its_bytes_within_its_pods_allowance_and_counted_past_it() {
    let (rig, table) = (Rig::new(), FlowTable::load().unwrap());
    let _links = table.follow_lane(&rig.paths).unwrap();
    table.losses.insert(&CLIENT, &Losses::default()).unwrap();
    table.allowances.insert(&CLIENT, &1).unwrap();
    for _ in 0..3 {
        let (client, mut server) = rig.connection();
        server.write_all(&[0; 1000]).unwrap();
        drop(server);
        assert_eq!((&client).read_to_end(&mut Vec::new()).unwrap(), 1000);
    }
    let [(key, flow)] = Vec::from_iter(table.list().unwrap())[..] else { panic!("not one flow") };
    assert_eq!((key.owner, key.peer.with_port(key.peer_port)), (CLIENT, rig.server));
    // A FIN counts as one.
    assert!(flow.ended > flow.began && flow.bytes[1] == 1001, "{flow:?}");
    assert_eq!(table.losses.get(&CLIENT).unwrap().flows, 2);
}

#[test]
fn a_capture_has_one_pods_segments_from_the_syn_on_with_the_addresses_that_it_is_shown() {
    for (client, server, node) in
        [("10.244.1.2", "10.244.2.2:80", "127.0.0.1"), ("fd00:1::2", "[fd00:2::2]:80", "::1")]
    {
        let rig = Rig::of(client, server, node);
        let [tap, stranger] = [SERVER, 99].map(|sandbox| LaneTap::open(&rig.paths, sandbox).unwrap());
        let (mut client, mut server) = rig.connection();
        client.write_all(&[7; 30_000]).unwrap();
        server.read_exact(&mut [0; 30_000]).unwrap();

        let segments = Vec::from_iter(std::iter::from_fn(|| tap.next()));
        for (it, _) in &segments {
            let ends = (it.local.with_port(it.local_port), it.peer.with_port(it.peer_port));
            assert_eq!(ends, (rig.server, client.local_addr().unwrap()));
        }
        let first = [0, 1].map(|index| (segments[index].0.is_sent, segments[index].1[13]));
        // That kernel shows a cgroup's programs no SYN-ACK of IPv6, so the client's ACK comes next.
        let is_oldest = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap().starts_with("6.1.");
        assert_eq!(first, [(0, 0x02), if is_oldest && rig.server.is_ipv6() { (0, 0x10) } else { (1, 0x12) }]);
        let payload = segments.iter().map(|(_, it)| it.len() - usize::from(it[12] >> 4) * 4).sum::<usize>();
        assert_eq!((payload, tap.dropped(), stranger.next().is_none()), (30_000, 0, true));
    }
}
