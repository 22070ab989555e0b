//! The keeper stalls, or meets a program without the shim.

use std::time::Duration;

use hostlane_e2e::*;

fn await_doorbells(server: &Pod, port: u16, count: usize) {
    eventually("the doorbells to ring", || {
        let queued = server.sh(&format!("ss -Htn state established sport = {port}"));
        check(queued.lines().count() == count, queued)
    });
}

#[test]
fn a_stalled_keeper_holds_up_no_program_and_is_replaced_for_good() {
    const WAITING: usize = 12;
    let test = Test::exclusive();
    let [client, server, shell] = test.pods([pod("client"), pod("server").on(1).serving(80), node_shell(1)]);
    client.await_path(server.at(80), Path::Lane);
    let accept = format!(
        "import os, socket, time; listener = socket.create_server(('', 81)); listener.setblocking(False)
while not os.path.exists('/tmp/go'): time.sleep(0.01)
[listener.accept() for _ in range({WAITING})]"
    );
    let accepting = server.start(&["python3", "-S", "-c", &accept]);
    server.await_listener(81);
    let host = server.address();
    let connect = format!(
        "import socket, time; _ = [socket.create_connection(('{host}', 81)) for _ in range({WAITING})]; time.sleep(99)"
    );
    client.start(&["python3", "-S", "-c", &connect]);
    await_doorbells(&server, 81, WAITING);

    let [stalled] = shell.processes("hostlane-keeper")[..] else { panic!("one keeper should run") };
    shell.sh("echo the-last-words >>/proc/1/root/run/hostlane/keeper.log");
    let wake_keeper = Undo::by(|| drop(shell.run(&["sh", "-c", &format!("kill -CONT {stalled}")])));
    let wake_router = Undo::by(|| shell.signal("hostlane-router", "CONT"));
    ["hostlane-router", "hostlane-keeper"].iter().for_each(|program| shell.signal(program, "STOP"));
    server.sh("touch /tmp/go");
    // Were each accept to wait for the keeper, they would not end in time.
    accepting.finish(Duration::from_secs(WAITING as u64 - 1)).success();

    drop(wake_router);
    let keepers = || shell.processes("hostlane-keeper");
    eventually("a new keeper", || check(keepers().iter().any(|pid| *pid != stalled), keepers()));
    drop(wake_keeper);
    eventually("the old one to go", || check(!keepers().contains(&stalled), keepers()));
    client.await_path(server.at(80), Path::Lane);
    assert!(test.logs(Component::Router).contains("the-last-words"));
}

#[test]
fn a_server_without_the_shim_that_only_reads_leaves_the_lane() {
    let test = Test::start();
    let [client, server] = test.pods([pod("client"), pod("server").on(1).serving(80)]);
    client.await_path(server.at(80), Path::Lane);
    let sink =
        "import socket; listener = socket.socket(fileno=100); _ = [listener.accept() for _ in range(9999)]";
    let listen = "import os, socket, sys; del os.environ['LD_PRELOAD']
listener = socket.create_server(('', 81)); os.dup2(listener.fileno(), 100); os.execvp('python3', sys.argv[1:])";
    server.start(&["python3", "-S", "-c", listen, "python3", "-S", "-c", sink]);
    server.await_listener(81);
    let opened_on_the_overlay = || {
        let before = client.counters().connections;
        client.sh(&format!("bash -c 'echo unanswered >/dev/tcp/{}/81'", server.address()));
        client.counters().connections - before
    };
    assert_eq!(opened_on_the_overlay(), 0);
    eventually("the listener to leave the lane", || check(opened_on_the_overlay() == 1, "still relayed"));
}
