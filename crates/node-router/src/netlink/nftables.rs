//! Reading nftables, and changing it in transactions.

use std::io;

use hostlane_kernel::netlink::{self, Netlink};
use netlink_packet_core::{DefaultNla, NLM_F_ACK, NLM_F_APPEND, NLM_F_CREATE, NLM_F_DUMP};
use netlink_packet_netfilter::nftables::{
    ChainAttribute, ChainMessage, Hook as HookAttribute, HookNumber, InetHookNumber, ListAttribute,
    NfTablesMessage, RuleAttribute, RuleMessage, SetAttribute, SetElementAttribute, SetElementList,
    SetElementMessage, SetMessage, TableAttribute, TableMessage,
};
use netlink_packet_netfilter::none::ControlMessage;
use netlink_packet_netfilter::{
    NetfilterHeader, NetfilterMessage, NetfilterMessageInner, NetfilterProtoFamily,
};
use netlink_sys::protocols::NETLINK_NETFILTER;

use super::netfilter_request;
use super::rule::Rule;

pub const TABLE: &str = "hostlane";
const ADD: u16 = NLM_F_CREATE | NLM_F_APPEND;
const NFTA_RULE_EXPRESSIONS: u16 = 4 | 1 << 15;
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
    sets: u32,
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
        Self { family, table, bytes: Vec::new(), sets: 0 }
    }

    /// Begins by removing the table. Adding it first makes that succeed when there is none.
    pub fn without(table: &'a str) -> Self {
        let mut batch = Self::new(NetfilterProtoFamily::Inet, table).with_table();
        batch.push(NfTablesMessage::DeleteTable(batch.table_message()), 0);
        batch
    }

    pub fn with_table(mut self) -> Self {
        self.push(NfTablesMessage::NewTable(self.table_message()), NLM_F_CREATE);
        self
    }

    pub fn add_chain(&mut self, name: &str, hook: Option<Hook>) {
        let mut chain = self.chain_message(name);
        if let Some((kind, hook, priority)) = hook {
            let hook =
                [HookAttribute::Number(HookNumber::Inet(hook)), HookAttribute::Priority(priority as u32)];
            chain.attributes.extend([ChainAttribute::Type(kind.into()), ChainAttribute::Hook(hook.into())]);
        }
        self.push(NfTablesMessage::NewChain(chain), NLM_F_CREATE);
    }

    pub fn delete_chain(&mut self, name: &str) {
        self.push(NfTablesMessage::DeleteChain(self.chain_message(name)), 0);
    }

    pub fn add_rule(&mut self, chain: &str, rule: &Rule, comment: Option<&str>) {
        let expressions = RuleAttribute::Other(DefaultNla::new(NFTA_RULE_EXPRESSIONS, rule.0.clone()));
        let comment = comment.map(|text| [&[0, text.len() as u8 + 1], text.as_bytes(), &[0]].concat());
        let attributes = [expressions].into_iter().chain(comment.map(RuleAttribute::UserData));
        self.push(NfTablesMessage::NewRule(self.rule_message(chain, attributes)), ADD);
    }

    /// One rule, or else all of them.
    pub fn delete_rules(&mut self, chain: &str, handle: Option<u64>) {
        self.push(
            NfTablesMessage::DeleteRule(self.rule_message(chain, handle.map(RuleAttribute::Handle))),
            0,
        );
    }

    pub fn add_set(&mut self, name: &str, description: Vec<SetAttribute>) {
        self.sets += 1;
        let mut set = self.set_message(name);
        set.attributes.extend(description.into_iter().chain([SetAttribute::Id(self.sets)]));
        self.push(NfTablesMessage::NewSet(set), NLM_F_CREATE);
    }

    pub fn delete_set(&mut self, name: &str) {
        self.push(NfTablesMessage::DeleteSet(self.set_message(name)), 0);
    }

    pub fn flush_set(&mut self, name: &str) {
        self.push(NfTablesMessage::DeleteSetElement(self.element_message(name)), 0);
    }

    /// Adds them, or else deletes them.
    pub fn change_elements(&mut self, set: &str, adds: bool, entries: impl Iterator<Item = Entry>) {
        let mut entries = entries.map(ListAttribute::Element).peekable();
        while entries.peek().is_some() {
            let mut message = self.element_message(set);
            message
                .attributes
                .push(SetElementList::Elements(entries.by_ref().take(ELEMENTS_PER_MESSAGE).collect()));
            match adds {
                true => self.push(NfTablesMessage::NewSetElement(message), NLM_F_CREATE),
                false => self.push(NfTablesMessage::DeleteSetElement(message), 0),
            }
        }
    }

    fn table_message(&self) -> TableMessage {
        TableMessage { attributes: vec![TableAttribute::Name(self.table.into())] }
    }

    fn chain_message(&self, name: &str) -> ChainMessage {
        ChainMessage {
            attributes: vec![ChainAttribute::Table(self.table.into()), ChainAttribute::Name(name.into())],
        }
    }

    fn rule_message(&self, chain: &str, more: impl IntoIterator<Item = RuleAttribute>) -> RuleMessage {
        let place = [RuleAttribute::Table(self.table.into()), RuleAttribute::Chain(chain.into())];
        RuleMessage { attributes: place.into_iter().chain(more).collect() }
    }

    fn set_message(&self, name: &str) -> SetMessage {
        SetMessage {
            attributes: vec![SetAttribute::Table(self.table.into()), SetAttribute::Name(name.into())],
        }
    }

    fn element_message(&self, set: &str) -> SetElementMessage {
        SetElementMessage {
            attributes: vec![SetElementList::Table(self.table.into()), SetElementList::Set(set.into())],
        }
    }

    fn push(&mut self, message: NfTablesMessage, flags: u16) {
        self.bytes.extend(netfilter_request(self.family, message, flags));
    }
}
