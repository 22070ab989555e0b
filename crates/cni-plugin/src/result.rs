//! What ADD tells the runtime and the next plugin in the chain.

use hostlane_model::address::PodIp;
use hostlane_model::sandbox::Sandbox;
use hostlane_model::wiring::{GATEWAY_MAC, Mac, pod_mac};
use ipnet::IpNet;
use serde_json::{Value, json};

use crate::call::{CniResult, LATEST, Request};

pub fn of(request: &Request, sandbox: &Sandbox) -> Value {
    let CniResult { mut interfaces, mut ips, mut routes, dns } = request.previous.clone().unwrap_or_default();
    let ends = [
        json!({"name": sandbox.id().link(), "mac": spell(GATEWAY_MAC)}),
        json!({"name": sandbox.interface, "mac": spell(pod_mac(sandbox.id())), "sandbox": sandbox.netns}),
    ];
    for mut end in ends {
        if request.version == LATEST {
            end["mtu"] = request.mtu.into();
        }
        interfaces.push(end);
    }
    for &address in &sandbox.addresses {
        let gateway = address.family().pod_gateway();
        let (version, anywhere) = if gateway.is_ipv4() { ("4", "0.0.0.0/0") } else { ("6", "::/0") };
        let mut ip =
            json!({"address": IpNet::from(address.0), "gateway": gateway, "interface": interfaces.len() - 1});
        if request.version == "0.4.0" {
            ip["version"] = version.into();
        }
        ips.push(ip);
        routes.push(json!({"dst": anywhere, "gw": gateway}));
    }
    let dns = dns.unwrap_or_else(|| json!({}));
    json!({"cniVersion": request.version, "interfaces": interfaces, "ips": ips, "routes": routes, "dns": dns})
}

pub fn lists(result: &CniResult, address: PodIp) -> bool {
    result
        .ips
        .iter()
        .any(|ip| ip["address"].as_str().and_then(|text| text.parse().ok()) == Some(IpNet::from(address.0)))
}

fn spell(mac: Mac) -> String {
    mac.map(|octet| format!("{octet:02x}")).join(":")
}
