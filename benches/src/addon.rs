//! The lane as an add-on. On such a lab, the pods that have opted out show the base alone.

use std::time::Duration;

use hostlane_e2e::{TOOLBOX, Test};

use crate::measure::{Bound, Figure, Placement, compare};
use crate::stage::{Network, Stage};
use crate::workloads;

pub const NAME: &str = "addon";
const WORKLOADS: [&str; 3] = ["ping-pong", "tcp-stream", "redis"];

pub fn is_the_lab() -> bool {
    std::env::var("LAB_ADDON").is_ok_and(|it| it == "true")
}

pub fn measure(time: Duration) -> Vec<Figure> {
    let test = Test::start();
    let stage =
        Stage::set(&test, TOOLBOX, &[Network::Host, Network::Overlay, Network::Lane], &[Placement::Across]);
    let figures = workloads::ALL.iter().filter(|it| WORKLOADS.contains(&it.name)).flat_map(|workload| {
        let row = compare(&stage, workload, Placement::Across, time);
        assert!(row.lane_share() > 0.99, "the lane did not carry {}", row.title);
        [(Network::Host, "the host", 0.97), (Network::Overlay, "the base alone", 1.0)].map(
            |(baseline, name, least)| {
                let ratio = row.ratio(Network::Lane, baseline).expect("both were measured");
                Figure::of_ratio(
                    &format!("Add-on over VXLAN: {}, against {name}", row.title),
                    ratio,
                    Bound::AtLeast(least),
                )
            },
        )
    });
    figures.collect()
}
