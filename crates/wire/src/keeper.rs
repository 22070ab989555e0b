//! The keeper's side of a pod: a SEQPACKET socket that passes host sockets, one per message.
//!
//! A client connects, sends one [`Request`] and gets one byte back, [`YES`] or [`NO`], with the descriptor
//! that it asked for. These calls are made once per connection or process, where gRPC would cost more than
//! the lane saves.

use crate::address::Endpoint;

pub const NO: u8 = 0;
pub const YES: u8 = 1;

/// The most spares that wait in one of a pod's queues.
pub const QUEUE_LENGTH: u8 = 32;
/// Whoever takes the spare that leaves this many behind asks for more.
pub const LOW_WATER: u8 = 16;

/// On a spare queue, each message from the keeper is one of these bytes, and a pod's is any byte: "more".
pub mod spare {
    /// Comes with a socket.
    pub const PLAIN: u8 = 0;
    /// Comes with a socket, and its taker asks for more.
    pub const REFILL: u8 = 1;
    /// Comes with none: the pod is at its limit, and its taker uses the overlay.
    pub const EXHAUSTED: u8 = 2;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Request {
    /// The pod's queue of `AF_INET` or `AF_INET6` spares, which all of its processes share.
    Queue { ipv6: bool },
    /// The host socket behind the doorbell that the caller accepted from `client` at its own `port`.
    Claim { client: [u8; 16], client_port: u16, port: u16 },
    /// The caller accepts from the companion with this `SO_COOKIE` by itself, and needs no doorbell.
    /// [`NO`] means that the companion has been replaced.
    Direct { companion: u64 },
    /// The caller has a listener that the router did not answer about.
    Unlisted,
}

impl Request {
    pub const SIZE: usize = 24;

    pub fn claim(client: Endpoint, own: Endpoint) -> Self {
        Self::Claim { client: client.address.octets(), client_port: client.port, port: own.port }
    }

    pub fn encode(self) -> [u8; Self::SIZE] {
        let mut bytes = [0; Self::SIZE];
        match self {
            Self::Queue { ipv6 } => bytes[..2].copy_from_slice(&[1, ipv6.into()]),
            Self::Claim { client, client_port, port } => {
                bytes[0] = 2;
                bytes[4..6].copy_from_slice(&client_port.to_be_bytes());
                bytes[6..8].copy_from_slice(&port.to_be_bytes());
                bytes[8..].copy_from_slice(&client);
            }
            Self::Direct { companion } => {
                bytes[0] = 3;
                bytes[16..].copy_from_slice(&companion.to_be_bytes());
            }
            Self::Unlisted => bytes[0] = 4,
        }
        bytes
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        match *<&[u8; Self::SIZE]>::try_from(bytes).ok()? {
            [1, ipv6, ..] => Some(Self::Queue { ipv6: ipv6 != 0 }),
            [2, _, _, _, client_high, client_low, high, low, client @ ..] => Some(Self::Claim {
                client,
                client_port: u16::from_be_bytes([client_high, client_low]),
                port: u16::from_be_bytes([high, low]),
            }),
            [3, ..] => Some(Self::Direct { companion: u64::from_be_bytes(*bytes.last_chunk()?) }),
            [4, ..] => Some(Self::Unlisted),
            _ => None,
        }
    }
}
