//! The router's flags.

use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::path::PathBuf;

use clap::{Args, ValueEnum};

#[derive(Args, Clone, Debug)]
pub struct Config {
    /// This node's name in the cluster.
    #[arg(long, env = "NODE_NAME")]
    pub node_name: String,

    /// Whose network the pods have.
    #[arg(long, value_enum, default_value_t = Mode::Standalone)]
    pub mode: Mode,

    /// In add-on mode: whether to take the lane between nodes where there is only a suspicion that the base encrypts.
    #[arg(long, default_value_t = false, action = clap::ArgAction::Set)]
    pub assume_unencrypted: bool,

    /// The controller's Service, by address: DNS needs the network that the router provides.
    #[arg(long, env = "HOSTLANE_CONTROLLER_SERVICE_HOST")]
    pub controller_host: std::net::IpAddr,

    #[arg(long, env = "HOSTLANE_CONTROLLER_SERVICE_PORT")]
    pub controller_port: u16,

    /// The TCP port that the controller's replicas listen on, which pods must not reach.
    #[arg(long, default_value_t = 9640)]
    pub replica_port: u16,

    /// The certificate of the controller's authority.
    #[arg(long, default_value = "/etc/hostlane/ca/ca.crt")]
    pub ca_file: PathBuf,

    /// A ServiceAccount token with the audience `hostlane`.
    #[arg(long, default_value = "/etc/hostlane/token/token")]
    pub token_file: PathBuf,

    /// The TCP port at which routers call each other.
    #[arg(long, default_value_t = 9641)]
    pub peer_port: u16,

    /// Where /healthz, /readyz and /metrics are served.
    #[arg(long, default_value = "[::]:9642")]
    pub http_address: SocketAddr,

    /// A bearer token. Scrapers that send it also get the series that name pods.
    #[arg(long)]
    pub metrics_token_file: Option<PathBuf>,

    /// The UDP port of the tunnel.
    #[arg(long, default_value_t = 4789)]
    pub vxlan_port: u16,

    /// The pods' MTU. By default, that of the link to the other nodes less the tunnel's headers.
    #[arg(long)]
    pub mtu: Option<u32>,

    /// Whether traffic that leaves the cluster takes the node's address.
    #[arg(long, default_value_t = true, action = clap::ArgAction::Set)]
    pub masquerade: bool,

    /// Whether the overlay's established flows skip the node's network stack.
    #[arg(long, default_value_t = true, action = clap::ArgAction::Set)]
    pub shortcut: bool,

    /// Whether pods' traffic to other nodes goes through WireGuard.
    #[arg(long, default_value_t = false, action = clap::ArgAction::Set)]
    pub encryption: bool,

    /// WireGuard's UDP port.
    #[arg(long, default_value_t = 9645)]
    pub wireguard_port: u16,

    /// The node makes a new key if its present one was made under another number.
    #[arg(long, default_value_t = 1)]
    pub key_generation: u32,

    /// The namespaces whose pods may ask for an RDMA device.
    #[arg(long, value_delimiter = ',')]
    pub rdma_namespaces: Vec<String>,

    /// The most verbs objects that one container may hold.
    #[arg(long, default_value_t = 4096)]
    pub rdma_max_objects: u32,

    /// The most memory that one of its processes may register.
    #[arg(long, default_value_t = 1024)]
    pub rdma_max_memory_mib: u32,

    /// Whether to record the pods' flows.
    #[arg(long, default_value_t = true, action = clap::ArgAction::Set)]
    pub flows: bool,

    /// Whether to print each of those records too, as a line of JSON.
    #[arg(long, default_value_t = false, action = clap::ArgAction::Set)]
    pub flow_log: bool,

    /// The TCP ports that companions listen on, as FIRST-LAST.
    #[arg(long, default_value = "61000-64999", value_parser = parse_port_range)]
    pub lane_ports: RangeInclusive<u16>,

    /// What a connection that NetworkPolicy denies meets.
    #[arg(long, value_enum, default_value_t = DenyAction::Drop)]
    pub deny_action: DenyAction,

    /// The most host sockets that one pod may hold. Further connections take the overlay.
    #[arg(long, default_value_t = 16384)]
    pub max_pod_sockets: u32,

    /// The most that the lane connections which one pod has dialed may buffer. Further ones take the overlay.
    #[arg(long, default_value_t = 256)]
    pub max_pod_buffer_mib: u32,

    /// How often each lane connection sends a packet, so that a firewall between the nodes remembers it.
    #[arg(long, default_value_t = 120, value_parser = clap::value_parser!(u64).range(1..=86_400))]
    pub keepalive_seconds: u64,

    /// Tells this pod's template from another's.
    #[arg(long, env = "REVISION", default_value = "")]
    pub revision: String,

    /// Whether to stay unready until all that worked under the previous revision works again.
    #[arg(long, default_value_t = true, action = clap::ArgAction::Set)]
    pub halt_on_loss: bool,

    #[command(flatten)]
    pub cni: CniFolders,

    /// The container runtime's NRI socket, as mounted here.
    #[arg(long, default_value = "/host/nri/nri.sock")]
    pub nri_socket: PathBuf,

    /// The programs that the router installs on the node.
    #[arg(long, default_value = "/usr/lib/hostlane")]
    pub programs_dir: PathBuf,
}

impl Config {
    pub fn is_addon(&self) -> bool {
        self.mode == Mode::Addon
    }

    pub fn wants_shortcut(&self) -> bool {
        self.shortcut && !self.is_addon()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Mode {
    /// hostlane's.
    Standalone,
    /// Another plugin's, the base.
    Addon,
    /// hostlane's, but the router does not start on a node that has only another plugin.
    Unset,
}

#[derive(Args, Clone, Debug)]
pub struct CniFolders {
    /// The node's CNI plugin folder, as mounted here.
    #[arg(long, default_value = "/host/cni/bin")]
    pub cni_bin_dir: PathBuf,

    /// The node's CNI configuration folder, as mounted here.
    #[arg(long, default_value = "/host/cni/net.d")]
    pub cni_conf_dir: PathBuf,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum DenyAction {
    /// It times out.
    Drop,
    /// It fails at once.
    Reject,
}

fn parse_port_range(text: &str) -> Result<RangeInclusive<u16>, String> {
    let bounds = text.split_once('-').and_then(|(first, last)| {
        Some((first.trim().parse::<u16>().ok()?, last.trim().parse::<u16>().ok()?))
    });
    match bounds {
        Some((first, last)) if 1024 <= first && first < last => Ok(first..=last),
        _ => Err("expected FIRST-LAST with 1024 <= FIRST < LAST <= 65535, such as 61000-64999".into()),
    }
}
