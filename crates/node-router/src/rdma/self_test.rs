//! Whether Soft-RoCE works between two network namespaces of this node.

use std::fs::{self, File};
use std::io;
use std::net::{IpAddr, Ipv4Addr};
use std::os::fd::AsRawFd;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use hostlane_kernel::{host, netns, rdma_cm};
use hostlane_model::linux::OLDEST_FOR_RDMA;
use ipnet::IpNet;
use netlink_packet_core::NLM_F_CREATE;
use rtnetlink::packet_route::RouteNetlinkMessage::{NewLink, SetLink};
use rtnetlink::packet_route::address::AddressScope;
use rtnetlink::packet_route::link::{InfoData, InfoVeth};
use rtnetlink::{LinkUnspec, LinkVeth};

use crate::netlink::LOOPBACK;
use crate::netlink::rdma::Devices;
use crate::netlink::routing::Routing;
use crate::netlink::tc::{Queue, ROOT, Tc};
use crate::platform;

const LINK: &str = "eth0";
const ENDS: [(&str, Ipv4Addr); 2] =
    [("hostlane-test1", Ipv4Addr::new(192, 0, 2, 1)), ("hostlane-test2", Ipv4Addr::new(192, 0, 2, 2))];
const TIMEOUT: Duration = Duration::from_secs(1);
const TRIES: usize = 4;

pub fn run() -> Result<()> {
    let version = platform::version(host::ROOT.as_ref()).context("the kernel's version is unknown")?;
    ensure!(
        version >= OLDEST_FOR_RDMA,
        "Soft-RoCE needs Linux {OLDEST_FOR_RDMA} in a pod, and this is {version}"
    );
    let all = Devices::open().context("the kernel has no Soft-RoCE")?;
    let controllers =
        fs::read_to_string(host::on_node("/sys/fs/cgroup/cgroup.controllers")).unwrap_or_default();
    ensure!(
        controllers.split_whitespace().any(|it| it == "rdma"),
        "quotas need cgroup v2 with its rdma controller"
    );
    let namespaces = [netns::create()?, netns::create()?];
    netns::within(&namespaces[0], || Tc::open()?.set_queue(LOOPBACK, ROOT, Queue::FqCodel))?
        .context("limits on RDMA need fq_codel")?;
    let outcome = exchange(&all, &namespaces);
    for (_, index) in all.list()?.into_iter().filter(|(name, _)| ENDS.iter().any(|(own, _)| own == name)) {
        all.remove(index)?;
    }
    outcome
}

fn exchange(all: &Devices, namespaces @ [near, far]: &[File; 2]) -> Result<()> {
    let peer = LinkUnspec::new_with_name(LINK).setns_by_fd(far.as_raw_fd()).build();
    let pair = LinkVeth::new(LINK, LINK).set_info_data(InfoData::Veth(InfoVeth::Peer(peer))).down().build();
    netns::within(near, || Routing::open()?.change(NewLink(pair), NLM_F_CREATE))??;
    for (namespace, (name, address)) in namespaces.iter().zip(ENDS) {
        netns::within(namespace, || raise(address))??;
        netns::within(namespace, || Devices::open()?.add(name, LINK))?
            .context("the kernel has no Soft-RoCE")?;
    }
    let manager = all.connection_manager().context("the kernel has no RDMA connection manager")?;
    let knock = || {
        let manager = File::options().read(true).write(true).open(host::on_node(&manager.path))?;
        netns::within(near, || rdma_cm::knock(manager, ENDS[1].1, TIMEOUT))?
    };
    // The first try only brings the ARP answer, which the kernel overlooks until it times out.
    (1..TRIES).fold(knock(), |last, _| last.or_else(|_| knock())).context("Soft-RoCE fails its self-test")
}

fn raise(address: Ipv4Addr) -> io::Result<()> {
    let (routing, link) = (Routing::open()?, nix::net::if_::if_nametoindex(LINK)?);
    routing.change(SetLink(LinkUnspec::new_with_index(link).up().build()), 0)?;
    routing.add_address(link, IpNet::new_assert(IpAddr::V4(address), 24), AddressScope::Universe)
}
