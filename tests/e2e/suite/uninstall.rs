//! An uninstall cannot run by accident, cannot half run, and can always be finished.

use hostlane_e2e::cluster::system_namespace;
use hostlane_e2e::*;

use crate::hostile::HOSTILE;
use crate::scene::Scene;

/// Everything on a node that bears our name.
const TRACES: &str = r#"
    cd /proc/1/root
    find etc/cni opt/cni var/lib run sys/fs/bpf sys/fs/cgroup/ -maxdepth 2 -iname '*hostlane*' ! -name '*hostlane-lab*'
    { ip -oneline link; ip rule; ip -6 rule; nft list tables; iptables -S; } | grep hostlane || true"#;

pub fn uninstall(flags: &str) -> Output {
    shell(&format!("helm uninstall hostlane --namespace {} --wait {flags}", system_namespace()))
}

/// Waits until the only objects with our name are those that `keep` accepts.
pub fn await_objects(keep: impl Fn(&str) -> bool) {
    eventually("hostlane's objects to go", || {
        let kinds = "pods,daemonsets,secrets,configmaps,serviceaccounts,services,jobs,roles,clusterroles,validatingadmissionpolicies";
        let names = kubectl(&["get", kinds, "--namespace", system_namespace(), "--output", "name"]);
        // The control plane's pods are named after their node, which on kind is named after us.
        let is_left = |name: &&str| name.contains("hostlane") && !name.contains("-hostlane-") && !keep(name);
        let left: Vec<_> = names.lines().filter(is_left).collect();
        check(left.is_empty(), left)
    });
}

/// After a refused uninstall, Helm takes nothing but a rollback or another uninstall.
pub fn roll_back(steps: u64) {
    let status = helm(&["status", "hostlane", "--namespace", system_namespace(), "--output", "json"]);
    let revision = serde_json::from_str::<Value>(&status).unwrap()["version"].as_u64().unwrap() - steps;
    helm(&["rollback", "hostlane", &revision.to_string(), "--namespace", system_namespace()]);
    [Component::Controller, Component::Router].into_iter().for_each(Component::await_rollout);
}

fn reinstall(release: &Release) -> Undo<'_> {
    Undo::by(|| {
        release.install("");
        // Their network went with the plugin.
        let dns = "/api/v1/namespaces/kube-system/pods?labelSelector=k8s-app=kube-dns";
        api::delete(dns);
        eventually("DNS to return", || {
            let pods = api::list(dns);
            check(!pods.is_empty() && pods.iter().all(api::is_ready), "some pod is not ready")
        });
    })
}

fn assert_no_trace(shells: &[Pod]) {
    await_objects(|_| false);
    for shell in shells {
        assert_eq!(shell.sh(TRACES), "", "on {}", shell.name);
        assert_eq!(shell.processes("hostlane-keeper"), [0; 0]);
    }
}

#[test]
fn uninstall_leaves_no_trace_and_a_new_install_names_the_old_pods_and_keeps_their_addresses() {
    let test = Test::exclusive();
    let shells = test.pods([node_shell(0), node_shell(1)]);
    let [old, server] = test.pods([pod("old"), pod("old-server").on(1)]);
    server.serve(80);
    let held = Held::open(&old, &server, server.at(80), Path::Lane);
    assert!(shells.iter().all(|shell| shell.sh(TRACES).contains("hostlane.vx")));

    old.call::<()>(&HOSTILE, "take", json!({"host": server.address(), "port": 80}));
    shells[0].serve(18080);

    let release = Release::find();
    let reinstall = reinstall(&release);
    uninstall("").success();
    assert_no_trace(&shells);
    held.assert_cut();
    assert_eq!(old.sh("/bin/echo 42 2>&1"), "42\n");
    assert!(!old.call::<bool>(&HOSTILE, "binds", json!({"port": 18081})), "its host sockets are unguarded");
    for host in [[127, 0, 0, 1].into(), nodes()[0].address] {
        assert!(
            !old.call::<bool>(&HOSTILE, "connects", json!({"host": host, "port": 18080})),
            "it reached {host}"
        );
    }
    drop(reinstall);

    assert!(test.await_check(0, "links", "fail").contains(&format!("{}/old", test.name)));
    assert_eq!(test.hostlane("check").status, 1);
    test.await_event("old", &["lost its network"]);
    // The old pod's address would be the next to be given out.
    let previous =
        format!("import ipaddress; print(f'[\"{{ipaddress.ip_address(\"{}\") - 1}}\"]')", old.address());
    let previous = shells[0].run(&["python3", "-c", &previous]).success();
    shells[0].write("/proc/1/root/var/lib/hostlane/recent.v1.json", previous);
    let [client, server] = test.pair();
    assert_ne!(client.address(), old.address());
    client.await_path(server.at(80), Path::Lane);
    client.assert_transfer(server.at(80), Path::Lane);
    test.delete_pods("pod%20in%20(old,old-server)");
    (0..2).for_each(|node| drop(test.await_check(node, "links", "pass")));
}

#[test]
fn the_plain_manifest_finishes_an_uninstall_that_skipped_its_hook() {
    let test = Test::exclusive();
    let shells = test.pods([node_shell(0), node_shell(1)]);
    let release = Release::find();
    let _reinstall = reinstall(&release);
    uninstall("--no-hooks").success();
    assert!(shells.iter().all(|shell| shell.sh(TRACES).contains("hostlane.vx")));

    let manifest = release
        .helm("template --api-versions hostlane.io/uninstall --show-only templates/uninstall.yaml", "");
    apply(&manifest.success(), "apply");
    kubectl(&[
        "wait",
        "--namespace",
        system_namespace(),
        "job/hostlane-uninstall",
        "--for=condition=Complete",
        "--timeout=5m",
    ]);
    shell(&format!(
        "kubectl delete --namespace {} job,serviceaccount,role,rolebinding --selector app.kubernetes.io/component=uninstall",
        system_namespace()
    ))
    .success();
    assert_no_trace(&shells);
}

fn apply(manifest: &str, verb: &str) {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, manifest).unwrap();
    shell(&format!("kubectl {verb} -f {}", file.path().display())).success();
}

#[test]
fn nothing_that_is_rendered_or_shipped_for_an_install_can_uninstall() {
    let scene = Scene::set();
    let release = Release::find();
    let rendered = release.helm("template", "").success() + &shell("cat manifests/*.yaml").success();
    assert!(
        !rendered.contains("kind: Job") && !rendered.contains("name: hostlane-uninstall\n"),
        "{rendered}"
    );

    // Only a render that consults the cluster holds the hook, which then knows that Helm did not start it.
    let hook = release.helm("template --dry-run=server --show-only templates/uninstall.yaml", "").success();
    scene.ride_out(|| {
        let _remove = Undo::by(|| apply(&hook, "delete --ignore-not-found"));
        apply(&hook, "apply");
        let job = ["--namespace", system_namespace(), "job/hostlane-uninstall"];
        kubectl(&[&["wait", "--for=condition=Failed", "--timeout=2m"][..], &job].concat());
        assert!(kubectl(&[&["logs"][..], &job].concat()).contains("nothing was changed"));
    });
    await_objects(|name| !name.contains("uninstall"));
}

#[test]
fn with_a_mistyped_image_an_uninstall_ends_at_once_says_what_to_do_and_leaves_nothing_to_run_later() {
    let scene = Scene::set();
    scene.ride_out(|| {
        Release::find().helm("upgrade", "image.tag=mistyped,image.pullPolicy=Never").success();
        let _mend = Undo::by(|| roll_back(1));
        eventually("a router to miss its image", || {
            let pods = json!(Component::Router.pods()).to_string();
            check(pods.contains("ErrImageNeverPull"), "none does")
        });
        let refusal = uninstall("--timeout 60s").stderr;
        for words in ["nothing was changed", ":mistyped", "helm rollback", "deploy/uninstall.yaml"] {
            assert!(refusal.contains(words), "{refusal}");
        }
        await_objects(|name| !name.contains("uninstall"));
    });
}
