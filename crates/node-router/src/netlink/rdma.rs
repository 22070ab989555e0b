//! RDMA devices. The numbers are those of `<rdma/rdma_netlink.h>`.

use std::collections::BTreeMap;
use std::io;

use hostlane_kernel::netlink::{Netlink, attribute, raw_request};
use netlink_packet_core::{NLM_F_ACK, NLM_F_DUMP, NetlinkBuffer, NlaBuffer, NlasIterator};
use netlink_sys::protocols::NETLINK_RDMA;
use serde::{Deserialize, Serialize};

const NLDEV: u16 = 5 << 10;
const GET: u16 = 1;
const NEW_LINK: u16 = 3;
const DELETE_LINK: u16 = 4;
const GET_QUEUE_PAIRS: u16 = 10;
const GET_CHARDEV: u16 = 15;

const INDEX: u16 = 1;
const NAME: u16 = 2;
const QUEUE_PAIRS: u16 = 19;
const KERNEL_OWNER: u16 = 29;
const NETDEV_NAME: u16 = 51;
const LINK_TYPE: u16 = 65;
const CHARDEV_TYPE: u16 = 69;
const CHARDEV_NAME: u16 = 70;
const CHARDEV: u16 = 72;

/// A character device.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DeviceFile {
    pub path: String,
    pub number: u64,
}

/// The kernel loads the modules that each call needs.
pub struct Devices(Netlink);

impl Devices {
    pub fn open() -> io::Result<Self> {
        Netlink::open(NETLINK_RDMA).map(Self)
    }

    /// The index of each, by name.
    pub fn list(&self) -> io::Result<BTreeMap<String, u32>> {
        let entry = |reply: &Vec<u8>| Some((text(reply, NAME)?, u32::from_ne_bytes(number(reply, INDEX)?)));
        Ok(self.ask(GET, NLM_F_DUMP, &[])?.iter().filter_map(entry).collect())
    }

    /// Puts a Soft-RoCE device on a link of the namespace that this was opened in.
    pub fn add(&self, name: &str, link: &str) -> io::Result<()> {
        let attributes = [string(NAME, name), string(LINK_TYPE, "rxe"), string(NETDEV_NAME, link)];
        self.ask(NEW_LINK, NLM_F_ACK, &attributes).map(drop)
    }

    pub fn remove(&self, index: u32) -> io::Result<()> {
        self.ask(DELETE_LINK, NLM_F_ACK, &[attribute(INDEX, &index.to_ne_bytes())]).map(drop)
    }

    pub fn verbs_file(&self, index: u32) -> io::Result<DeviceFile> {
        self.file(&[string(CHARDEV_TYPE, "uverbs"), attribute(INDEX, &index.to_ne_bytes())])
    }

    pub fn connection_manager(&self) -> io::Result<DeviceFile> {
        self.file(&[string(CHARDEV_TYPE, "rdma_cm")])
    }

    /// How many the device has, beside the kernel's own.
    pub fn queue_pairs(&self, index: u32) -> io::Result<usize> {
        let replies = self.ask(GET_QUEUE_PAIRS, NLM_F_DUMP, &[attribute(INDEX, &index.to_ne_bytes())])?;
        let tables = replies.iter().filter_map(|reply| value(reply, QUEUE_PAIRS));
        let entries = tables.flat_map(|table| NlasIterator::new(table).flatten());
        Ok(entries.filter(|entry| value(entry.value(), KERNEL_OWNER).is_none()).count())
    }

    fn file(&self, attributes: &[Vec<u8>]) -> io::Result<DeviceFile> {
        let file = |reply: &Vec<u8>| {
            let path = format!("/dev/infiniband/{}", text(reply, CHARDEV_NAME)?);
            Some(DeviceFile { path, number: u64::from_ne_bytes(number(reply, CHARDEV)?) })
        };
        self.ask(GET_CHARDEV, NLM_F_ACK, attributes)?
            .iter()
            .find_map(file)
            .ok_or(io::ErrorKind::NotFound.into())
    }

    /// Returns each reply's attributes.
    fn ask(&self, command: u16, flags: u16, attributes: &[Vec<u8>]) -> io::Result<Vec<Vec<u8>>> {
        let replies = self.0.exchange(&raw_request(NLDEV + command, flags, &attributes.concat()));
        replies.map(|reply| Ok(NetlinkBuffer::new(&reply?).payload().to_vec())).collect()
    }
}

fn string(kind: u16, text: &str) -> Vec<u8> {
    attribute(kind, &[text.as_bytes(), &[0]].concat())
}

fn value(attributes: &[u8], kind: u16) -> Option<&[u8]> {
    let found: NlaBuffer<&[u8]> = NlasIterator::new(attributes).flatten().find(|it| it.kind() == kind)?;
    let length = found.length().into();
    found.into_inner().get(4..length)
}

fn text(attributes: &[u8], kind: u16) -> Option<String> {
    netlink_packet_core::parse_string(value(attributes, kind)?).ok()
}

fn number<const N: usize>(attributes: &[u8], kind: u16) -> Option<[u8; N]> {
    value(attributes, kind)?.try_into().ok()
}
