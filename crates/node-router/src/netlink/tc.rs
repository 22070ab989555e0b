//! The few traffic-control requests that hostlane's filters and the shaper's queues need.

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::time::Duration;

use hostlane_kernel::netlink::{Netlink, attribute, emitted, request};
use netlink_packet_core::{DefaultNla, NLM_F_ACK, NLM_F_CREATE, NLM_F_DUMP, NLM_F_EXCL, NLM_F_REPLACE};
use netlink_sys::protocols::NETLINK_ROUTE;
use rtnetlink::packet_route::RouteNetlinkMessage::{self as Message, *};
use rtnetlink::packet_route::tc::{
    TcAction, TcActionAttribute, TcActionMirrorOption, TcActionOption, TcActionType, TcAttribute, TcBpfFlags,
    TcFilterBpfOption, TcMessage, TcMirror, TcMirrorActionType, TcOption, TcStats,
};

use super::find;

/// The handle of the HTB qdisc, and so the upper half of each class.
pub const HTB: u32 = 0x686c_0000;
pub const ROOT: u32 = 0xffff_ffff;
const FILTER_HANDLE: u32 = 0x686c;

/// How much a class may send at once after a pause, and make up after a late timer.
const BURST: Duration = Duration::from_millis(20);
const TICK_NANOS: u128 = 64;
/// The least that fq_codel allows, so that no flow sends two full packets in one turn.
const TURN_BYTES: u32 = 256;

// What the library has no types for, from linux/pkt_sched.h and pkt_cls.h.
const TCA_HTB_PARMS: u16 = 1;
const TCA_HTB_INIT: u16 = 2;
const TCA_HTB_RATE64: u16 = 6;
const TCA_HTB_CEIL64: u16 = 7;
const TCA_FQ_CODEL_QUANTUM: u16 = 6;
const TCA_BPF_ACT: u16 = 1;
const TC_LINKLAYER_ETHERNET: u8 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(u32)]
pub enum Hook {
    Ingress = 0xffff_fff2,
    Egress = 0xffff_fff3,
}

impl Hook {
    pub const BOTH: [Self; 2] = [Self::Ingress, Self::Egress];
}

/// The places of hostlane's filters. Those of one hook run in this order.
#[derive(Clone, Copy)]
pub enum Place {
    /// Only on the links of pods, as is the next. A packet that has been shaped meets no later filter.
    Flows,
    Failsafe,
    /// Early, since another program's filter may end the chain; but 1 is what they all take by default.
    Shaper,
    /// Last, so that every other filter still sees every packet.
    Shortcut,
    /// On two links that have no other.
    Wireguard,
}

#[derive(Clone, Copy)]
pub enum Queue {
    /// First in, first out, and so many bytes long.
    Fifo(u32),
    /// A queue for each flow, served in turn.
    FqCodel,
}

/// Its calls block.
pub struct Tc(Netlink);

impl Tc {
    pub fn open() -> io::Result<Self> {
        Netlink::open(NETLINK_ROUTE).map(Self)
    }

    pub fn ensure_htb(&self, link: u32) -> io::Result<()> {
        let (version, rate_to_quantum) = (3, 10);
        let options = attribute(TCA_HTB_INIT, &words(&[version, rate_to_quantum, 0, 0, 0]));
        let qdisc = message(link, HTB, ROOT, described("htb", options));
        match self.change(NewQueueDiscipline(qdisc), NLM_F_CREATE | NLM_F_EXCL) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
            outcome => outcome,
        }
    }

    /// Creates or changes a class, with its rate in bytes per second.
    pub fn set_class(&self, link: u32, class: u32, rate: u64, queue: Queue) -> io::Result<()> {
        let spec =
            [u32::from_ne_bytes([0, TC_LINKLAYER_ETHERNET, 0, 0]), 0, rate.try_into().unwrap_or(u32::MAX)];
        let (burst, quantum) = ((BURST.as_nanos() / TICK_NANOS) as u32, 1 << 16);
        let options = [
            attribute(TCA_HTB_PARMS, &words(&[&spec[..], &spec, &[burst, burst, quantum, 0, 0]].concat())),
            attribute(TCA_HTB_RATE64, &rate.to_ne_bytes()),
            attribute(TCA_HTB_CEIL64, &rate.to_ne_bytes()),
        ];
        self.change(
            NewTrafficClass(message(link, class, HTB, described("htb", options.concat()))),
            NLM_F_CREATE,
        )?;
        self.set_queue(link, class, queue)
    }

    /// A queue of the same kind keeps its packets and its counts.
    pub fn set_queue(&self, link: u32, parent: u32, queue: Queue) -> io::Result<()> {
        let attributes = match queue {
            Queue::Fifo(bytes) => described("bfifo", words(&[bytes])),
            Queue::FqCodel => described("fq_codel", attribute(TCA_FQ_CODEL_QUANTUM, &words(&[TURN_BYTES]))),
        };
        self.change(NewQueueDiscipline(message(link, 0, parent, attributes)), NLM_F_CREATE | NLM_F_REPLACE)
    }

    pub fn remove_class(&self, link: u32, class: u32) -> io::Result<()> {
        self.change(DelTrafficClass(message(link, class, 0, Vec::new())), 0)
    }

    pub fn classes(&self, link: u32) -> io::Result<Vec<u32>> {
        let mut classes = Vec::new();
        self.0.call(&request(&GetTrafficClass(message(link, 0, 0, Vec::new())), NLM_F_DUMP), |reply| {
            if let NewTrafficClass(class) = reply {
                classes.push(class.header.handle.into());
            }
        })?;
        classes.retain(|class| class & 0xffff_0000 == HTB);
        Ok(classes)
    }

    /// What each class's queue has counted. The class itself misses what fq_codel drops on the way out.
    pub fn counts(&self, link: u32) -> io::Result<HashMap<u32, TcStats>> {
        let mut counts = HashMap::new();
        self.0.call(&request(&GetQueueDiscipline(message(link, 0, 0, Vec::new())), NLM_F_DUMP), |reply| {
            if let NewQueueDiscipline(TcMessage { header, attributes, .. }) = reply
                && header.index == link as i32
            {
                counts.extend(find!(attributes, TcAttribute::Stats).map(|it| (header.parent.into(), *it)));
            }
        })?;
        Ok(counts)
    }

    /// Sends what `classifier` matches through the link `device`, after which it carries on from this hook.
    pub fn attach(&self, link: u32, hook: Hook, classifier: &OwnedFd, device: u32) -> io::Result<()> {
        let (mut redirect, mut action) = (TcMirror::default(), TcAction::default());
        (redirect.generic.action, redirect.eaction) = (TcActionType::Stolen, TcMirrorActionType::EgressRedir);
        redirect.ifindex = device;
        let options = vec![TcActionOption::Mirror(TcActionMirrorOption::Parms(redirect))];
        action.attributes =
            vec![TcActionAttribute::Kind("mirred".into()), TcActionAttribute::Options(options)];
        let action = TcFilterBpfOption::Other(DefaultNla::new(TCA_BPF_ACT, emitted(&action)));
        self.add_filter(link, filter(link, hook, Place::Shaper), classifier, action)
    }

    /// Has `program` pass, drop or redirect each packet by itself.
    pub fn attach_direct(&self, link: u32, hook: Hook, place: Place, program: &OwnedFd) -> io::Result<()> {
        let action = TcFilterBpfOption::Flags(TcBpfFlags::DirectAction);
        self.add_filter(link, filter(link, hook, place), program, action)
    }

    fn add_filter(
        &self,
        link: u32,
        mut filter: TcMessage,
        program: &OwnedFd,
        action: TcFilterBpfOption,
    ) -> io::Result<()> {
        self.change(NewQueueDiscipline(clsact(link)), NLM_F_CREATE)?;
        let program = TcFilterBpfOption::ProgFd(program.as_raw_fd() as u32);
        let options = [action, program, TcFilterBpfOption::ProgName("hostlane".into())];
        filter.attributes.push(TcAttribute::Options(options.map(TcOption::Bpf).into()));
        self.change(NewTrafficFilter(filter), NLM_F_CREATE | NLM_F_REPLACE)
    }

    /// Removes the filter if it is there, and the qdisc if that held nothing else.
    pub fn detach(&self, link: u32, hook: Hook, place: Place) -> io::Result<()> {
        if self.change(DelTrafficFilter(filter(link, hook, place)), 0).is_err() {
            return Ok(());
        }
        for hook in Hook::BOTH {
            let all = request(&GetTrafficFilter(message(link, 0, hook as u32, Vec::new())), NLM_F_DUMP);
            if !self.0.exchange(&all).collect::<io::Result<Vec<_>>>()?.is_empty() {
                return Ok(());
            }
        }
        self.change(DelQueueDiscipline(clsact(link)), 0)
    }

    fn change(&self, message: Message, flags: u16) -> io::Result<()> {
        self.0.call(&request(&message, flags | NLM_F_ACK), drop::<Message>)
    }
}

fn message(link: u32, handle: u32, parent: u32, attributes: Vec<TcAttribute>) -> TcMessage {
    let mut message = TcMessage::with_index(link as i32);
    (message.header.handle, message.header.parent, message.attributes) =
        (handle.into(), parent.into(), attributes);
    message
}

fn clsact(link: u32) -> TcMessage {
    message(link, 0xffff_0000, 0xffff_fff1, vec![TcAttribute::Kind("clsact".into())])
}

fn filter(link: u32, hook: Hook, place: Place) -> TcMessage {
    let (priority, handle) = match place {
        Place::Flows => (1, FILTER_HANDLE + 1),
        Place::Failsafe | Place::Wireguard => (1, FILTER_HANDLE),
        Place::Shaper => (2, FILTER_HANDLE),
        Place::Shortcut => (0xfff0, FILTER_HANDLE),
    };
    let mut filter = message(link, handle, hook as u32, vec![TcAttribute::Kind("bpf".into())]);
    filter.header.info = priority << 16 | u32::from((libc::ETH_P_ALL as u16).to_be());
    filter
}

fn described(kind: &str, options: Vec<u8>) -> Vec<TcAttribute> {
    vec![TcAttribute::Kind(kind.into()), TcAttribute::Other(DefaultNla::new(libc::TCA_OPTIONS, options))]
}

fn words(words: &[u32]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_ne_bytes()).collect()
}
