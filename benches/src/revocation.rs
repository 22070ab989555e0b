//! From the start of an API write to the last dead socket.

use std::time::{Duration, Instant, UNIX_EPOCH};

use hostlane_e2e::*;

use crate::measure::{Bound, Figure};
use crate::ratio::quantile;
use crate::shapes::{self, Dimension, Shape};

pub fn measure(_: Duration) -> Vec<Figure> {
    let test = Test::start();
    let [client, server] = test.pair();
    let crowd = Crowd::between(&client, &server);
    // Timed here, so the figure includes the trips to the API server and back from both pods.
    let revoke = |count| {
        test.delete_policies();
        client.await_path(server.at(80), Path::Lane);
        eventually("all connections to take the lane", || {
            check(crowd.gather(count) == count, "some did not")
        });
        let began = Instant::now();
        test.policy("deny", json!({"podSelector": {}}));
        crowd.await_cut();
        began.elapsed().as_secs_f64() * 1e3
    };
    let single: Vec<_> = (0..100).map(|_| revoke(1)).collect();
    vec![
        Figure::new("API write to dead socket, median", quantile(&single, 0.5), "ms", Bound::AtMost(100.0)),
        Figure::new(
            "API write to dead socket, 99th percentile",
            quantile(&single, 0.99),
            "ms",
            Bound::AtMost(100.0),
        ),
        Figure::new("API write to 10,000 dead connections", revoke(10_000), "ms", Bound::AtMost(1000.0)),
    ]
}

pub fn by_admin_deny(_: Duration) -> Vec<Figure> {
    let test = Test::start();
    ClusterPolicy::install_crd();
    let deny = json!({"ingress": [{"action": "Deny", "from": [test.selecting(None)]}]});
    test.cluster_policy("first", json!({})).await_condition("Enforced");
    [(Path::Lane, "lane"), (Path::Overlay, "overlay")]
        .map(|(path, name)| {
            let server = pod(&format!("{name}-server")).on(1).serving(80);
            let [client, server] = test.pods([pod(name).path(path), server]);
            let crowd = Crowd::between(&client, &server);
            let revoke = |_| {
                client.await_path(server.at(80), path);
                eventually("a connection on that path", || {
                    check(crowd.gather(1) == usize::from(path == Path::Lane), name)
                });
                let began = Instant::now();
                let _deny = test.cluster_policy("deny", deny.clone());
                crowd.await_cut();
                began.elapsed().as_secs_f64() * 1e3
            };
            let slowest = quantile(&Vec::from_iter((0..100).map(revoke)), 0.99);
            let title = format!("Admin Deny to dead socket on the {name}, 99th percentile");
            Figure::new(&title, slowest, "ms", Bound::AtMost(100.0))
        })
        .into()
}

/// The pods of the lab share this program's clock.
pub fn of_datagrams(_: Duration) -> Vec<Figure> {
    let test = Test::start();
    let ([client, server], [shell]) = (test.pair(), test.pods([node_shell(1)]));
    let revoke = |_| {
        test.delete_policies();
        let flow = Chatter::udp(&client, server.at(80));
        flow.await_shortcut(&shell);
        let began = UNIX_EPOCH.elapsed().expect("it is after 1970").as_secs_f64();
        test.policy("deny", json!({"podSelector": {}}));
        (flow.await_silence() - began) * 1e3
    };
    let worst = (0..30).map(revoke).fold(0.0, f64::max);
    vec![Figure::new("API write to a UDP flow's last packet, worst of 30", worst, "ms", Bound::AtMost(100.0))]
}

/// A deny in one namespace, written right after another has written objects as large as it may.
pub fn beside_large_objects(_: Duration) -> Vec<Figure> {
    let (test, tenant) = (Test::start(), Namespace::create());
    // On the overlay, the cut has to wait for the firewall.
    let [client, server] = test.pods([pod("client").path(Path::Overlay), pod("server").on(1).serving(80)]);
    let [large] = tenant.pods([pod("large").on(1).container(json!({"ports": shapes::container_ports()}))]);
    let crowd = Crowd::between(&client, &server);
    let relabel = |path: &str, labels: Value| api::patch(path, json!({"metadata": {"labels": labels}}));
    let labelled =
        [(Dimension::PodLabels, large.api_path()), (Dimension::NamespaceLabels, tenant.own_path())];
    let deny_beside = |shape: &Shape| {
        client.await_path(server.at(80), Path::Overlay);
        crowd.gather(1);
        labelled.iter().for_each(|(dimension, path)| relabel(path, shape.labels(*dimension).into()));
        tenant.policy("wide", shape.policy());
        let began = Instant::now();
        test.policy("deny", json!({"podSelector": {}}));
        crowd.await_cut();
        let took = began.elapsed().as_secs_f64() * 1e3;

        [&*test, &tenant].iter().for_each(|namespace| namespace.delete_policies());
        for (dimension, path) in &labelled {
            relabel(path, shape.labels(*dimension).into_iter().map(|(key, _)| (key, Value::Null)).collect());
        }
        took
    };
    [(10, "a tenth of the limits"), (1, "the limits")]
        .map(|(divisor, size)| {
            let shapes = Shape::at_the_limits().into_iter().map(|shape| shape.divided_by(divisor));
            let times = shapes.map(|shape| (deny_beside(&shape), shape));
            let (worst, shape) = times.max_by(|a, b| a.0.total_cmp(&b.0)).expect("there are shapes");
            eprintln!("the worst at {size} is {}", shape.name());
            let title = format!("A neighbour's deny beside objects at {size}, worst case");
            Figure::new(&title, worst, "ms", Bound::AtMost(1000.0))
        })
        .into()
}
