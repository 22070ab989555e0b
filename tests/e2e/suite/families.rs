//! Every address family that the cluster has, on both paths. Run it on IPv6 and dual-stack clusters too.

use std::net::SocketAddr;

use hostlane_e2e::*;

#[test]
fn each_family_carries_pods_and_services_and_obeys_policy_on_both_paths() {
    let test = Test::start();
    let ports = ["TCP", "UDP"].map(|it| json!({"name": it.to_lowercase(), "port": 80, "protocol": it}));
    let spec = json!({"selector": {"pod": "server"}, "ports": ports, "ipFamilyPolicy": "PreferDualStack"});
    let cluster_ips = test.service("server", spec);
    let [server, near, far, overlay, shell] = test.pods([
        pod("server").on(1),
        pod("near").on(1),
        pod("far"),
        pod("overlay").path(Path::Overlay),
        node_shell(0),
    ]);
    let clients = [(&near, Path::Lane), (&far, Path::Lane), (&overlay, Path::Overlay)];
    server.serve(80);
    let families = nodes()[0].pod_subnets.len();
    assert_eq!((server.addresses.len(), cluster_ips.len()), (families, families));

    let mut held = Vec::new();
    for (&address, &cluster_ip) in server.addresses.iter().zip(&cluster_ips) {
        let direct = SocketAddr::new(address, 80);
        let open = |(client, path): (_, Path)| {
            let client: &Pod = client;
            for dialled in [direct, SocketAddr::new(cluster_ip, 80)] {
                client.await_path(dialled, path);
                let connection = client.assert_transfer(dialled, path);
                assert_eq!((connection.client.peer, connection.server.local), (dialled, direct));
                assert_eq!(connection.server.peer, connection.client.local);
                assert!(client.addresses.contains(&connection.client.local.ip()), "{connection:?}");
            }
            client.connect(Target { udp: true, ..direct.into() });
            Held::open(client, &server, direct, path)
        };
        held.push((direct, in_parallel(clients, open)));
        in_parallel([direct, SocketAddr::new(cluster_ip, 80)], |dialled| {
            Chatter::udp(&overlay, dialled).await_shortcut(&shell);
            Chatter::start(&overlay, dialled).await_shortcut(&shell);
        });
    }

    // Shut out one family after the other: a block of one says nothing of the other.
    while let Some((direct, connections)) = held.pop() {
        let block = |(open, _): &(SocketAddr, _)| json!({"ipBlock": {"cidr": if open.is_ipv4() { "0.0.0.0/0" } else { "::/0" }}});
        let rules: Vec<_> = held.iter().map(|family| json!({"from": [block(family)]})).collect();
        test.policy("families", json!({"podSelector": {}, "ingress": rules}));
        connections.iter().for_each(Held::assert_cut);
        in_parallel(clients, |(client, _)| client.await_failure(direct, "ETIMEDOUT"));
        held.iter().flat_map(|(_, connections)| connections).for_each(Held::assert_alive);
    }
}
