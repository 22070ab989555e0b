//! From the start of an API write to the last dead socket.

use std::time::Instant;

use hostlane_e2e::*;

use crate::measure::{Bound, Figure, quantile};

pub fn measure(_rounds: u16) -> Vec<Figure> {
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
