//! The veth pair, and everything inside the pod's namespace. The router adds the node's route to the pod.

use std::collections::HashMap;
use std::fs::{self, File};
use std::net::{IpAddr, Ipv4Addr};
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use futures::TryStreamExt;
use hostlane_model::address::PodIp;
use hostlane_model::sandbox::{LINK_PREFIX, Sandbox, SandboxId};
use hostlane_model::wiring::{DOORBELL_PRIORITY, DOORBELL_TABLE, GATEWAY_MAC, doorbell_sysctls, pod_mac};
use hostlane_wire::DOORBELL_MARK;
use ipnet::IpNet;
use nix::errno::Errno;
use nix::sched::{CloneFlags, setns};
use rtnetlink::packet_route::AddressFamily;
use rtnetlink::packet_route::address::AddressHeaderFlags;
use rtnetlink::packet_route::link::{InfoData, InfoVeth, LinkAttribute, LinkFlags, LinkMessage};
use rtnetlink::packet_route::route::{RouteAttribute, RouteScope, RouteType};
use rtnetlink::packet_route::rule::RuleAction;
use rtnetlink::{Handle, LinkUnspec, LinkVeth, RouteMessageBuilder};

use crate::call::Request;
use crate::error::{Code, OrFail, Result};

const OWN_NAMESPACE: &str = "/proc/thread-self/ns/net";
const LOOPBACK: u32 = 1;

pub struct Node(Handle);

pub struct Pod {
    namespace: File,
    netlink: Handle,
}

impl Node {
    pub fn open() -> Result<Self> {
        open_netlink().map(Self)
    }

    /// Fails if an ADD would collide with something, which is then not its to roll back.
    pub async fn ensure_vacant(&self, pod: &Pod, request: &Request) -> Result<()> {
        let interface = &request.interface;
        if find_link(&pod.netlink, interface).await?.is_some() {
            return Err(Code::InterfaceExists
                .because(format!("{interface} already exists in {}", request.netns.display())));
        }
        if find_link(&self.0, &request.id().link()).await?.is_some() {
            return Err(Code::InterfaceExists
                .because(format!("the container already has {interface} in another namespace")));
        }
        Ok(())
    }

    pub async fn connect(&self, pod: &Pod, sandbox: &Sandbox, mtu: u32) -> Result<()> {
        let name = sandbox.id().link();
        let pod_end =
            LinkUnspec::new_with_name(&sandbox.interface).mtu(mtu).address(pod_mac(sandbox.id()).into());
        let pod_end = InfoVeth::Peer(pod_end.setns_by_fd(pod.namespace.as_raw_fd()).build());
        let pair = LinkVeth::new(&name, &sandbox.interface).set_info_data(InfoData::Veth(pod_end));
        // Both ends know each other's MAC, so the node has no reason to answer a pod's ARP.
        let pair = pair.mtu(mtu).address(GATEWAY_MAC.into()).arp(false);
        self.0
            .link()
            .add(pair.build())
            .execute()
            .await
            .or_fail(Code::Kernel, format_args!("cannot create {name}"))?;

        if has_ipv6(sandbox) {
            write_sysctl(&format!("ipv6/conf/{name}/disable_ipv6"), "0")?;
        }
        let addresses: Vec<_> = sandbox.addresses.iter().map(PodIp::to_string).collect();
        let up = LinkUnspec::new_with_name(&name).alias(addresses.join(" ")).up().build();
        self.0
            .link()
            .set(up)
            .execute()
            .await
            .or_fail(Code::Kernel, format_args!("cannot bring {name} up"))?;
        pod.configure(sandbox).await
    }

    /// Takes the pod's end and the node's route along.
    pub async fn disconnect(&self, id: SandboxId) -> Result<()> {
        match self.0.link().del_with_message(LinkUnspec::new_with_name(&id.link()).build()).execute().await {
            Err(error) if is(&error, Errno::ENODEV) => Ok(()),
            outcome => outcome.or_fail(Code::Kernel, format_args!("cannot remove {}", id.link())),
        }
    }

    /// The addresses that each pod's link is labelled with, by the link's name.
    pub async fn labelled_addresses(&self) -> Result<HashMap<String, Vec<PodIp>>> {
        let links = self.0.link().get().execute().try_collect::<Vec<_>>().await;
        let labelled =
            links.or_fail(Code::Kernel, "cannot list the node's links")?.into_iter().filter_map(|link| {
                let (mut name, mut addresses) = (None, Vec::new());
                for attribute in link.attributes {
                    match attribute {
                        LinkAttribute::IfName(own) => name = own.starts_with(LINK_PREFIX).then_some(own),
                        LinkAttribute::IfAlias(alias) => {
                            addresses.extend(alias.split(' ').flat_map(str::parse).map(PodIp))
                        }
                        _ => {}
                    }
                }
                Some((name?, addresses))
            });
        Ok(labelled.collect())
    }

    pub async fn check(&self, pod: &Pod, sandbox: &Sandbox) -> Result<()> {
        let node_end = live_link(&self.0, &sandbox.id().link()).await?;
        let pod_end = live_link(&pod.netlink, &sandbox.interface).await?;
        let (interface, index) = (&sandbox.interface, pod_end.header.index);
        let expect =
            |holds: bool, problem: String| if holds { Ok(()) } else { Err(Code::Drifted.because(problem)) };
        let ours = pod_end.attributes.contains(&LinkAttribute::Link(node_end.header.index))
            && pod_end.attributes.contains(&LinkAttribute::Address(pod_mac(sandbox.id()).into()));
        expect(ours, format!("{interface} is not the link that hostlane made, or its MAC has changed"))?;

        for &address in &sandbox.addresses {
            let assigned =
                pod.netlink.address().get().set_link_index_filter(index).set_address_filter(address.0);
            let assigned = listed(assigned.execute()).await?;
            expect(!assigned.is_empty(), format!("{interface} has lost the address {address}"))?;
        }
        Ok(())
    }
}

impl Pod {
    pub fn open(path: &Path) -> Result<Self> {
        let problem = format!("CNI_NETNS {} is not a pod's network namespace", path.display());
        let identity = |path: &Path| fs::metadata(path).map(|file| (file.dev(), file.ino()));
        let (pod, own) =
            (identity(path).or_fail(Code::InvalidEnvironment, &problem)?, identity(OWN_NAMESPACE.as_ref()));
        match own.or_fail(Code::Io, OWN_NAMESPACE)? {
            own if own == pod => {
                return Err(Code::InvalidEnvironment.because(format!("{problem}: it is the node's")));
            }
            // Opening a pipe or a device could block.
            (device, _) if device != pod.0 => return Err(Code::InvalidEnvironment.because(problem)),
            _ => {}
        }
        let namespace = File::open(path).or_fail(Code::InvalidEnvironment, &problem)?;
        let netlink = inside(&namespace, open_netlink)?;
        Ok(Self { namespace, netlink })
    }

    async fn configure(&self, sandbox: &Sandbox) -> Result<()> {
        let interface = &sandbox.interface;
        inside(&self.namespace, || {
            doorbell_sysctls(sandbox).try_for_each(|name| write_sysctl(name, "1"))?;
            if has_ipv6(sandbox) {
                write_sysctl("ipv6/conf/lo/disable_ipv6", "0")?;
                write_sysctl(&format!("ipv6/conf/{interface}/disable_ipv6"), "0")?;
                write_sysctl(&format!("ipv6/conf/{interface}/accept_dad"), "0")?;
            }
            Ok(())
        })?;
        for name in ["lo", interface] {
            let up = self.netlink.link().set(LinkUnspec::new_with_name(name).up().build()).execute().await;
            up.or_fail(Code::Kernel, format_args!("cannot bring the pod's {name} up"))?;
        }
        let index = live_link(&self.netlink, interface).await?.header.index;
        for &address in &sandbox.addresses {
            self.assign(index, address)
                .await
                .or_fail(Code::Kernel, format_args!("cannot give {interface} the address {address}"))?;
            self.route_doorbells(address).await.or_fail(Code::Kernel, "cannot add the pod's routing rule")?;
        }
        Ok(())
    }

    async fn assign(&self, index: u32, address: PodIp) -> Result<(), rtnetlink::Error> {
        let mut request = self.netlink.address().add(index, address.0, IpNet::from(address.0).prefix_len());
        request.message_mut().header.flags = AddressHeaderFlags::Nodad;
        request.execute().await?;
        let gateway = address.family().pod_gateway();
        self.netlink.neighbours().add(index, gateway).link_layer_address(&GATEWAY_MAC).execute().await?;
        let mut route = default_route(address).output_interface(index);
        // Without this, a program in the pod could add no route of its own through the gateway.
        if let IpAddr::V4(gateway) = gateway {
            let link = RouteMessageBuilder::<Ipv4Addr>::new().destination_prefix(gateway, 32);
            self.netlink
                .route()
                .add(link.output_interface(index).scope(RouteScope::Link).build())
                .execute()
                .await?;
        }
        route.get_mut().attributes.push(RouteAttribute::Gateway(gateway.into()));
        self.netlink.route().add(route.build()).execute().await
    }

    /// Both outlive the link, so an earlier ADD may have left them.
    async fn route_doorbells(&self, address: PodIp) -> Result<(), rtnetlink::Error> {
        let local =
            default_route(address).kind(RouteType::Local).scope(RouteScope::Host).output_interface(LOOPBACK);
        self.netlink.route().add(local.table_id(DOORBELL_TABLE).build()).replace().execute().await?;
        let rule = self.netlink.rule().add().fw_mark(DOORBELL_MARK).priority(DOORBELL_PRIORITY);
        let mut rule = rule.action(RuleAction::ToTable).table_id(DOORBELL_TABLE);
        rule.message_mut().header.family = family(address);
        rule.execute().await.or_else(|error| if is(&error, Errno::EEXIST) { Ok(()) } else { Err(error) })
    }
}

fn has_ipv6(sandbox: &Sandbox) -> bool {
    sandbox.addresses.iter().any(|address| address.0.is_ipv6())
}

fn family(address: PodIp) -> AddressFamily {
    if address.0.is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 }
}

fn default_route(address: PodIp) -> RouteMessageBuilder<IpAddr> {
    let mut route = RouteMessageBuilder::<IpAddr>::new();
    route.get_mut().header.address_family = family(address);
    route
}

fn open_netlink() -> Result<Handle> {
    let (connection, handle, _) =
        rtnetlink::new_connection().or_fail(Code::Kernel, "cannot open a netlink socket")?;
    tokio::spawn(connection);
    Ok(handle)
}

fn inside<T>(namespace: &File, work: impl FnOnce() -> Result<T>) -> Result<T> {
    let home = File::open(OWN_NAMESPACE).or_fail(Code::Io, OWN_NAMESPACE)?;
    setns(namespace, CloneFlags::CLONE_NEWNET).or_fail(Code::InvalidEnvironment, "cannot enter CNI_NETNS")?;
    let outcome = work();
    setns(home, CloneFlags::CLONE_NEWNET).or_fail(Code::Kernel, "cannot return to the node's namespace")?;
    outcome
}

fn write_sysctl(name: &str, value: &str) -> Result<()> {
    fs::write(Path::new("/proc/sys/net").join(name), value)
        .or_fail(Code::Kernel, format_args!("cannot set net/{name}"))
}

async fn listed<T>(dump: impl futures::Stream<Item = Result<T, rtnetlink::Error>>) -> Result<Vec<T>> {
    dump.try_collect().await.or_fail(Code::Kernel, "cannot read the pod's network settings")
}

async fn find_link(netlink: &Handle, name: &str) -> Result<Option<LinkMessage>> {
    match netlink.link().get().match_name(name).execute().try_next().await {
        Err(error) if is(&error, Errno::ENODEV) => Ok(None),
        outcome => outcome.or_fail(Code::Kernel, format_args!("cannot look up {name}")),
    }
}

async fn live_link(netlink: &Handle, name: &str) -> Result<LinkMessage> {
    let link = find_link(netlink, name).await?.filter(|link| link.header.flags.contains(LinkFlags::Up));
    link.ok_or_else(|| Code::Drifted.because(format!("the link {name} is down or gone")))
}

fn is(error: &rtnetlink::Error, errno: Errno) -> bool {
    matches!(error, rtnetlink::Error::NetlinkError(error) if -error.raw_code() == errno as i32)
}
