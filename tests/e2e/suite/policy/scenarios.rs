//! The scenarios of the Kubernetes NetworkPolicy documentation, each with its truth table as a predicate.
//!
//! Namespaces x, y and z, labelled `ns`, each hold pods a, b and c, labelled `pod`. Every pod serves
//! ports 80 and 81, named `tcp-80`, `udp-81` and so on, except that pods c swap the numbers.

use hostlane_e2e::*;

/// A pod is named by its namespace and its own name, as in `xa`.
pub struct Flow {
    pub from: &'static str,
    pub to: &'static str,
    pub port: u16,
    pub udp: bool,
}

pub struct Scenario {
    pub name: &'static str,
    /// Each in the namespace of that letter.
    pub policies: Vec<(char, Value)>,
    pub allows: fn(&Flow) -> bool,
}

fn pods(name: &str) -> Value {
    json!({"matchLabels": {"pod": name}})
}

fn namespaces(name: &str) -> Value {
    json!({"matchLabels": {"ns": name}})
}

fn ingress(selector: Value, rules: Value) -> Value {
    json!({"podSelector": selector, "policyTypes": ["Ingress"], "ingress": rules})
}

fn egress(selector: Value, rules: Value) -> Value {
    json!({"podSelector": selector, "policyTypes": ["Egress"], "egress": rules})
}

/// `block` gives the CIDR that holds just the pod of that name.
pub fn all(block: impl Fn(&str) -> String) -> Vec<Scenario> {
    let scenario = |name, policies, allows| Scenario { name, policies, allows };
    let everything = if block("xa").contains(':') { "::/0" } else { "0.0.0.0/0" };
    let expression = |key, operator, values| json!({"matchExpressions": [{"key": key, "operator": operator, "values": values}]});
    vec![
        scenario("no policy", vec![], |_| true),
        scenario("deny all ingress", vec![('x', json!({"podSelector": {}}))], |f| !f.to.starts_with('x')),
        scenario("deny all egress", vec![('x', egress(json!({}), json!([])))], |f| !f.from.starts_with('x')),
        scenario(
            "deny all both ways, then allow all ingress: policies add up",
            vec![
                ('y', json!({"podSelector": {}, "policyTypes": ["Ingress", "Egress"]})),
                ('y', ingress(json!({}), json!([{}]))),
            ],
            |f| !f.from.starts_with('y'),
        ),
        scenario(
            "a pod selector means the policy's own namespace",
            vec![('x', ingress(pods("a"), json!([{"from": [{"podSelector": pods("b")}]}])))],
            |f| f.to != "xa" || f.from == "xb",
        ),
        scenario(
            "two selectors in one peer are AND, and two peers are OR",
            vec![
                (
                    'x',
                    ingress(
                        pods("a"),
                        json!([{"from": [{"namespaceSelector": namespaces("y"), "podSelector": pods("b")}]}]),
                    ),
                ),
                (
                    'x',
                    ingress(
                        pods("c"),
                        json!([{"from": [{"namespaceSelector": namespaces("y")}, {"podSelector": pods("b")}]}]),
                    ),
                ),
            ],
            |f| match f.to {
                "xa" => f.from == "yb",
                "xc" => f.from.starts_with('y') || f.from == "xb",
                _ => true,
            },
        ),
        scenario(
            "expressions select several namespaces",
            vec![(
                'z',
                egress(
                    expression("pod", "NotIn", json!(["a"])),
                    json!([{"to": [{"namespaceSelector": expression("ns", "In", json!(["x", "y"]))}]}]),
                ),
            )],
            |f| !matches!(f.from, "zb" | "zc") || !f.to.starts_with('z'),
        ),
        scenario(
            "a port is TCP unless it says otherwise, and a protocol alone is all its ports",
            vec![
                (
                    'x',
                    ingress(json!({}), json!([{"ports": [{"port": 80}, {"port": 81, "protocol": "SCTP"}]}])),
                ),
                ('y', ingress(json!({}), json!([{"ports": [{"protocol": "UDP"}]}]))),
            ],
            |f| match &f.to[..1] {
                "x" => f.port == 80 && !f.udp,
                "y" => f.udp,
                _ => true,
            },
        ),
        scenario(
            "both ends of a port range are inside it",
            vec![(
                'x',
                egress(
                    json!({}),
                    json!([{"ports": [
                        {"port": 70, "endPort": 80},
                        {"port": 81, "endPort": 90, "protocol": "UDP"},
                    ]}]),
                ),
            )],
            |f| !f.from.starts_with('x') || f.udp == (f.port == 81),
        ),
        scenario(
            "a named port is the destination pod's, for ingress and egress",
            vec![
                ('x', ingress(json!({}), json!([{"ports": [{"port": "tcp-80"}]}]))),
                ('y', egress(json!({}), json!([{"ports": [{"port": "tcp-80"}]}]))),
            ],
            |f| {
                let named = !f.udp && f.port == if f.to.ends_with('c') { 81 } else { 80 };
                named || !(f.to.starts_with('x') || f.from.starts_with('y'))
            },
        ),
        scenario(
            "an ipBlock matches pods, but for its exceptions",
            vec![
                (
                    'x',
                    ingress(
                        pods("a"),
                        json!([{"from": [{"ipBlock": {"cidr": everything, "except": [block("yb"), block("xb")]}}]}]),
                    ),
                ),
                ('z', egress(pods("c"), json!([{"to": [{"ipBlock": {"cidr": block("ya")}}]}]))),
            ],
            |f| !(f.to == "xa" && matches!(f.from, "yb" | "xb")) && (f.from != "zc" || f.to == "ya"),
        ),
        scenario(
            "both sides must allow, even within one policy",
            vec![(
                'x',
                json!({
                    "podSelector": {},
                    "ingress": [{"from": [{"podSelector": pods("a")}]}],
                    "egress": [{"to": [{"podSelector": pods("b")}]}],
                }),
            )],
            |f| (f.from, f.to) == ("xa", "xb") || !(f.from.starts_with('x') || f.to.starts_with('x')),
        ),
    ]
}
