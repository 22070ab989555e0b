//! Why a pod or a connection is on the overlay.

use std::fmt;

use serde::{Deserialize, Serialize};

macro_rules! reasons {
    ($($variant:ident $label:literal $explanation:literal,)*) => {
        /// The labels appear in metrics and JSON, and pass between versions: they never change.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
        #[serde(into = "&str", from = "String")]
        pub enum Reason {
            $(#[doc = $explanation] $variant,)*
        }

        impl Reason {
            pub const ALL: &[Self] = &[$(Self::$variant,)*];

            pub fn label(self) -> &'static str {
                match self {
                    $(Self::$variant => $label,)*
                }
            }

            pub fn explanation(self) -> &'static str {
                match self {
                    $(Self::$variant => $explanation,)*
                }
            }
        }
    };
}

reasons! {
    OptedOut "opted-out" "hostlane.io/mode is overlay",
    Forbidden "forbidden" "hostlane.io/allow-lane is false",
    NodeExcluded "node-excluded" "the node does not match lane.nodeSelector",
    Drained "drained" "the pod, its namespace or its node is drained",
    InvalidAnnotation "invalid-annotation" "hostlane.io/mode or hostlane.io/allow-lane has an unknown value",
    Privileged "privileged" "a container is privileged or holds NET_ADMIN or SYS_ADMIN",
    Redirected "redirected" "the pod's network namespace redirects traffic, as a service mesh does",
    SandboxedRuntime "sandboxed-runtime" "the pod runs in a sandboxed runtime",
    Sysctl "sysctl" "the pod sets a net.* sysctl that a host socket cannot follow",
    Limit "limit" "a limit on the pod cannot be enforced on the lane",
    OwnInterface "own-interface" "the pod has a cloud interface of its own, whose security group the lane would skip",
    NotInjected "not-injected" "the pod's containers started without the shim, and need a restart",
    NodeNotReady "node-not-ready" "the lane is not ready on the node",
    NoShim "no-shim" "the pod's programs run without the shim",
    Socket "socket" "the program's socket was one that the shim could not swap",
    Client "client" "the client did not take the lane, and its own record says why",
    Base "base" "it crossed the base plugin's network, which hostlane does not watch",
    NotAPod "not-a-pod" "the destination is neither a pod nor a ClusterIP",
    NotTcp "not-tcp" "the lane carries only TCP",
    OwnPod "own-pod" "the destination is, or may be, the pod itself",
    Denied "denied" "policy denies the connection",
    NoListener "no-listener" "no program with the shim listens at the destination",
    ListenerOption "listener-option" "the listener has a socket option that the lane cannot follow, or its program has confined itself",
    MixedListeners "mixed-listeners" "another listener at the same port is off the lane",
    ShortConnections "short-connections" "connections to this destination are too short to gain from the lane",
    PeerIneligible "peer-held-back" "the destination pod is on the overlay",
    PeerUnreachable "peer-unreachable" "the destination's router did not answer in time",
    Certificate "certificate" "the two routers do not accept each other's certificate",
    ProbeFailed "probe-failed" "the destination node's lane ports failed a probe",
    Uplink "uplink" "the way to the destination node has no route, is not Ethernet, or is under IPsec",
    Encrypted "encrypted" "the base plugin may encrypt between nodes, which the lane would skip",
    Filtered "filtered" "a probe over the overlay did not reach the destination, or got no answer",
    AddressFamily "address-family" "the nodes share no address that this socket's family can reach",
    Quota "quota" "a per-pod or per-node limit is used up",
    ControllerAway "controller-away" "without the controller, only kube-proxy knows the Service's backends",
    Unfetched "unfetched" "the controller has not sent the Service's backends yet",
    NoEndpoints "no-endpoints" "the Service has no ready endpoints",
    ServiceFeature "service-feature" "the Service uses a feature that only kube-proxy honours",
    MixedService "mixed-service" "another backend of the Service is off the lane",
    Unknown "unknown" "the reason comes from a later version",
}

impl Reason {
    pub fn from_label(label: &str) -> Self {
        Self::ALL.iter().copied().find(|reason| reason.label() == label).unwrap_or(Self::Unknown)
    }
}

impl From<String> for Reason {
    fn from(label: String) -> Self {
        Self::from_label(&label)
    }
}

impl From<Reason> for &str {
    fn from(reason: Reason) -> Self {
        reason.label()
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.label())
    }
}
