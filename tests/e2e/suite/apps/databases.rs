//! Databases and caches, with their own load generators.

use hostlane_e2e::*;

use crate::IMAGE;
use crate::load::*;

#[test]
fn redis_with_a_replica() {
    let test = Test::start();
    let [client, primary] = &pair(&test, IMAGE);
    let host = primary.address();
    let redis = "cd /tmp; exec redis-server --protected-mode no --save '' --enable-debug-command yes";
    serve(primary, 6379, &format!("{redis} --repl-diskless-sync-delay 0"));
    assert_on_lane([client, primary], Way::Direct, 1000, 20_000 * 1024, || {
        serve(client, 6379, &format!("{redis} --replicaof {host} 6379"));
        let benchmark = format!("redis-benchmark -h {host} -q -d 1024 -r 5000 -c 10");
        client.sh(&format!("{benchmark} -t set -n 20000; {benchmark} -t incr -r 1 -n 1000 -k 0"));
        let digest = |pod: &Pod| pod.sh("redis-cli debug digest");
        eventually("the replica to catch up", || check(digest(client) == digest(primary), digest(client)));
    });
    assert_eq!(client.sh("redis-cli get counter:000000000000"), "1000\n");
    let replication = primary.sh("redis-cli info replication");
    assert!(replication.contains(&format!("slave0:ip={},port=6379", client.address())), "{replication}");
}

#[test]
fn memcached() {
    let test = Test::start();
    let [client, server] = &pair(&test, IMAGE);
    serve(server, 11211, "exec memcached -u nobody -c 1024 -t 2");
    client.write("/tmp/load.py", include_str!("programs/memcached_load.py"));
    assert_on_lane([client, server], Way::Direct, 400, 10_000 * 2048, || {
        assert_eq!(client.sh(&format!("python3 /tmp/load.py {}", server.address())), "10000\n");
    });
}

#[test]
fn postgresql_with_pgbench() {
    let test = Test::start();
    let [client, server] = &pair(&test, IMAGE);
    let script = "as='setpriv --reuid 1000 --regid 1000 --clear-groups'
        $as initdb --no-sync /tmp/data
        echo 'host all all all trust' >>/tmp/data/pg_hba.conf
        exec $as postgres -D /tmp/data -F -h '*' -k /tmp";
    serve(server, 5432, script);
    let on_server =
        |command: &str| format!("PGHOST={} PGUSER=user PGDATABASE=postgres {command}", server.address());
    eventually("PostgreSQL to be ready", || {
        check(client.run(&["sh", "-c", &on_server("pg_isready")]).status == 0, "")
    });
    // The table's 100,000 rows go over the connection.
    assert_on_lane([client, server], Way::Doorbell, 200, 2 << 20, || {
        client.sh(&on_server("pgbench --initialize"));
        for (options, total) in [("--transactions 500", 2000), ("--transactions 50 --connect", 200)] {
            let report = client.sh(&on_server(&format!("pgbench --client 4 --jobs 2 {options}")));
            assert!(report.contains(&format!("processed: {total}/{total}\n")), "{report}");
            assert!(report.contains("failed transactions: 0 "), "{report}");
        }
    });
    let seen = client.sh(&on_server("psql -Atc 'select host(inet_client_addr())'"));
    assert_eq!(seen.trim(), client.address().to_string());
}
