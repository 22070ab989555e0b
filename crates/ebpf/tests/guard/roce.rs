//! What the shaper makes of a limited pod's RoCE packets. Verbs programs meet it in `make test-rdma`.

use std::collections::HashMap;
use std::os::fd::{AsRawFd, OwnedFd};

use hostlane_ebpf::shaper::{Classifier, Limit, Shaper};
use libbpf_rs::libbpf_sys::{bpf_prog_test_run_opts, bpf_test_run_opts};

use crate::rig::Rig;

const SEND_MIDDLE: u8 = 0x01;
const WRITE_FIRST: u8 = 0x06;
const WRITE_MIDDLE: u8 = 0x07;
const READ_RESPONSE_MIDDLE: u8 = 0x0e;
/// The link on which the kernel runs a program under test.
const LOOPBACK: u64 = 1;

#[derive(Clone, Copy, Debug)]
struct Packet {
    is_ipv6: bool,
    ecn: u8,
    port: u16,
    udp_checksum: u16,
    opcode: u8,
    asks_for_ack: bool,
    psn: u32,
    payload: usize,
}

const MIDDLE: Packet = Packet {
    is_ipv6: false,
    ecn: 0,
    port: 4791,
    udp_checksum: 0,
    opcode: WRITE_MIDDLE,
    asks_for_ack: false,
    psn: 300,
    payload: 1024,
};

impl Packet {
    fn frame(self) -> Vec<u8> {
        let sequence = u32::from(self.asks_for_ack) << 31 | self.psn;
        let mut roce = vec![self.opcode, 0, 0xff, 0xff, 0, 0, 0, 17];
        roce.extend(sequence.to_be_bytes().into_iter().chain((0..self.payload).map(|it| it as u8)));
        // The real ICRC also covers earlier headers, but no part of them that the shaper changes.
        roce.extend(crc32fast::hash(&roce).to_le_bytes());
        let length = 8 + roce.len() as u16;
        let mut words = match self.is_ipv6 {
            true => {
                [&[0x86dd, 0x6000 | u16::from(self.ecn) << 4, 0, length, 0x1140], &[0xfd00; 16][..]].concat()
            }
            false => {
                let mut ip = [0x4500 | u16::from(self.ecn), 20 + length, 0, 0x4000, 0x4011, 0, 10, 1, 10, 2];
                ip[5] = !((ip.iter().map(|it| u32::from(*it)).sum::<u32>() % 0xffff) as u16);
                [&[0x0800], &ip[..]].concat()
            }
        };
        words.extend([50_000, self.port, length, self.udp_checksum]);
        [2; 12].into_iter().chain(words.into_iter().flat_map(u16::to_be_bytes)).chain(roce).collect()
    }
}

fn classifiers(rig: &Rig, [egress_ack_spacing, ingress_ack_spacing]: [u16; 2]) -> [OwnedFd; 2] {
    let shaper = Shaper::load(rig.paths.clone(), 1).unwrap();
    let limit = Limit {
        egress_class: 2,
        ingress_class: 3,
        egress_ack_spacing,
        ingress_ack_spacing,
        ..Limit::default()
    };
    shaper.set(&HashMap::new(), &HashMap::from([(LOOPBACK, limit)])).unwrap();
    [Classifier::FromPod, Classifier::ToPod].map(|it| shaper.classifier(it).unwrap())
}

#[track_caller]
fn assert_becomes(classifier: &OwnedFd, packet: Packet, expected: Packet) {
    let frame = packet.frame();
    let mut result = vec![0; frame.len()];
    let mut run = bpf_test_run_opts {
        sz: size_of::<bpf_test_run_opts>() as _,
        data_in: frame.as_ptr().cast(),
        data_size_in: frame.len() as u32,
        data_out: result.as_mut_ptr().cast(),
        data_size_out: result.len() as u32,
        ..Default::default()
    };
    // SAFETY: both buffers outlive the call, and have the sizes given.
    assert_eq!(unsafe { bpf_prog_test_run_opts(classifier.as_raw_fd(), &mut run) }, 0);
    assert_ne!(run.retval, 0, "{packet:?} missed its class");
    assert!(result == expected.frame(), "{packet:?} became {:x?}", &result[..80]);
}

#[test]
fn the_middle_of_a_message_asks_for_an_acknowledgement_and_keeps_a_valid_icrc() {
    let [from_pod, to_pod] = classifiers(&Rig::new(), [1, 4]);
    // The kernel takes no test packet of more than a page.
    for mtu in [256, 512, 1024, 2048] {
        for (is_ipv6, opcode, payload) in [(false, WRITE_FIRST, 16 + mtu), (true, SEND_MIDDLE, mtu)] {
            let packet = Packet { is_ipv6, opcode, payload, ..MIDDLE };
            let readied = Packet { ecn: 2, asks_for_ack: true, ..packet };
            assert_becomes(&from_pod, packet, readied);
            assert_becomes(&to_pod, readied, readied);
        }
    }
    for psn in 0..8 {
        let packet = Packet { psn, ..MIDDLE };
        assert_becomes(&to_pod, packet, Packet { ecn: 2, asks_for_ack: psn % 4 == 0, ..packet });
    }
    for packet in [Packet { opcode: READ_RESPONSE_MIDDLE, ..MIDDLE }, Packet { payload: 1000, ..MIDDLE }] {
        assert_becomes(&from_pod, packet, Packet { ecn: 2, ..packet });
    }
}

#[test]
fn other_datagrams_and_those_of_a_pod_without_a_device_stay_as_they_are() {
    let [with_device, without] = classifiers(&Rig::new(), [1, 0]);
    assert_becomes(&without, MIDDLE, MIDDLE);
    for packet in [Packet { port: 4792, ..MIDDLE }, Packet { udp_checksum: 7, ..MIDDLE }] {
        assert_becomes(&with_device, packet, packet);
    }
}
