//! NetworkPolicy as its documentation words it, read straight off the JSON. It shares no code with the product.

use std::net::IpAddr;

use hostlane_model::policy::{Attempt, Direction, Protocol};
use serde_json::Value;

pub struct Naive<'a>(pub Vec<&'a Value>);

fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

fn selects(selector: &Value, object: &Value) -> bool {
    let labels = &object["metadata"]["labels"];
    selector["matchLabels"].as_object().into_iter().flatten().all(|(key, value)| labels[key] == *value)
        && items(&selector["matchExpressions"]).iter().all(|expression| {
            let value = &labels[expression["key"].as_str().unwrap()];
            match expression["operator"].as_str().unwrap() {
                "In" => items(&expression["values"]).contains(value),
                "NotIn" => !items(&expression["values"]).contains(value),
                "Exists" => !value.is_null(),
                _ => value.is_null(),
            }
        })
}

fn in_block(cidr: &Value, address: IpAddr) -> bool {
    let bits = |address| match address {
        IpAddr::V4(address) => format!("4{:032b}", address.to_bits()),
        IpAddr::V6(address) => format!("6{:0128b}", address.to_bits()),
    };
    let (network, length) = cidr.as_str().unwrap().split_once('/').unwrap();
    bits(address).starts_with(&bits(network.parse().unwrap())[..=length.parse().unwrap()])
}

pub fn addresses(pod: &Value) -> impl Iterator<Item = IpAddr> {
    items(&pod["status"]["podIPs"]).iter().map(|own| own["ip"].as_str().unwrap().parse().unwrap())
}

impl Naive<'_> {
    fn all(&self, kind: &str) -> impl Iterator<Item = &Value> {
        self.0.iter().copied().filter(move |object| object["kind"] == kind)
    }

    fn namespace_of(&self, pod: &Value) -> Option<&Value> {
        self.all("Namespace").find(|namespace| namespace["metadata"]["name"] == pod["metadata"]["namespace"])
    }

    pub fn pods(&self) -> impl Iterator<Item = &Value> {
        self.all("Pod")
            .filter(|pod| self.namespace_of(pod).is_some() && pod["status"]["phase"] != "Succeeded")
    }

    pub fn allows(&self, pod: &Value, attempt: Attempt) -> bool {
        let (kind, rules, peers) = match attempt.direction {
            Direction::Ingress => ("Ingress", "ingress", "from"),
            Direction::Egress => ("Egress", "egress", "to"),
        };
        let isolates = |spec: &&Value| match items(&spec["policyTypes"]) {
            [] => kind == "Ingress" || !items(&spec["egress"]).is_empty(),
            types => types.iter().any(|listed| listed == kind),
        };
        let specs: Vec<_> = (self.all("NetworkPolicy"))
            .filter(|policy| policy["metadata"]["namespace"] == pod["metadata"]["namespace"])
            .map(|policy| &policy["spec"])
            .filter(|spec| selects(&spec["podSelector"], pod))
            .filter(isolates)
            .collect();
        let other = self.pods().find(|other| addresses(other).any(|own| own == attempt.peer));
        let server = if attempt.direction == Direction::Ingress { Some(pod) } else { other };
        let allows = |rule: &Value| {
            let (peers, ports) = (items(&rule[peers]), items(&rule["ports"]));
            (peers.is_empty() || peers.iter().any(|peer| self.peer_matches(peer, pod, other, attempt.peer)))
                && (ports.is_empty() || ports.iter().any(|port| port_matches(port, server, attempt)))
        };
        specs.is_empty() || specs.iter().flat_map(|spec| items(&spec[rules])).any(allows)
    }

    fn peer_matches(&self, peer: &Value, pod: &Value, other: Option<&Value>, address: IpAddr) -> bool {
        if let Some(block) = peer.get("ipBlock") {
            return in_block(&block["cidr"], address)
                && !items(&block["except"]).iter().any(|hole| in_block(hole, address));
        }
        let Some(other) = other else { return false };
        selects(&peer["podSelector"], other)
            && match &peer["namespaceSelector"] {
                Value::Null => other["metadata"]["namespace"] == pod["metadata"]["namespace"],
                selector => selects(selector, self.namespace_of(other).unwrap()),
            }
    }
}

fn port_matches(port: &Value, server: Option<&Value>, attempt: Attempt) -> bool {
    let speaks = |declared: &Value| {
        let protocol = serde_json::from_value(declared["protocol"].clone()).unwrap_or(Protocol::Tcp);
        attempt.protocol == Some(protocol)
    };
    speaks(port)
        && match &port["port"] {
            Value::Null => true,
            Value::String(name) => {
                let declared = server.map_or(&[][..], |pod| items(&pod["spec"]["containers"][0]["ports"]));
                declared
                    .iter()
                    .any(|own| own["name"] == *name && own["containerPort"] == attempt.port && speaks(own))
            }
            first => {
                let first = first.as_u64().unwrap();
                (first..=port["endPort"].as_u64().unwrap_or(first)).contains(&attempt.port.into())
            }
        }
}
