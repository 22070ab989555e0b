//! Killed processes, and ports that cannot be had.

use std::thread::{scope, sleep};
use std::time::Duration;

use super::*;

fn agents(host: &Host) -> String {
    host.run("pgrep -f '^hostlane-rootless agent'").stdout.trim().into()
}

#[test]
fn twenty_kills_of_each_agent_and_one_of_each_holder_break_no_swapped_connection() {
    let hosts @ [near, far] = &Host::pair();
    near.sh("mkdir -p .config/hostlane; echo 10.0.9.2:80 192.0.2.2:8080 >.config/hostlane/peers");
    let holders = hosts.each_ref().map(Host::start_holder);
    hosts.iter().for_each(|host| host.add_program("steady.py", include_str!("steady.py")));
    let (client, server) = (near.container(Engine::Podman, ""), far.container(Engine::Runc, "-p 8080:80"));
    server.start("python3 /opt/steady.py serve 80");
    far.await_listener(8080);
    let replace = |host: &Host, fault: &dyn Fn(&str)| {
        let agent = agents(host);
        fault(&agent);
        eventually("another agent", || {
            check(![&*agent, ""].contains(&&*agents(host)) && !agents(host).contains('\n'), &agent)
        });
        sleep(Duration::from_millis(150));
    };
    let printed = assert_on_host_sockets(&[&client, &server], 64 << 20, || {
        scope(|scope| {
            let load = scope.spawn(|| client.sh("python3 /opt/steady.py load 10.0.9.2 80"));
            let stop = Undo::by(|| drop(client.sh("touch /tmp/stop")));
            eventually("the load", || check(client.run("test -e /tmp/started").status == 0, ""));
            for (host, holder) in hosts.iter().zip(&holders) {
                (0..10).for_each(|_| replace(host, &|agent| drop(host.sh(&format!("kill -KILL {agent}")))));
                replace(host, &|_| {
                    host.sh(&format!("kill -KILL {holder}"));
                    host.start_holder();
                });
                (0..10).for_each(|_| replace(host, &|agent| drop(host.sh(&format!("kill -KILL {agent}")))));
            }
            far.await_listener(8080);
            drop(stop);
            load.join().unwrap()
        })
    });
    println!("short connections that worked, and that did not: {printed}");
    let echo = "head -c 1M /dev/zero | socat -t 5 - TCP:10.0.9.2:80 | wc -c";
    assert_eq!(assert_on_host_sockets(&[&client, &server], 2 << 20, || client.sh(echo)), "1048576\n");
}

#[test]
fn a_port_that_is_taken_is_reported_and_published_once_it_is_free_and_goes_with_its_container() {
    let [near, far] = hosts();
    let squatter = near.start("socat TCP4-LISTEN:8080 /dev/null");
    near.await_listener(8080);
    let container = near.container(Engine::Runc, "-p 8080:80");
    container.start("socat TCP4-LISTEN:80,fork 'SYSTEM:echo hello'");
    await_report(&near, &["cannot listen at 0.0.0.0:8080", "in use"]);
    near.sh(&format!("kill {squatter}"));
    let greeting = || far.run("socat -u TCP:192.0.2.1:8080 -");
    eventually("the port", || check(greeting().stdout == "hello\n", greeting()));

    near.sh(&format!("kill -KILL {}", container.pid));
    eventually("all of it to go", || {
        let left = agents(&near)
            + &near.sh("ss -Hltn; find $XDG_RUNTIME_DIR/hostlane -name 'filter-*' -o -name '*.json'");
        check(left.is_empty(), left)
    });
}

#[test]
fn a_server_under_a_storm_of_signals_answers_and_closes_every_connection() {
    let [near, far] = hosts();
    let program = compile_c("cc", "-static", &["tests/e2e/suite/rootless/hasty.c"]);
    [&near, &far].iter().for_each(|host| host.add_program("hasty", &program));
    let container = near.container(Engine::Runc, "-p 8080:8000");
    container.start("exec hasty serve 8000");
    near.await_listener(8080);
    far.sh("hasty dial 192.0.2.1 8080 10000");
    await_report(&near, &["in to 8000", "10000", "yes"]);
    let sockets = || container.sh("ls -l /proc/$(pgrep -x hasty)/fd | grep -c socket:");
    assert_eq!(sockets(), "1\n");
}
