//! Bandwidth limits and DSCP that hold on both paths.
//!
//! Each limited pod has an HTB class per direction on one IFB device. Filters on its veth, and on the
//! links that carry the lane, send its packets through that class, so the two paths share one limit.
//! None of this exists on a node whose pods have no limits.

mod usage;

use std::collections::{BTreeSet, HashMap};
use std::ops::RangeInclusive;
use std::sync::Arc;

use anyhow::{Context, Result};
use futures::TryStreamExt;
use hostlane_ebpf::shaper::{Classifier, Limit, Shaper};
use hostlane_kernel::host::{self, GuardPaths};
use hostlane_kernel::netns;
use hostlane_model::limits::Limits;
use hostlane_model::policy::Direction;
use hostlane_model::sandbox::{LINK_PREFIX, Sandbox, SandboxId};
use hostlane_model::wiring::LANE_LINK;
use rtnetlink::packet_route::link::{LinkFlags, LinkLayerType};
use rtnetlink::{Handle, LinkIfb, LinkUnspec};
use tokio::sync::watch;

pub use self::usage::Meter;
use crate::netlink::tc::{HTB, Hook, Place, Queue, Tc};
use crate::netlink::{LOOPBACK, Links};

const DEVICE: &str = "hostlane.ifb";
/// A packet keeps its class as its priority, whose low four bits would pick a band on the uplink.
const CLASS_STEP: usize = 16;
const DISCARD_CLASS: u32 = HTB + CLASS_STEP as u32;
/// A class queues this fraction of a second, and at least three whole offloaded packets.
const QUEUES_PER_SECOND: u64 = 20;
const QUEUE_BYTES: RangeInclusive<u64> = 200_000..=64_000_000;
/// A limited pod's RoCE asks for an acknowledgement with each packet, or if it is faster, about this often.
const ROCE_ACKS_PER_SECOND: u64 = 10_000;
const ROCE_PACKET_BITS: u64 = 8 * 1024;

pub type Limited = Vec<(Arc<Sandbox>, Limits)>;

/// The pods that have an RDMA device.
pub type RdmaPods = watch::Sender<BTreeSet<SandboxId>>;

/// While there is a fault, pods that have limits stay off the lane.
pub type ShapingFaults = watch::Receiver<Option<ShapingFault>>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ShapingFault {
    pub cause: String,
    /// Whether bandwidth limits fail on the overlay as well as on the lane.
    pub on_overlay: bool,
}

/// The links that packets between nodes may cross.
pub struct Carriers {
    /// Those to the other nodes.
    pub uplinks: Vec<u32>,
    /// The others that have an address.
    pub addressed: Vec<u32>,
}

impl Carriers {
    /// Those whose frames the filters can read. Bonds, bridges and VLANs are among them.
    pub fn ethernet(&self, links: &Links) -> Vec<u32> {
        let ethernet = links.values().filter(|link| link.header.link_layer_type == LinkLayerType::Ether);
        let is_carrier = |index: &u32| self.uplinks.contains(index) || self.addressed.contains(index);
        ethernet.map(|link| link.header.index).filter(is_carrier).collect()
    }
}

#[derive(Default)]
pub struct Shaping {
    shaper: Option<Shaper>,
    pub meter: Meter,
    pub fault: watch::Sender<Option<ShapingFault>>,
    pub rdma_pods: RdmaPods,
}

#[derive(Clone, Debug)]
struct Class {
    id: u32,
    sandbox: Arc<Sandbox>,
    direction: Direction,
    bits_per_second: u64,
    carries_roce: bool,
}

impl Class {
    /// `bpf/roce.h` says what RoCE needs.
    fn queue(&self) -> Queue {
        let bytes =
            (self.bits_per_second / 8 / QUEUES_PER_SECOND).clamp(*QUEUE_BYTES.start(), *QUEUE_BYTES.end());
        if self.carries_roce { Queue::FqCodel } else { Queue::Fifo(bytes as u32) }
    }
}

#[derive(Default)]
struct Plan {
    classes: Vec<Class>,
    pods: HashMap<u64, Limit>,
    links: HashMap<u64, Limit>,
    filters: HashMap<(u32, Hook), Classifier>,
}

impl Shaping {
    /// Applies all that it can, and publishes which limits may not hold.
    pub async fn reconcile(
        &mut self,
        netlink: &Handle,
        limited: &Limited,
        carriers: &Carriers,
        links: &Links,
    ) {
        let fault = match self.shape(netlink, limited, carriers, links).await {
            Ok(on_lane) => on_lane.err().map(|error| (error, false)),
            Err(error) => Some((error, limited.iter().any(|(_, limits)| limits.has_total_bandwidth()))),
        };
        let fault = fault.map(|(error, on_overlay)| ShapingFault { cause: format!("{error:#}"), on_overlay });
        if *self.fault.borrow() != fault {
            if let Some(ShapingFault { cause, on_overlay }) = &fault {
                tracing::warn!(
                    cause,
                    on_overlay,
                    "limits cannot be enforced on the lane, so limited pods stay off it"
                );
            }
            self.fault.send_replace(fault);
        }
    }

    /// The inner error concerns only the lane.
    async fn shape(
        &mut self,
        netlink: &Handle,
        limited: &Limited,
        carriers: &Carriers,
        links: &Links,
    ) -> Result<Result<()>> {
        // The device is made first and removed last, so without it there is nothing to undo.
        if limited.is_empty() && !links.contains_key(DEVICE) {
            return Ok(Ok(()));
        }
        let device = ensure_device(netlink, links).await.with_context(|| format!("creating {DEVICE}"))?;
        let filtered = [carriers.ethernet(links), vec![LOOPBACK]].concat();
        let plan =
            Plan::of(limited, &self.rdma_pods.borrow(), &self.meter.classes(), device, filtered, links)?;
        let applied = tokio::task::block_in_place(|| self.apply(plan, device, links));
        if limited.is_empty() {
            self.shaper = None;
            return remove_device(netlink, device, links).await.and(applied);
        }
        applied
    }

    /// Nothing refers to a class before it exists, or after it is gone.
    fn apply(&mut self, plan: Plan, device: u32, links: &Links) -> Result<Result<()>> {
        let shaper = match &mut self.shaper {
            Some(shaper) => shaper,
            none => none
                .insert(Shaper::load(GuardPaths::prepare()?, DISCARD_CLASS).context("loading the shaper")?),
        };
        let tc = Tc::open()?;
        tc.ensure_htb(device).context("adding the HTB qdisc")?;
        tc.set_class(device, DISCARD_CLASS, 1 << 20, Queue::Fifo(0)).context("adding an HTB class")?;
        for class in &plan.classes {
            let rate = class.bits_per_second.div_ceil(8);
            tc.set_class(device, class.id, rate, class.queue()).context("setting an HTB class")?;
        }
        let mut on_overlay = shaper.set(&plan.pods, &plan.links).context("instructing the shaper");
        let mut on_lane = Ok(());
        for (name, link) in links.iter().map(|(name, link)| (name, link.header.index)) {
            for hook in [Hook::Ingress, Hook::Egress] {
                let changed = match plan.filters.get(&(link, hook)) {
                    Some(it @ Classifier::HairpinIn) => {
                        tc.attach_direct(link, hook, Place::Shaper, &shaper.classifier(*it)?)
                    }
                    Some(classifier) => tc.attach(link, hook, &shaper.classifier(*classifier)?, device),
                    None => tc.detach(link, hook, Place::Shaper),
                };
                // A pod may be deleted at any moment.
                if let Err(error) = changed
                    && error.raw_os_error() != Some(libc::ENODEV)
                {
                    let outcome = if name.starts_with(LINK_PREFIX) { &mut on_overlay } else { &mut on_lane };
                    *outcome = Err(error).with_context(|| format!("changing the {hook:?} filter of {name}"));
                }
            }
        }
        let has_hairpin = plan.filters.contains_key(&(LOOPBACK, Hook::Ingress)) && on_lane.is_ok();
        if let Some(lane) = host::lane_netns()? {
            on_lane = netns::within(lane, || shape_in_lane(shaper, &plan, has_hairpin))?.and(on_lane);
        }
        for id in tc.classes(device)? {
            if id != DISCARD_CLASS
                && !plan.classes.iter().any(|class| class.id == id)
                && let Err(error) = tc.remove_class(device, id)
            {
                tracing::warn!(%error, "could not remove an HTB class that no pod uses");
            }
        }
        self.meter.follow(device, plan.classes);
        on_overlay.map(|()| on_lane)
    }
}

/// What must be done inside the lane's namespace.
fn shape_in_lane(shaper: &mut Shaper, plan: &Plan, has_hairpin: bool) -> Result<()> {
    let (tc, program) = (Tc::open()?, shaper.classifier(Classifier::HairpinOut)?);
    let changed = match has_hairpin {
        true => tc.attach_direct(LOOPBACK, Hook::Egress, Place::Shaper, &program),
        false => tc.detach(LOOPBACK, Hook::Egress, Place::Shaper),
    };
    changed.context("changing the filter of the lane's loopback")?;
    shaper.pace(&plan.pods).context("pacing lane connections")
}

pub async fn remove(netlink: &Handle, links: &Links) -> Result<()> {
    let Some(device) = links.get(DEVICE) else { return Ok(()) };
    remove_device(netlink, device.header.index, links).await
}

/// A filter that outlived the device would drop whatever it matched.
async fn remove_device(netlink: &Handle, device: u32, links: &Links) -> Result<()> {
    let tc = Tc::open()?;
    for link in links.values() {
        [Hook::Ingress, Hook::Egress]
            .into_iter()
            .try_for_each(|hook| tc.detach(link.header.index, hook, Place::Shaper))?;
    }
    netlink.link().del(device).execute().await.with_context(|| format!("removing {DEVICE}"))
}

async fn ensure_device(netlink: &Handle, links: &Links) -> Result<u32> {
    match links.get(DEVICE) {
        Some(link) if link.header.flags.contains(LinkFlags::Up) => return Ok(link.header.index),
        Some(_) => netlink.link().set(LinkUnspec::new_with_name(DEVICE).up().build()).execute().await?,
        None => netlink.link().add(LinkIfb::new(DEVICE).txqueuelen(1000).up().build()).execute().await?,
    }
    Ok(netlink
        .link()
        .get()
        .match_name(DEVICE)
        .execute()
        .try_next()
        .await?
        .context("it disappeared")?
        .header
        .index)
}

fn ack_spacing(bits_per_second: u64) -> u16 {
    (bits_per_second / ROCE_PACKET_BITS / ROCE_ACKS_PER_SECOND).clamp(1, u16::MAX.into()) as u16
}

impl Plan {
    fn of(
        limited: &Limited,
        rdma_pods: &BTreeSet<SandboxId>,
        earlier: &[Class],
        device: u32,
        carriers: Vec<u32>,
        links: &Links,
    ) -> Result<Self> {
        let (mut plan, lane) = (Self::default(), links.get(LANE_LINK).map(|link| link.header.index));
        let earlier: HashMap<(SandboxId, Direction), u32> =
            earlier.iter().map(|class| ((class.sandbox.id(), class.direction), class.id)).collect();
        let all = (DISCARD_CLASS..=HTB | 0xffff).step_by(CLASS_STEP).skip(1);
        let mut free = all.filter(|id| !earlier.values().any(|taken| taken == id));

        for (sandbox, limits) in limited {
            let Some(veth) = links.get(&sandbox.id().link()).map(|link| link.header.index) else { continue };
            let carries_roce = rdma_pods.contains(&sandbox.id());
            let mut class = |direction, bandwidth: Option<u64>| -> Result<u32> {
                let Some(bits_per_second) = bandwidth else { return Ok(0) };
                let id = earlier.get(&(sandbox.id(), direction)).copied().or_else(|| free.next());
                let id = id.context("the node has more limited pods than HTB classes")?;
                plan.classes.push(Class {
                    id,
                    sandbox: sandbox.clone(),
                    direction,
                    bits_per_second,
                    carries_roce,
                });
                Ok(id)
            };
            let limit = Limit {
                // Pacing cannot express more, and its largest value means none.
                connection_rate: limits
                    .connection_bandwidth
                    .map_or(0, |bits| bits.div_ceil(8).min(u64::from(u32::MAX - 1)) as u32),
                egress_class: class(Direction::Egress, limits.egress_bandwidth)?,
                ingress_class: class(Direction::Ingress, limits.ingress_bandwidth)?,
                dscp: limits.dscp.unwrap_or(0).into(),
                ..Limit::default()
            };
            plan.pods.insert(sandbox.id().0, limit);
            let [egress_ack_spacing, ingress_ack_spacing] =
                [limits.egress_bandwidth, limits.ingress_bandwidth]
                    .map(|bits| bits.filter(|_| carries_roce).map_or(0, ack_spacing));
            plan.links
                .insert(veth.into(), Limit { egress_ack_spacing, ingress_ack_spacing, device, ..limit });
            let mut filter = |needed: bool, links: &[u32], hook, classifier| {
                plan.filters.extend(links.iter().filter(|_| needed).map(|link| ((*link, hook), classifier)));
            };
            // What a pod sends arrives at the node's end of its veth.
            filter(limit.egress_class != 0, &[veth], Hook::Ingress, Classifier::FromPod);
            filter(limit.ingress_class != 0, &[veth], Hook::Egress, Classifier::ToPod);
            filter(
                Limit { ingress_class: 0, ..limit } != Limit::default(),
                &carriers,
                Hook::Egress,
                Classifier::LaneOut,
            );
            filter(limit.ingress_class != 0, lane.as_slice(), Hook::Egress, Classifier::LaneIn);
            filter(
                Limit { dscp: 0, ..limit } != Limit::default(),
                &[LOOPBACK],
                Hook::Ingress,
                Classifier::HairpinIn,
            );
        }
        Ok(plan)
    }
}
