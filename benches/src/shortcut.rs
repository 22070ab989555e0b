//! What the shortcut costs the traffic that it cannot help, and what policy costs the traffic that it does.

use std::time::Duration;

use hostlane_e2e::*;

use crate::measure::{Bound, Figure, Placement, take_turns};
use crate::ratio::Ratio;
use crate::stage::{LOAD, Network, Stage, pinned};
use crate::workloads::{self, Turn, load};

pub const SHORTCUT: &str = "pref 65520 handle 0x686c";
static FILTERS: Module = Module { name: "shortcut", source: include_str!("shortcut.py"), imports: &[&NODE] };

/// The tc filters at one place, on the nodes of these shells. They are back when it is dropped.
pub struct Filters<'a>(&'a [Pod]);

impl<'a> Filters<'a> {
    pub fn find(shells: &'a [Pod], place: &str) -> Self {
        in_parallel(shells, |shell| shell.call::<()>(&FILTERS, "find", json!({"at": place})));
        Self(shells)
    }

    pub fn switch(&self, on: bool) {
        in_parallel(self.0, |shell| shell.call::<()>(&FILTERS, "switch", json!({"on": on})));
    }
}

impl Drop for Filters<'_> {
    fn drop(&mut self) {
        self.switch(true);
    }
}

/// The same pods take turns with the filters on both nodes, and with none.
pub fn against_none(time: Duration) -> Vec<Figure> {
    let test = Test::start();
    let (networks, placements) =
        ([Network::Host, Network::Overlay, Network::Lane], [Placement::Across, Placement::Local]);
    let stage = Stage::set(&test, workloads::APPS, &networks, &placements);
    let filters = Filters::find(&stage.shells, SHORTCUT);
    let measure = |(name, network, placement): (&str, Network, Placement)| {
        let workload = workloads::ALL.iter().find(|it| it.name == name).expect("it is a workload");
        let (cast, (port, script)) = (&stage.casts[&network], workload.server);
        stage.serve(port, script);
        let rates = take_turns(2, time, |index, round| {
            filters.switch(index == 1);
            let (client, server) = (&cast.clients[&placement], &cast.server);
            (workload.turn)(&Turn { client, server, address: cast.at(port), round }).rate
        });
        let (title, placement, network) = (workload.title, placement.name(), network.name());
        let title = format!("With the shortcut against without: {title}, {placement}, {network}");
        Figure::of_ratio(&title, Ratio::of(&rates[1], &rates[0]), Bound::AtLeast(0.97))
    };
    let rows = [
        ("dns", Network::Overlay, Placement::Across),
        ("dns", Network::Overlay, Placement::Local),
        ("dns-other-port", Network::Overlay, Placement::Across),
        ("connect-serial", Network::Overlay, Placement::Across),
        ("connect-serial", Network::Overlay, Placement::Local),
        ("connect-serial", Network::Lane, Placement::Across),
        ("ping-pong", Network::Lane, Placement::Across),
        ("ping-pong", Network::Host, Placement::Across),
    ];
    rows.map(measure).into()
}

/// Only the last policy allows the flow.
pub fn under_many_policies(time: Duration) -> Vec<Figure> {
    const PORT: u16 = 30_000;
    let test = Test::start();
    let pods =
        test.pods([pod("client"), pod("open").on(1), pod("selected").on(1)].map(|it| it.path(Path::Overlay)));
    let [client, servers @ ..] = pods.map(|pod| pinned(&pod, ""));
    let allow = |port: u16| {
        let ingress = json!([{"ports": [{"port": port}]}]);
        let spec = json!({"podSelector": {"matchLabels": {"pod": "selected"}}, "ingress": ingress});
        test.policy(&format!("port-{port}"), spec);
    };
    for server in &servers {
        server.start(&[LOAD, "load", "serve", &server.at(PORT).to_string()]);
        server.await_listener(PORT);
    }
    in_parallel(0..4, |part| (PORT - 999 + part..PORT).step_by(4).for_each(allow));
    client.await_failure(servers[1].at(PORT), "ETIMEDOUT");
    allow(PORT);
    eventually("the last policy to apply", || {
        let attempt =
            client.run(&["timeout", "1", LOAD, "load", "sweep", &servers[1].at(PORT).to_string(), "1"]);
        check(attempt.status == 0, attempt)
    });
    let rates = take_turns(2, time, |index, _| {
        load(&client, &format!("exchange {} 3000", servers[index].at(PORT))).rate
    });
    let title = "Round trips on the overlay with 1,000 policies selecting the pod, against none";
    vec![Figure::of_ratio(title, Ratio::of(&rates[1], &rates[0]), Bound::AtLeast(0.97))]
}
