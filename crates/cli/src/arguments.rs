//! The command line.

use std::path::PathBuf;

use clap::{Args, Parser, Subcommand, ValueEnum};
use clap_complete::Shell;
use hostlane_model::policy::Protocol;

use crate::explain::Destination;

/// Which connections are on the lane, and why the others are not.
#[derive(Parser)]
#[command(name = "hostlane", version)]
pub struct Arguments {
    #[command(subcommand)]
    pub verb: Verb,

    #[command(flatten)]
    pub cluster: Cluster,

    /// How to print.
    #[arg(short, long, global = true, value_enum, default_value_t = Format::Table)]
    pub output: Format,
}

#[derive(Args)]
pub struct Cluster {
    /// The kubeconfig file, instead of KUBECONFIG or ~/.kube/config.
    #[arg(long, global = true)]
    pub kubeconfig: Option<PathBuf>,

    /// The kubeconfig's context.
    #[arg(long, global = true)]
    pub context: Option<String>,

    /// The namespace of pods and Services, instead of the context's.
    #[arg(short, long, global = true)]
    pub namespace: Option<String>,

    /// The namespace that hostlane is installed in.
    #[arg(long, global = true, env = "HOSTLANE_NAMESPACE", default_value = "kube-system")]
    pub hostlane_namespace: String,
}

#[derive(Subcommand)]
pub enum Verb {
    /// Show each node: whether the lane is ready, its policy, and its probes of other nodes.
    Status {
        /// Only this node.
        node: Option<String>,
    },
    /// Show whether each pod is on the lane or the overlay, and why.
    Pods(Pods),
    /// List pods' TCP connections on both paths.
    Connections {
        #[command(flatten)]
        pods: Pods,

        /// List again every two seconds.
        #[arg(short, long)]
        watch: bool,
    },
    /// List the TCP and UDP flows that have taken the overlay's shortcut in the last ten seconds.
    Shortcuts(Pods),
    /// Say whether policy allows a connection, and which path it would take.
    Explain {
        /// The client.
        pod: String,

        /// NAME:PORT, svc/NAME:PORT, pod/NAME:PORT or ADDRESS:PORT. NAME may be NAME.NAMESPACE.
        #[arg(value_name = "DESTINATION:PORT")]
        destination: Destination,

        #[arg(long, value_enum, ignore_case = true, default_value_t = Transport::Tcp)]
        protocol: Transport,
    },
    /// Check that each node's kernel and runtime can run the lane.
    Check {
        /// Only this node.
        node: Option<String>,
    },
    /// Print a shell's completion script.
    Completions { shell: Shell },
}

#[derive(Args)]
pub struct Pods {
    /// Only this pod.
    #[arg(conflicts_with = "all_namespaces")]
    pub pod: Option<String>,

    /// Look in every namespace.
    #[arg(short = 'A', long)]
    pub all_namespaces: bool,

    /// Only pods on this node.
    #[arg(long)]
    pub node: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Format {
    Table,
    Json,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Transport {
    Tcp,
    Udp,
    Sctp,
}

impl From<Transport> for Protocol {
    fn from(transport: Transport) -> Self {
        match transport {
            Transport::Tcp => Self::Tcp,
            Transport::Udp => Self::Udp,
            Transport::Sctp => Self::Sctp,
        }
    }
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    #[test]
    fn no_flag_clashes_with_another() {
        Arguments::command().debug_assert();
        assert!(Arguments::try_parse_from(["hostlane", "connections", "-A", "-w", "-o", "json"]).is_ok());
        assert!(Arguments::try_parse_from(["hostlane", "pods", "web", "-A"]).is_err());
    }
}
