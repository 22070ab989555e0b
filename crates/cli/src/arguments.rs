//! The command line.

use std::path::PathBuf;

use clap::{Args, Parser, Subcommand, ValueEnum};
use clap_complete::Shell;
use hostlane_model::policy::Protocol;

use crate::cluster::Cluster;
use crate::drain::Subject;
use crate::names::Destination;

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

#[derive(Subcommand)]
pub enum Verb {
    /// Show each node: whether the lane is ready, its policy, and its probes of other nodes.
    Status {
        /// Only this node.
        node: Option<String>,
    },
    /// Show whether each pod is on the lane or the overlay, and why.
    Pods {
        #[command(flatten)]
        pods: Pods,

        /// Only those that must restart to take the lane.
        #[arg(long)]
        needs_restart: bool,
    },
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
    /// Show the openings, closings, denials and revocations of TCP and UDP flows, and those that are open.
    Flows(crate::flows::Options),
    /// Rank workloads by traffic, with the share that is accelerated and what to change for the rest.
    Top(crate::top::Options),
    /// Write a pcap of a pod's packets on every path.
    Capture(crate::capture::Options),
    /// Say whether policy allows a connection, and which path it would take.
    Explain {
        /// The client: a pod, or a workload such as deploy/NAME.
        pod: String,

        /// An address, a name as DNS takes it, or KIND/NAME as kubectl does; then the port.
        #[arg(value_name = "DESTINATION:PORT")]
        destination: Destination,

        #[arg(long, value_enum, ignore_case = true, default_value_t = Transport::Tcp)]
        protocol: Transport,
    },
    /// Check that traffic flows on every node, and that each can run the lane. Before an install, check what it would meet.
    Check {
        /// Only this node.
        node: Option<String>,

        /// hostlane's image, to look into each node with a privileged pod, as before an install.
        #[arg(long)]
        image: Option<String>,
    },
    /// Keep new connections off the lane, and close the open ones little by little.
    Drain {
        /// pod/NAME, namespace/NAME or node/NAME.
        subject: Subject,

        /// How many connections each node closes in a second.
        #[arg(long, default_value_t = 10, value_parser = clap::value_parser!(u32).range(1..))]
        rate: u32,
    },
    /// Let the new connections of what was drained take the lane again.
    Undrain {
        /// pod/NAME, namespace/NAME or node/NAME.
        subject: Subject,
    },
    /// Collect the state and the logs of hostlane into one file, for whoever is to help.
    Bundle {
        /// Only this node.
        node: Option<String>,

        #[arg(short, long, default_value = "hostlane-bundle.json")]
        file: PathBuf,
    },
    /// Print a shell's completion script.
    Completions { shell: Shell },
}

#[derive(Args)]
#[group(skip)]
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
