//! The recorder's history, the flows that are open, and each pod's totals.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use anyhow::Result;
use hostlane_model::flow::{Event, Page, Party, Record, Traffic, Way};
use hostlane_model::policy::Protocol;
use hostlane_model::reason::Reason;
use hostlane_model::report::{Filter, PacketBytes, Path, PodStatus};
use hostlane_model::sandbox::SandboxId;

use super::router::Router;
use super::{connections, pods};
use crate::flows::now_micros;
use crate::recorder::{self, Sighting, describe};

/// Of one node's, in one answer.
const MAX_OPEN: usize = 20_000;

/// With no cursor, the whole history and then the flows that are open.
pub fn page(router: &Router, filter: &Filter, cursor: Option<u64>, is_confined: bool) -> Result<Page> {
    let wanted = |pod: &Party| filter.selects(&pod.namespace, &pod.name);
    let mut page = router.recorder()?.fresh().history.after(cursor.unwrap_or(0), wanted);
    if cursor.is_none() {
        page.records.extend(open(router, filter)?);
    }
    page.records = page.records.into_iter().map(|it| if is_confined { it.confined() } else { it }).collect();
    Ok(page)
}

/// The pods' own sockets say which TCP connections are open, whether or not the recorder has them.
fn open(router: &Router, filter: &Filter) -> Result<Vec<Record>> {
    let (snapshot, now) = (router.snapshot(), now_micros());
    let (node, mut records, mut known) = (snapshot.node_name.as_str().into(), Vec::new(), HashMap::new());
    for (pod, flow, bytes) in router.recorder()?.fresh().open_flows() {
        match flow.protocol {
            _ if !filter.selects(&pod.namespace, &pod.name) => {}
            Some(Protocol::Tcp) => {
                drop(known.insert((flow.local, flow.service_address.unwrap_or(flow.peer)), flow.clone()))
            }
            _ => records.push(Record {
                flow: Some(flow.clone()),
                bytes,
                ..recorder::record(now, Event::Open, &node, pod.clone())
            }),
        }
    }
    let (mut unknown, mut sightings) = (Vec::new(), Vec::new());
    for (sandbox, shown, it) in connections::from_kernel(&snapshot, filter)? {
        let Some(pod) = snapshot.party(sandbox) else { continue };
        let flow = known.remove(&(it.local, shown));
        if flow.is_none() {
            let (path, backend) =
                if it.path == Path::Lane { (Way::Lane, Some(it.peer)) } else { (Way::Overlay, None) };
            let (sandbox, protocol, local_port) = (sandbox.clone(), Some(Protocol::Tcp), it.local.port());
            sightings.push(Sighting {
                sandbox,
                role: it.role,
                protocol,
                local_port,
                peer: shown,
                backend,
                path,
            });
            unknown.push(records.len());
        }
        records.push(Record {
            flow,
            bytes: [it.bytes_sent, it.bytes_received].into(),
            round_trip_micros: it.round_trip_micros.try_into().ok(),
            retransmissions: Some(it.retransmissions),
            ..recorder::record(now, Event::Open, &node, pod)
        });
    }
    for (index, flow) in unknown.into_iter().zip(describe(&router.inputs, &router.lane, sightings)) {
        records[index].flow = Some(Arc::new(flow));
    }
    if let Some(first) = records.get(MAX_OPEN).map(|it| it.pod.clone()) {
        let count = Some(records.drain(MAX_OPEN..).len() as u64);
        records.push(Record { count, ..recorder::record(now, Event::Dropped, &node, first) });
    }
    Ok(records)
}

/// `pods` have their live bytes.
pub fn traffic(router: &Router, pods: &BTreeMap<SandboxId, PodStatus>) -> Result<Vec<Traffic>> {
    let (snapshot, mut recorded) = (router.snapshot(), router.recorder()?.fresh().traffic.clone());
    let all = pods.iter().filter_map(|(id, status)| {
        let (sandbox, mut traffic) = (snapshot.sandboxes.get(id)?, recorded.remove(id).unwrap_or_default());
        // The base's links are left alone, so only the pod's own interface can tell.
        if snapshot.is_addon {
            traffic.overlay = pods::interface_bytes(sandbox).unwrap_or_default();
            traffic.reasons = [(status.reason.unwrap_or(Reason::Base), traffic.overlay.both_ways())].into();
        }
        let lane = PacketBytes::from([status.lane.bytes_sent, status.lane.bytes_received]);
        Some(Traffic { pod: Party::clone(&*snapshot.party(sandbox)?), lane, ..traffic })
    });
    Ok(all.collect())
}
