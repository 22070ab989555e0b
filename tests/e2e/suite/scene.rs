//! The setting of the fault tests: steady traffic on both paths, with a policy in force.

use hostlane_e2e::*;

pub struct Scene {
    /// On the second node. It admits all but `stranger`.
    pub server: Pod,
    /// The other three are on the first node.
    pub client: Pod,
    pub opted_out: Pod,
    pub stranger: Pod,
    pub shells: [Pod; 2],
    pub test: Test,
}

impl Scene {
    pub fn set() -> Self {
        Self::on(Test::exclusive())
    }

    pub fn on(test: Test) -> Self {
        let [server, client, opted_out, stranger, shells @ ..] = test.pods([
            pod("server").on(1),
            pod("client"),
            pod("opted-out").path(Path::Overlay),
            pod("stranger"),
            node_shell(0),
            node_shell(1),
        ]);
        let scene = Self { server, client, opted_out, stranger, shells, test };
        scene.shut_out(&["stranger"]);
        scene.server.serve(80);
        scene.client.await_path(scene.server.at(80), Path::Lane);
        scene.stranger.await_failure(scene.server.at(80), "ETIMEDOUT");
        scene
    }

    pub fn shut_out(&self, pods: &[&str]) {
        let others = json!({"matchExpressions": [{"key": "pod", "operator": "NotIn", "values": pods}]});
        let ingress = json!([{"from": [{"podSelector": others}]}]);
        self.test
            .policy("known", json!({"podSelector": {"matchLabels": {"pod": "server"}}, "ingress": ingress}));
    }

    /// Runs `fault` under traffic, and returns the lane client's report. Whatever the fault, no long
    /// connection may break, the stranger never gets in, the lane and the shortcut return with no pod
    /// restarted, and connections from before the fault can still be revoked.
    pub fn survive(&self, fault: impl FnOnce()) -> TrafficReport {
        let address = self.server.at(80);
        let clients = [(&self.client, Path::Lane), (&self.opted_out, Path::Overlay)];
        let held = clients.map(|(client, path)| Held::open(client, &self.server, address, path));
        let traffic = clients.map(|(client, path)| Traffic::start(client, address, path));
        let intrusion = Traffic::short(&self.stranger, Target::hasty(address));
        let datagrams = Chatter::udp(&self.opted_out, address);

        fault();
        datagrams.await_shortcut(&self.shells[0]);
        self.client.await_path(address, Path::Lane);
        self.client.assert_transfer(address, Path::Lane);
        held.iter().for_each(Held::assert_alive);
        let ([lane, overlay], intrusion) = (traffic.map(Traffic::stop), intrusion.stop());
        assert!(lane.broken.is_empty() && overlay.broken.is_empty(), "{lane:?}, {overlay:?}");
        assert!(intrusion.lane + intrusion.overlay == 0 && !intrusion.failed.is_empty(), "{intrusion:?}");

        self.shut_out(&["stranger", "client", "opted-out"]);
        held.iter().for_each(Held::assert_cut);
        datagrams.await_silence();
        self.shut_out(&["stranger"]);
        TrafficReport { failed: [lane.failed, overlay.failed].concat(), ..lane }
    }

    /// As [`Self::survive`], and no new connection may fail either.
    #[track_caller]
    pub fn ride_out(&self, fault: impl FnOnce()) {
        let report = self.survive(fault);
        assert!(report.failed.is_empty(), "{report:?}");
    }
}

/// Replaces all of a component's pods at once.
pub fn replace(component: Component) {
    api::delete(&component.selection());
    component.await_rollout();
}
