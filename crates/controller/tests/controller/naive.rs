//! NetworkPolicy and ClusterNetworkPolicy as their documentation words them, read straight off the JSON.
//! It shares no code with the product.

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

    pub fn pod_at(&self, address: IpAddr) -> Option<&Value> {
        self.pods().find(|pod| addresses(pod).any(|own| own == address))
    }

    /// Whether it is in a podCIDR, and neither a pod's nor a node's.
    pub fn is_vacant(&self, address: IpAddr) -> bool {
        self.all("Node").flat_map(|node| items(&node["spec"]["podCIDRs"])).any(|cidr| in_block(cidr, address))
            && self.pod_at(address).is_none()
            && !self.all("Node").any(|node| answers_at(node, address))
    }

    /// `other` is the pod at the peer's address.
    pub fn allows(&self, pod: &Value, other: Option<&Value>, attempt: Attempt) -> bool {
        self.by_tier("Admin", pod, other, attempt)
            .or_else(|| self.by_network_policy(pod, other, attempt))
            .or_else(|| self.by_tier("Baseline", pod, other, attempt))
            .unwrap_or(true)
    }

    fn by_tier(&self, tier: &str, pod: &Value, other: Option<&Value>, attempt: Attempt) -> Option<bool> {
        let (rules, peers, server) = match attempt.direction {
            Direction::Ingress => ("ingress", "from", Some(pod)),
            Direction::Egress => ("egress", "to", other),
        };
        let mut policies = Vec::from_iter(self.all("ClusterNetworkPolicy"));
        policies.retain(|it| it["spec"]["tier"] == tier && self.names_pod(&it["spec"]["subject"], pod));
        policies.sort_by_key(|it| (it["spec"]["priority"].as_u64(), it["metadata"]["name"].as_str()));
        let peer_matches = |peer: &Value| {
            let has_node =
                |nodes| self.all("Node").any(|it| selects(nodes, it) && answers_at(it, attempt.peer));
            other.is_some_and(|other| self.names_pod(peer, other))
                || peer.get("nodes").is_some_and(has_node)
                || items(&peer["networks"]).iter().any(|cidr| in_block(cidr, attempt.peer))
        };
        let rule = policies.iter().flat_map(|policy| items(&policy["spec"][rules])).find(|rule| {
            let protocols = items(&rule["protocols"]);
            items(&rule[peers]).iter().any(peer_matches)
                && (protocols.is_empty() || protocols.iter().any(|it| protocol_matches(it, server, attempt)))
        })?;
        (rule["action"] != "Pass").then(|| rule["action"] == "Accept")
    }

    fn names_pod(&self, peer: &Value, pod: &Value) -> bool {
        let namespace = self.namespace_of(pod).unwrap();
        peer.get("namespaces").is_some_and(|it| selects(it, namespace))
            || peer.get("pods").is_some_and(|it| {
                selects(&it["namespaceSelector"], namespace) && selects(&it["podSelector"], pod)
            })
    }

    fn by_network_policy(&self, pod: &Value, other: Option<&Value>, attempt: Attempt) -> Option<bool> {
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
        let server = if attempt.direction == Direction::Ingress { Some(pod) } else { other };
        let allows = |rule: &Value| {
            let (peers, ports) = (items(&rule[peers]), items(&rule["ports"]));
            (peers.is_empty() || peers.iter().any(|peer| self.peer_matches(peer, pod, other, attempt.peer)))
                && (ports.is_empty() || ports.iter().any(|port| port_matches(port, server, attempt)))
        };
        (!specs.is_empty()).then(|| specs.iter().flat_map(|spec| items(&spec[rules])).any(allows))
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

/// Its addresses, and the first of each podCIDR that a host can have.
fn answers_at(node: &Value, address: IpAddr) -> bool {
    let first = |cidr: &Value| {
        cidr.as_str().unwrap().replace("::/64", "::1").replace("/24", "").parse() == Ok(address)
    };
    items(&node["status"]["addresses"]).iter().any(|it| it["address"] == address.to_string())
        || items(&node["spec"]["podCIDRs"]).iter().any(first)
}

fn protocol_matches(protocol: &Value, server: Option<&Value>, attempt: Attempt) -> bool {
    let Some(spoken) = attempt.protocol else { return false };
    if let Some(name) = protocol.get("destinationNamedPort") {
        return port_matches(&serde_json::json!({"protocol": spoken, "port": name}), server, attempt);
    }
    let port = &protocol[spoken.label()]["destinationPort"];
    let range = port["range"]["start"].as_u64().zip(port["range"]["end"].as_u64());
    port["number"] == attempt.port
        || range.is_some_and(|(start, end)| (start..=end).contains(&attempt.port.into()))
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
