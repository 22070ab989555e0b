//! Reading nftables, and changing it in transactions.

use std::io;

use hostlane_kernel::netlink::{self, Netlink, attribute, emitted};
use netlink_packet_core::{NLM_F_ACK, NLM_F_APPEND, NLM_F_CREATE, NLM_F_DUMP};
use netlink_packet_netfilter::nftables::{
    ChainAttribute, Hook as HookAttribute, HookNumber, InetHookNumber, ListAttribute, NfTablesMessage,
    RuleAttribute, RuleMessage, SetAttribute, SetElementAttribute, SetElementList, SetElementMessage,
};
use netlink_packet_netfilter::none::ControlMessage;
use netlink_packet_netfilter::{
    NetfilterHeader, NetfilterMessage, NetfilterMessageInner, NetfilterProtoFamily,
};
use netlink_sys::protocols::NETLINK_NETFILTER;

use super::netfilter_request;
use super::rule::Rule;

pub const TABLE: &str = "hostlane";
/// A rule's attribute, which is nested.
const EXPRESSIONS: u16 = 4 | 1 << 15;
/// One attribute holds no more than 64 KiB.
const ELEMENTS_PER_MESSAGE: usize = 500;

/// A base chain's type, hook and priority.
pub type Hook = (&'static str, InetHookNumber, i32);
pub type Entry = Vec<SetElementAttribute>;

/// Kept open, because closing it waits for the kernel to free what the last transaction deleted.
pub struct Nftables(pub Netlink);

/// Changes to one table.
pub struct Batch<'a> {
    family: NetfilterProtoFamily,
    table: &'a str,
    bytes: Vec<u8>,
}

impl Nftables {
    pub fn open() -> io::Result<Self> {
        let netlink = Netlink::open(NETLINK_NETFILTER)?;
        netlink.socket.set_cap_ack(true).map(|()| Self(netlink))
    }

    /// Applies all of the batches, or none.
    pub fn commit(&mut self, batches: &[Batch<'_>]) -> io::Result<()> {
        let header =
            || NetfilterHeader::new(NetfilterProtoFamily::Unspec, 0, libc::NFNL_SUBSYS_NFTABLES as u16);
        let [begin, end] = [ControlMessage::BatchBegin, ControlMessage::BatchEnd]
            .map(|mark| netlink::request(&NetfilterMessage::new(header(), mark), 0));
        let changes = batches.iter().map(|batch| &batch.bytes[..]);
        let mut bytes = Vec::from_iter([&begin[..]].into_iter().chain(changes).chain([&end[..]])).concat();
        // Any change that fails is answered first, so only the last needs acknowledging.
        let changes = begin.len()..bytes.len() - end.len();
        let Some(last) = netlink::messages(&bytes[changes.clone()]).last().map(<[u8]>::len) else {
            return Ok(());
        };
        let mut last = netlink_packet_core::NetlinkBuffer::new(&mut bytes[changes.end - last..]);
        last.set_flags(last.flags() | NLM_F_ACK);

        rustix::net::sockopt::set_socket_send_buffer_size_force(&self.0.socket, bytes.len() + 4096)?;
        let outcome = self.0.exchange(&bytes).try_for_each(|reply| reply.map(drop));
        if outcome.is_err() {
            // Further errors wait in the old socket.
            *self = Self::open()?;
        }
        outcome
    }

    /// Leaves out what the library cannot parse, such as other programs' unusual rules.
    pub fn list(
        &self,
        family: NetfilterProtoFamily,
        request: NfTablesMessage,
    ) -> io::Result<Vec<NfTablesMessage>> {
        let mut listed = Vec::new();
        self.0.call(&netfilter_request(family, request, NLM_F_DUMP), |reply: NetfilterMessage| {
            if let NetfilterMessageInner::NfTables(message) = reply.inner {
                listed.push(message);
            }
        })?;
        Ok(listed)
    }

    /// In hostlane's table.
    pub fn count_rules(&self) -> io::Result<usize> {
        let rules =
            NfTablesMessage::GetRule(RuleMessage { attributes: vec![RuleAttribute::Table(TABLE.into())] });
        let request = netfilter_request(NetfilterProtoFamily::Inet, rules, NLM_F_DUMP);
        self.0.exchange(&request).map(|reply| reply.map(|_| 1)).sum()
    }

    pub fn count_elements(&self, set: &str) -> io::Result<usize> {
        let attributes = vec![SetElementList::Table(TABLE.into()), SetElementList::Set(set.into())];
        let count = |part: &NfTablesMessage| {
            let NfTablesMessage::NewSetElement(part) = part else { return None };
            super::find!(part.attributes, SetElementList::Elements).map(Vec::len)
        };
        let request = NfTablesMessage::GetSetElement(SetElementMessage { attributes });
        Ok(self.list(NetfilterProtoFamily::Inet, request)?.iter().filter_map(count).sum())
    }
}

impl<'a> Batch<'a> {
    pub fn new(family: NetfilterProtoFamily, table: &'a str) -> Self {
        Self { family, table, bytes: Vec::new() }
    }

    /// Begins by removing the table. Adding it first makes that succeed when there is none.
    pub fn without(table: &'a str) -> Self {
        let mut batch = Self::new(NetfilterProtoFamily::Inet, table).with_table();
        batch.push(libc::NFT_MSG_DELTABLE, None, &[]);
        batch
    }

    pub fn with_table(mut self) -> Self {
        self.push(libc::NFT_MSG_NEWTABLE, None, &[]);
        self
    }

    pub fn add_chain(&mut self, name: &str, hook: Option<Hook>) {
        let mut chain = vec![ChainAttribute::Name(name.into())];
        if let Some((kind, hook, priority)) = hook {
            let (hook, priority) = (HookNumber::Inet(hook), HookAttribute::Priority(priority as u32));
            chain.push(ChainAttribute::Hook(vec![HookAttribute::Number(hook), priority]));
            chain.push(ChainAttribute::Type(kind.into()));
        }
        self.push(libc::NFT_MSG_NEWCHAIN, None, &emitted(&&chain[..]));
    }

    pub fn delete_chain(&mut self, name: &str) {
        self.push(libc::NFT_MSG_DELCHAIN, None, &emitted(&ChainAttribute::Name(name.into())));
    }

    pub fn add_rule(&mut self, chain: &str, rule: &Rule, comment: Option<&str>) {
        let comment = comment.map(|text| [&[0, text.len() as u8 + 1], text.as_bytes(), &[0]].concat());
        let comment = emitted(&comment.map(RuleAttribute::UserData).as_slice());
        self.push(libc::NFT_MSG_NEWRULE, Some(chain), &[attribute(EXPRESSIONS, &rule.0), comment].concat());
    }

    /// One rule, or else all of them.
    pub fn delete_rules(&mut self, chain: &str, handle: Option<u64>) {
        self.push(
            libc::NFT_MSG_DELRULE,
            Some(chain),
            &emitted(&handle.map(RuleAttribute::Handle).as_slice()),
        );
    }

    pub fn add_set(&mut self, name: &str, mut description: Vec<SetAttribute>) {
        description.push(SetAttribute::Id(self.bytes.len() as u32));
        self.push(libc::NFT_MSG_NEWSET, Some(name), &emitted(&&description[..]));
    }

    pub fn delete_set(&mut self, name: &str) {
        self.push(libc::NFT_MSG_DELSET, Some(name), &[]);
    }

    pub fn flush_set(&mut self, name: &str) {
        self.push(libc::NFT_MSG_DELSETELEM, Some(name), &[]);
    }

    /// Adds them, or else deletes them.
    pub fn change_elements(&mut self, set: &str, adds: bool, entries: impl Iterator<Item = Entry>) {
        let kind = if adds { libc::NFT_MSG_NEWSETELEM } else { libc::NFT_MSG_DELSETELEM };
        let mut entries = entries.map(ListAttribute::Element).peekable();
        while entries.peek().is_some() {
            let part = SetElementList::Elements(entries.by_ref().take(ELEMENTS_PER_MESSAGE).collect());
            self.push(kind, Some(set), &emitted(&part));
        }
    }

    /// Every change names its table first, and then the chain or set that it is within.
    fn push(&mut self, kind: i32, within: Option<&str>, attributes: &[u8]) {
        let mut payload = emitted(&NetfilterHeader::new(self.family, 0, 0));
        for (number, name) in (1..).zip([Some(self.table), within].into_iter().flatten()) {
            payload.extend(attribute(number, format!("{name}\0").as_bytes()));
        }
        payload.extend(attributes);
        let kind = (libc::NFNL_SUBSYS_NFTABLES << 8 | kind) as u16;
        self.bytes.extend(netlink::raw_request(kind, NLM_F_CREATE | NLM_F_APPEND, &payload));
    }
}
