//! Replicated stores lose their primary under load, on the lane beside a twin on the overlay.

use std::collections::BTreeSet;

use hostlane_e2e::*;

use crate::IMAGE;
use crate::load::serve;

const PATHS: [Path; 2] = [Path::Lane, Path::Overlay];
const AS_USER: &str = "setpriv --reuid 1000 --regid 1000 --clear-groups";

/// On alternate nodes.
fn twin<const N: usize>(test: &Test, path: Path) -> [Pod; N] {
    test.pods(std::array::from_fn(|index| {
        pod(&format!("{path:?}-{index}").to_lowercase())
            .on(index % 2)
            .path(path)
            .container(json!({"image": IMAGE}))
    }))
}

/// In the pod's own namespace, the kernel counts no bytes for a connection that is on the lane.
#[track_caller]
fn assert_replicates_on(path: Path, replica: &Pod, port: u16) {
    eventually("a link to the primary", || {
        let sockets = replica.sh(&format!("ss -Htni state established dport = {port}"));
        check(!sockets.is_empty() && sockets.contains("bytes_received") == (path == Path::Overlay), sockets)
    });
}

/// Returns the writes that were acknowledged before, during and after `fail`.
fn write_through(client: &Pod, store: &str, servers: &[Pod], fail: impl FnOnce()) -> BTreeSet<String> {
    client.write("/tmp/writer.py", include_str!("programs/writer.py"));
    let hosts = Vec::from_iter(servers.iter().map(|it| it.address().to_string())).join(" ");
    let writer = client.start(&["sh", "-c", &format!("exec python3 /tmp/writer.py {store} {hosts}")]);
    let acknowledged =
        || BTreeSet::from_iter(client.sh("cat /tmp/acknowledged || :").lines().map(String::from));
    let await_more = || {
        let goal = acknowledged().len() + 40;
        within(3 * TIMEOUT, "writes to be acknowledged", || {
            check(acknowledged().len() >= goal, "too few are")
        });
    };
    await_more();
    fail();
    await_more();
    client.sh("touch /tmp/stop");
    writer.finish(TIMEOUT).success();
    acknowledged()
}

#[track_caller]
fn assert_kept(path: Path, acknowledged: &BTreeSet<String>, stored: &str) {
    let stored = BTreeSet::from_iter(stored.lines().map(String::from));
    assert_eq!(acknowledged - &stored, BTreeSet::new(), "lost on the {path:?}");
}

#[test]
fn postgresql_fails_over_to_its_synchronous_standby() {
    let test = Test::start();
    in_parallel(PATHS, |path| {
        let [client, servers @ ..] = twin::<3>(&test, path);
        let [primary, standby] = &servers;
        let postgres = format!("exec {AS_USER} postgres -D /tmp/data -F -h '*' -k /tmp");
        let sql = |pod: &Pod, query: &str| {
            pod.run(&["psql", "-h", "/tmp", "-Atc", query, "postgres", "user"]).stdout
        };
        let await_sql =
            |pod, query, answer| eventually(query, || check(sql(pod, query) == answer, sql(pod, query)));
        let trust =
            "printf 'host all all all trust\\nhost replication all all trust\\n' >>/tmp/data/pg_hba.conf";
        serve(
            primary,
            5432,
            &format!(
                "{AS_USER} initdb --no-sync /tmp/data; {trust}; {postgres} -c synchronous_standby_names='*'"
            ),
        );
        await_sql(primary, "select 1", "1\n");
        let copy =
            format!("{AS_USER} pg_basebackup -h {} -U user -D /tmp/data -R -N -c fast", primary.address());
        serve(standby, 5432, &format!("{copy}; {postgres}"));
        await_sql(primary, "select sync_state from pg_stat_replication", "sync\n");
        assert_replicates_on(path, standby, 5432);
        sql(primary, "create table written (number int)");

        let acknowledged = write_through(&client, "postgres", &servers, || {
            primary.delete();
            await_sql(standby, "select pg_promote()", "t\n");
        });
        assert_kept(path, &acknowledged, &sql(standby, "select number from written"));
    });
}

#[test]
fn a_redis_cluster_fails_over_to_a_replica() {
    let test = Test::start();
    in_parallel(PATHS, |path| {
        let [client, servers @ ..] = twin::<7>(&test, path);
        let redis = "cd /tmp; exec redis-server --protected-mode no --save '' --repl-diskless-sync-delay 0 \
            --cluster-enabled yes --cluster-node-timeout 3000";
        servers.iter().for_each(|server| drop(serve(server, 6379, redis)));
        let members = Vec::from_iter(servers.iter().map(|it| format!("{}:6379", it.address()))).join(" ");
        client.sh(&format!("redis-cli --cluster create {members} --cluster-replicas 1 --cluster-yes"));
        // The first three are the primaries.
        servers[3..].iter().for_each(|replica| assert_replicates_on(path, replica, 6379));

        let (doomed, survivors) = servers.split_first().unwrap();
        let primaries = || survivors.iter().filter(|it| it.sh("redis-cli role").starts_with("master"));
        let acknowledged = write_through(&client, "redis", survivors, || {
            doomed.delete();
            eventually("a replica to take over", || check(primaries().count() == 3, "none has"));
        });
        assert_kept(
            path,
            &acknowledged,
            &String::from_iter(primaries().map(|it| it.sh("redis-cli keys '*'"))),
        );
    });
}
