//! One nftables rule, built in the order in which `nft` would spell it.

use std::net::IpAddr;
use std::ops::RangeInclusive;

use hostlane_kernel::netlink::emitted;
use hostlane_model::address::Family;
use netlink_packet_core::DefaultNla;
use netlink_packet_netfilter::nftables::{
    Bitwise, ChecksumType, Cmp, DataAttribute, ExpressionAttribute, Expressions, Immediate, ListAttribute,
    Lookup, Meta, MetaKey, Operator, Payload, Register, Verdict, VerdictAttribute,
};

const REGISTER: Register = Register::Reg1;
const NETWORK: u32 = libc::NFT_PAYLOAD_NETWORK_HEADER as u32;
const TRANSPORT: u32 = libc::NFT_PAYLOAD_TRANSPORT_HEADER as u32;
const PORTS_GIVEN: u32 = 0x02;
const FULLY_RANDOM: u32 = 0x10;
pub const ACCEPT: Verdict = Verdict::Other(libc::NF_ACCEPT as u32);
pub const DROP: Verdict = Verdict::Other(libc::NF_DROP as u32);

/// Something that a rule reads.
#[derive(Clone, Copy)]
pub enum Field {
    InLink,
    OutLink,
    Family,
    Transport,
    Priority,
    Mark,
    Source(Family),
    Destination(Family),
    /// An offset and a length in bytes, from the start of the transport header.
    Header(u32, u32),
    /// A byte that says whether a TCP header has an option of this kind.
    HasOption(u8),
    /// From conntrack, as are all that follow.
    State,
    Direction,
    Status,
    Protocol,
    Client(Family),
    Server(Family),
    ServerPort,
}

/// Its expressions, encoded, so that rules are cheap to keep, compare and hash.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Rule(pub(super) Vec<u8>);

impl Field {
    /// The expression that reads it into a register, and its length.
    fn load(self, to: Register) -> (Expressions, u32) {
        let by = |family, v4, v6| if family == Family::V4 { v4 } else { v6 };
        let meta =
            |key, length| (Expressions::Meta(vec![Meta::DestinationRegister(to), Meta::Key(key)]), length);
        let header =
            |base, at, length| (payload(Payload::DestinationRegister(to), base, at, length, []), length);
        let conntrack = |key: i32, is_reply: Option<bool>, length| {
            let direction = is_reply.map(|is_reply| (3, vec![is_reply.into()]));
            (
                untyped("ct", [number(1, to.into()), number(2, key as u32)].into_iter().chain(direction)),
                length,
            )
        };
        let source = |family, is_reply| match family {
            Family::V4 => conntrack(libc::NFT_CT_SRC_IP, Some(is_reply), 4),
            Family::V6 => conntrack(libc::NFT_CT_SRC_IP6, Some(is_reply), 16),
        };
        match self {
            Self::InLink => meta(MetaKey::Iifname, 16),
            Self::OutLink => meta(MetaKey::Oifname, 16),
            Self::Family => meta(MetaKey::Nfproto, 1),
            Self::Transport => meta(MetaKey::L4Proto, 1),
            Self::Priority => meta(MetaKey::Priority, 4),
            Self::Mark => meta(MetaKey::Mark, 4),
            Self::Source(family) => header(NETWORK, by(family, 12, 8), by(family, 4, 16)),
            Self::Destination(family) => header(NETWORK, by(family, 16, 24), by(family, 4, 16)),
            Self::Header(offset, length) => header(TRANSPORT, offset, length),
            Self::HasOption(kind) => {
                let (tcp_option, is_present) = (number(6, 1), number(5, 1));
                let whole = [number(1, to.into()), (2, vec![kind]), number(3, 0), number(4, 1)];
                (untyped("exthdr", whole.into_iter().chain([is_present, tcp_option])), 1)
            }
            Self::State => conntrack(libc::NFT_CT_STATE, None, 4),
            Self::Direction => conntrack(libc::NFT_CT_DIRECTION, None, 1),
            Self::Status => conntrack(libc::NFT_CT_STATUS, None, 4),
            Self::Protocol => conntrack(libc::NFT_CT_PROTOCOL, None, 1),
            Self::Client(family) => source(family, false),
            Self::Server(family) => source(family, true),
            Self::ServerPort => conntrack(libc::NFT_CT_PROTO_SRC, Some(true), 2),
        }
    }
}

impl Rule {
    /// A value that is shorter than the field is compared with its start.
    pub fn is(self, field: Field, value: impl AsRef<[u8]>) -> Self {
        self.load(&[field]).compare(Operator::Equal, value.as_ref())
    }

    pub fn differs(self, field: Field, value: impl AsRef<[u8]>) -> Self {
        self.load(&[field]).compare(Operator::NotEqual, value.as_ref())
    }

    pub fn within<T: AsRef<[u8]> + PartialEq>(self, field: Field, [first, last]: [T; 2]) -> Self {
        if first == last {
            return self.is(field, first);
        }
        let above = self.load(&[field]).compare(Operator::GreatherThanEqual, first.as_ref());
        above.compare(Operator::LessThanEqual, last.as_ref())
    }

    /// Whether the field has any of these bits is as `expected`.
    pub fn has(self, field: Field, bits: &[u8], expected: bool) -> Self {
        let (none, operator) =
            (vec![0; bits.len()], if expected { Operator::NotEqual } else { Operator::Equal });
        self.load(&[field]).mask(bits, &none).compare(operator, &none)
    }

    pub fn in_set(self, fields: &[Field], set: &str) -> Self {
        self.load(fields)
            .and(Expressions::Lookup(vec![Lookup::Set(set.into()), Lookup::SourceRegister(REGISTER)]))
    }

    pub fn not_in_set(self, field: Field, set: &str) -> Self {
        let inverted = Lookup::Flags(libc::NFT_LOOKUP_F_INV as u32);
        let lookup = vec![Lookup::Set(set.into()), Lookup::SourceRegister(REGISTER), inverted];
        self.load(&[field]).and(Expressions::Lookup(lookup))
    }

    /// Takes the verdict from a map.
    pub fn by_map(self, field: Field, map: &str) -> Self {
        let to = Lookup::DestinationRegister(Register::Verdict);
        let lookup = vec![Lookup::Set(map.into()), Lookup::SourceRegister(REGISTER), to];
        self.load(&[field]).and(Expressions::Lookup(lookup))
    }

    pub fn ip(self, family: Family) -> Self {
        self.is(Field::Family, [nfproto(family)])
    }

    pub fn bound_for(self, protocol: u8, ports: &RangeInclusive<u16>) -> Self {
        self.is(Field::Transport, [protocol]).within(Field::Header(2, 2), port_bounds(ports))
    }

    pub fn then(mut self, rest: &Self) -> Self {
        self.0.extend(&rest.0);
        self
    }

    pub fn verdict(self, code: Verdict, chain: Option<&str>) -> Self {
        self.store(Register::Verdict, verdict(code, chain))
    }

    pub fn accept(self) -> Self {
        self.verdict(ACCEPT, None)
    }

    pub fn discard(self) -> Self {
        self.verdict(DROP, None)
    }

    pub fn jump(self, chain: &str) -> Self {
        self.verdict(Verdict::Jump, Some(chain))
    }

    pub fn goto(self, chain: &str) -> Self {
        self.verdict(Verdict::Goto, Some(chain))
    }

    /// A statement with no arguments, such as `notrack`.
    pub fn statement(self, name: &str) -> Self {
        self.and(untyped(name, []))
    }

    pub fn set_meta(self, key: MetaKey, value: &[u8]) -> Self {
        let set = Expressions::Meta(vec![Meta::Key(key), Meta::SourceRegister(REGISTER)]);
        self.store(REGISTER, data(value)).and(set)
    }

    pub fn add_to_mark(self, bits: u32) -> Self {
        let set = Expressions::Meta(vec![Meta::Key(MetaKey::Mark), Meta::SourceRegister(REGISTER)]);
        self.load(&[Field::Mark]).mask(&(!bits).to_ne_bytes(), &bits.to_ne_bytes()).and(set)
    }

    pub fn set_dscp(self, family: Family, dscp: u8) -> Self {
        let (shift, checksum) = match family {
            Family::V4 => (2, vec![Payload::CsumType(ChecksumType::Inet), Payload::CsumOffset(10)]),
            Family::V6 => (6, Vec::new()),
        };
        self.and(payload(Payload::DestinationRegister(REGISTER), NETWORK, 0, 2, []))
            .mask(&(!(0x3f_u16 << shift)).to_be_bytes(), &(u16::from(dscp) << shift).to_be_bytes())
            .and(payload(Payload::SourceRegister(REGISTER), NETWORK, 0, 2, checksum))
    }

    pub fn masquerade(self, ports: &RangeInclusive<u16>, is_random: bool) -> Self {
        let ([first, last], flags) =
            (port_bounds(ports), PORTS_GIVEN | if is_random { FULLY_RANDOM } else { 0 });
        let masquerade = [number(1, flags), number(2, REGISTER.into()), number(3, Register::Reg2.into())];
        self.store(REGISTER, data(&first)).store(Register::Reg2, data(&last)).and(untyped("masq", masquerade))
    }

    pub fn reset(self) -> Self {
        self.and(untyped("reject", [number(1, libc::NFT_REJECT_TCP_RST as u32)]))
    }

    pub fn prohibit(self) -> Self {
        let code = (2, vec![libc::NFT_REJECT_ICMPX_ADMIN_PROHIBITED as u8]);
        self.and(untyped("reject", [number(1, libc::NFT_REJECT_ICMPX_UNREACH as u32), code]))
    }

    pub fn limit(self, per_second: u64, burst: u32) -> Self {
        let rate = [(1, per_second.to_be_bytes().into()), (2, 1u64.to_be_bytes().into()), number(3, burst)];
        self.and(untyped("limit", rate))
    }

    /// Sends the packet's headers to an nflog group at once.
    pub fn log(self, group: u16, prefix: &str) -> Self {
        let (group, prefix) = ((1, group.to_be_bytes().into()), (2, format!("{prefix}\0").into()));
        self.and(untyped("log", [group, prefix, number(3, 64), (4, 1u16.to_be_bytes().into())]))
    }

    /// Side by side, each padded to four bytes, as a set's key has them.
    fn load(self, fields: &[Field]) -> Self {
        let mut register = libc::NFT_REG32_00 as u32;
        fields.iter().fold(self, |rule, field| {
            let (expression, length) = field.load(register.into());
            register += length.div_ceil(4);
            rule.and(expression)
        })
    }

    fn compare(self, operator: Operator, value: &[u8]) -> Self {
        self.and(Expressions::Cmp(vec![
            Cmp::SourceRegister(REGISTER),
            Cmp::Op(operator),
            Cmp::Data(data(value)),
        ]))
    }

    fn mask(self, and: &[u8], xor: &[u8]) -> Self {
        let registers = [Bitwise::SourceRegister(REGISTER), Bitwise::DestinationRegister(REGISTER)];
        let operands = [Bitwise::Length(and.len() as u32), Bitwise::Mask(data(and)), Bitwise::Xor(data(xor))];
        self.and(Expressions::Bitwise(registers.into_iter().chain(operands).collect()))
    }

    fn store(self, register: Register, value: DataAttribute) -> Self {
        self.and(Expressions::Immediate(vec![
            Immediate::DestinationRegister(register),
            Immediate::Data(value),
        ]))
    }

    fn and(mut self, expression: Expressions) -> Self {
        self.0.extend(emitted(&ListAttribute::<ExpressionAttribute>::from(expression)));
        self
    }
}

pub fn verdict(code: Verdict, chain: Option<&str>) -> DataAttribute {
    let chain = chain.map(|name| VerdictAttribute::Chain(name.into()));
    DataAttribute::Verdict([VerdictAttribute::Code(code)].into_iter().chain(chain).collect())
}

pub fn data(value: &[u8]) -> DataAttribute {
    DataAttribute::Value(value.into())
}

/// A link's whole name, as opposed to a prefix.
pub fn link(name: &str) -> Vec<u8> {
    name.bytes().chain([0; libc::IFNAMSIZ]).take(libc::IFNAMSIZ).collect()
}

pub fn octets(address: IpAddr) -> Vec<u8> {
    hostlane_api::address::encode(address)
}

pub fn port_bounds(ports: &RangeInclusive<u16>) -> [[u8; 2]; 2] {
    [ports.start(), ports.end()].map(|port| port.to_be_bytes())
}

fn nfproto(family: Family) -> u8 {
    (if family == Family::V4 { libc::NFPROTO_IPV4 } else { libc::NFPROTO_IPV6 }) as u8
}

fn payload(
    register: Payload,
    base: u32,
    at: u32,
    length: u32,
    more: impl IntoIterator<Item = Payload>,
) -> Expressions {
    let place = [register, Payload::Base(base), Payload::Offset(at), Payload::Len(length)];
    Expressions::Payload(place.into_iter().chain(more).collect())
}

/// An expression that the library has no type for. Its attributes are numbered as in linux/netfilter/nf_tables.h.
fn untyped(name: &str, attributes: impl IntoIterator<Item = (u16, Vec<u8>)>) -> Expressions {
    let attributes = attributes.into_iter().map(|(kind, value)| DefaultNla::new(kind, value)).collect();
    Expressions::Other { expression_type: name.into(), attributes }
}

fn number(kind: u16, value: u32) -> (u16, Vec<u8>) {
    (kind, value.to_be_bytes().into())
}
