//! The routing rule and sysctls by which a pod answers doorbells. The CNI plugin, where it runs, gives them to every pod.
//!
//! They break a transparent proxy, so a pod that is off the lane has them taken away.

use std::io;
use std::net::IpAddr;
use std::path::Path;

use anyhow::Result;
use hostlane_kernel::netns;
use hostlane_model::sandbox::Sandbox;
use hostlane_model::wiring::{DOORBELL_PRIORITY, DOORBELL_TABLE, doorbell_sysctls};
use hostlane_wire::DOORBELL_MARK;
use netlink_packet_core::{NLM_F_CREATE, NLM_F_EXCL, NLM_F_REPLACE};
use rtnetlink::RouteMessageBuilder;
use rtnetlink::packet_route::AddressFamily;
use rtnetlink::packet_route::RouteNetlinkMessage::{DelRule, NewRoute, NewRule};
use rtnetlink::packet_route::route::{RouteMessage, RouteScope, RouteType};
use rtnetlink::packet_route::rule::{RuleAction, RuleAttribute, RuleMessage};

use crate::netlink::LOOPBACK;
use crate::netlink::routing::Routing;
use crate::sysctl;

pub fn set(sandbox: &Sandbox, is_wanted: bool) -> Result<()> {
    netns::run_in(&sandbox.netns, || {
        let (routing, mut changed) = (Routing::open()?, false);
        for address in &sandbox.addresses {
            let family = if address.0.is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 };
            let outcome = match is_wanted {
                true => (routing.change(NewRoute(route(family)), NLM_F_CREATE | NLM_F_REPLACE))
                    .and_then(|()| routing.change(NewRule(rule(family)), NLM_F_CREATE | NLM_F_EXCL)),
                false => routing.change(DelRule(rule(family)), 0),
            };
            match outcome {
                Err(error)
                    if matches!(error.kind(), io::ErrorKind::AlreadyExists | io::ErrorKind::NotFound) => {}
                outcome => changed |= outcome.map(|()| true)?,
            }
        }
        // Once the rule is gone, the sysctls are the pod's own.
        let mut names = doorbell_sysctls(sandbox).filter(|_| is_wanted || changed);
        names.try_for_each(|name| {
            sysctl::set(&Path::new("/proc/sys/net").join(name), if is_wanted { "1" } else { "0" })
        })
    })?
}

fn route(family: AddressFamily) -> RouteMessage {
    let local = RouteMessageBuilder::<IpAddr>::new().kind(RouteType::Local).scope(RouteScope::Host);
    let mut route = local.output_interface(LOOPBACK).table_id(DOORBELL_TABLE).build();
    route.header.address_family = family;
    route
}

fn rule(family: AddressFamily) -> RuleMessage {
    let mut rule = RuleMessage::default();
    (rule.header.family, rule.header.action) = (family, RuleAction::ToTable);
    rule.attributes = vec![
        RuleAttribute::FwMark(DOORBELL_MARK),
        RuleAttribute::Priority(DOORBELL_PRIORITY),
        RuleAttribute::Table(DOORBELL_TABLE),
    ];
    rule
}
