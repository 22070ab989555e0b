//! The few traffic-control requests that shaping and the failsafe need.

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::time::Duration;

use netlink_packet_core::{
    DefaultNla, Emitable, NLM_F_ACK, NLM_F_CREATE, NLM_F_DUMP, NLM_F_EXCL, NLM_F_REPLACE, NLM_F_REQUEST,
    NetlinkBuffer, NetlinkHeader, NlasIterator,
};
use netlink_sys::Socket;
use netlink_sys::protocols::NETLINK_ROUTE;

use crate::overlay::netfilter::{DATAGRAM, messages};

/// The handle of the HTB qdisc, and so the upper half of each class.
pub const HTB: u32 = 0x686c_0000;
const ROOT: u32 = 0xffff_ffff;
const CLSACT: Place = Place { link: 0, handle: 0xffff_0000, parent: 0xffff_fff1, info: 0 };
/// Early, since another program's filter may end the chain; but 1 is what they all take by default.
const SHAPER_PRIORITY: u32 = 2;
/// Only on the links of pods. A packet that has been shaped meets no later filter.
const FIRST_PRIORITY: u32 = 1;
const FILTER_HANDLE: u32 = 0x686c;

/// How much a class may send at once after a pause, and make up after a late timer.
const BURST: Duration = Duration::from_millis(20);
const TICK_NANOS: u128 = 64;

// From linux/pkt_sched.h, pkt_cls.h and tc_act/tc_mirred.h.
const TCA_HTB_PARMS: u16 = 1;
const TCA_HTB_INIT: u16 = 2;
const TCA_HTB_RATE64: u16 = 6;
const TCA_HTB_CEIL64: u16 = 7;
const TCA_BPF_ACT: u16 = 1;
const TCA_BPF_FD: u16 = 6;
const TCA_BPF_NAME: u16 = 7;
const TCA_BPF_FLAGS: u16 = 8;
const TCA_BPF_FLAG_ACT_DIRECT: u32 = 1;
const TCA_MIRRED_PARMS: u16 = 2;
const TCA_EGRESS_REDIR: u32 = 1;
const TC_ACT_STOLEN: u32 = 4;
const TC_LINKLAYER_ETHERNET: u8 = 1;
const TCMSG_LENGTH: usize = 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(u32)]
pub enum Hook {
    Ingress = 0xffff_fff2,
    Egress = 0xffff_fff3,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Counters {
    pub bytes: u64,
    pub drops: u32,
}

/// The kernel's `tcmsg`.
#[derive(Clone, Copy, Default)]
struct Place {
    link: u32,
    handle: u32,
    parent: u32,
    info: u32,
}

/// Its calls block.
pub struct Tc(Socket);

impl Tc {
    pub fn open() -> io::Result<Self> {
        Socket::new(NETLINK_ROUTE).map(Self)
    }

    pub fn ensure_htb(&self, link: u32) -> io::Result<()> {
        let (version, rate_to_quantum) = (3, 10);
        let options = attribute(TCA_HTB_INIT, &words(&[version, rate_to_quantum, 0, 0, 0]));
        let place = Place { link, handle: HTB, parent: ROOT, info: 0 };
        match self.change(libc::RTM_NEWQDISC, NLM_F_CREATE | NLM_F_EXCL, place, &described("htb", &options)) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
            outcome => outcome,
        }
    }

    /// Creates or changes a class, with its rate in bytes per second and a queue of so many bytes.
    pub fn set_class(&self, link: u32, class: u32, rate: u64, queue: u32) -> io::Result<()> {
        let spec =
            [u32::from_ne_bytes([0, TC_LINKLAYER_ETHERNET, 0, 0]), 0, rate.try_into().unwrap_or(u32::MAX)];
        let (burst, quantum) = ((BURST.as_nanos() / TICK_NANOS) as u32, 1 << 16);
        let options = [
            attribute(TCA_HTB_PARMS, &words(&[&spec[..], &spec, &[burst, burst, quantum, 0, 0]].concat())),
            attribute(TCA_HTB_RATE64, &rate.to_ne_bytes()),
            attribute(TCA_HTB_CEIL64, &rate.to_ne_bytes()),
        ];
        let place = Place { link, handle: class, parent: HTB, info: 0 };
        self.change(libc::RTM_NEWTCLASS, NLM_F_CREATE, place, &described("htb", &options.concat()))?;
        let leaf = Place { link, parent: class, ..Place::default() };
        self.change(
            libc::RTM_NEWQDISC,
            NLM_F_CREATE | NLM_F_REPLACE,
            leaf,
            &described("bfifo", &words(&[queue])),
        )
    }

    pub fn remove_class(&self, link: u32, class: u32) -> io::Result<()> {
        self.change(libc::RTM_DELTCLASS, 0, Place { link, handle: class, ..Place::default() }, &[])
    }

    pub fn classes(&self, link: u32) -> io::Result<HashMap<u32, Counters>> {
        let read = |reply: &Vec<u8>| {
            let mut attributes = NlasIterator::new(reply.get(TCMSG_LENGTH..)?).flatten();
            let stats = attributes.find(|attribute| attribute.kind() == libc::TCA_STATS)?;
            let bytes = u64::from_ne_bytes(*stats.value().first_chunk()?);
            Some((word_at(reply, 8)?, Counters { bytes, drops: word_at(stats.value(), 12)? }))
        };
        let replies =
            self.request(libc::RTM_GETTCLASS, NLM_F_DUMP, Place { link, ..Place::default() }, &[])?;
        Ok(replies.iter().filter_map(read).filter(|(class, _)| class & 0xffff_0000 == HTB).collect())
    }

    /// Sends what `classifier` matches through the link `device`, after which it carries on from this hook.
    pub fn attach(&self, link: u32, hook: Hook, classifier: &OwnedFd, device: u32) -> io::Result<()> {
        let redirect =
            attribute(TCA_MIRRED_PARMS, &words(&[0, 0, TC_ACT_STOLEN, 0, 0, TCA_EGRESS_REDIR, device]));
        let action = attribute(TCA_BPF_ACT, &attribute(1, &described("mirred", &redirect)));
        self.add_filter(filter(link, hook, SHAPER_PRIORITY), classifier, action)
    }

    /// Has `program` pass or drop each packet, ahead of the shaper.
    pub fn attach_first(&self, link: u32, hook: Hook, program: &OwnedFd) -> io::Result<()> {
        let action = attribute(TCA_BPF_FLAGS, &words(&[TCA_BPF_FLAG_ACT_DIRECT]));
        self.add_filter(filter(link, hook, FIRST_PRIORITY), program, action)
    }

    fn add_filter(&self, place: Place, program: &OwnedFd, action: Vec<u8>) -> io::Result<()> {
        self.change(
            libc::RTM_NEWQDISC,
            NLM_F_CREATE,
            Place { link: place.link, ..CLSACT },
            &named("clsact"),
        )?;
        let options = [
            action,
            attribute(TCA_BPF_FD, &program.as_raw_fd().to_ne_bytes()),
            attribute(TCA_BPF_NAME, b"hostlane\0"),
        ];
        self.change(
            libc::RTM_NEWTFILTER,
            NLM_F_CREATE | NLM_F_REPLACE,
            place,
            &described("bpf", &options.concat()),
        )
    }

    /// Removes the shaper's filter if it is there, and the qdisc if that held nothing else.
    pub fn detach(&self, link: u32, hook: Hook) -> io::Result<()> {
        if self.change(libc::RTM_DELTFILTER, 0, filter(link, hook, SHAPER_PRIORITY), &named("bpf")).is_err() {
            return Ok(());
        }
        for hook in [Hook::Ingress, Hook::Egress] {
            let all = Place { link, parent: hook as u32, ..Place::default() };
            if !self.request(libc::RTM_GETTFILTER, NLM_F_DUMP, all, &[])?.is_empty() {
                return Ok(());
            }
        }
        self.change(libc::RTM_DELQDISC, 0, Place { link, ..CLSACT }, &[])
    }

    fn change(&self, kind: u16, flags: u16, place: Place, body: &[u8]) -> io::Result<()> {
        self.request(kind, flags | NLM_F_ACK, place, body).map(drop)
    }

    fn request(&self, kind: u16, flags: u16, place: Place, body: &[u8]) -> io::Result<Vec<Vec<u8>>> {
        let mut header = NetlinkHeader::default();
        header.length = (header.buffer_len() + TCMSG_LENGTH + body.len()) as u32;
        (header.message_type, header.flags) = (kind, flags | NLM_F_REQUEST);
        let place = words(&[0, place.link, place.handle, place.parent, place.info]);
        self.0.send(&[&emitted(&header), &place, body].concat(), 0)?;

        let (mut replies, mut datagram) = (Vec::new(), Vec::with_capacity(DATAGRAM));
        loop {
            datagram.clear();
            self.0.recv(&mut datagram, 0)?;
            for message in messages(&datagram).map(NetlinkBuffer::new) {
                if ![libc::NLMSG_ERROR, libc::NLMSG_DONE].contains(&message.message_type().into()) {
                    replies.push(message.payload().to_vec());
                    continue;
                }
                return match word_at(message.payload(), 0).unwrap_or(0).cast_signed() {
                    0 => Ok(replies),
                    code => Err(io::Error::from_raw_os_error(-code)),
                };
            }
        }
    }
}

fn filter(link: u32, hook: Hook, priority: u32) -> Place {
    let info = priority << 16 | u32::from((libc::ETH_P_ALL as u16).to_be());
    Place { link, handle: FILTER_HANDLE, parent: hook as u32, info }
}

fn named(kind: &str) -> Vec<u8> {
    attribute(libc::TCA_KIND, format!("{kind}\0").as_bytes())
}

/// Qdiscs, classes, filters and actions all take a kind and its options.
fn described(kind: &str, options: &[u8]) -> Vec<u8> {
    [named(kind), attribute(libc::TCA_OPTIONS, options)].concat()
}

fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    emitted(&DefaultNla::new(kind, value.into()))
}

fn emitted(part: &impl Emitable) -> Vec<u8> {
    let mut bytes = vec![0; part.buffer_len()];
    part.emit(&mut bytes);
    bytes
}

fn words(words: &[u32]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_ne_bytes()).collect()
}

fn word_at(bytes: &[u8], offset: usize) -> Option<u32> {
    bytes.get(offset..)?.first_chunk().copied().map(u32::from_ne_bytes)
}
