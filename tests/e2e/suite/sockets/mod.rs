//! A program cannot tell the lane from the overlay by its socket calls.

use std::env::consts::ARCH;
use std::time::Duration;
use std::{fs, thread};

use hostlane_e2e::*;

static PARTNER: Module = Module { name: "partner", source: include_str!("partner.py"), imports: &[] };
static DIFFERENTIAL: Module =
    Module { name: "differential", source: include_str!("differential.py"), imports: &[&PARTNER] };

const CASES: [&str; 4] = ["cases/support.c", "cases/clients.c", "cases/listeners.c", "cases/processes.c"];
/// As in cases/support.h.
const WRONG_PATH: i32 = 3;
/// A busy machine can make the router late, and then the overlay is the right answer.
const ATTEMPTS_AT_THE_PATH: usize = 5;
/// After one late answer, the partner's shim leaves the router alone for this long.
const BACKOFF: Duration = Duration::from_secs(1);

/// A pod to run programs in, and one on another node that answers them.
struct Stage {
    subject: Pod,
    partner: Pod,
    path: Path,
}

impl Stage {
    fn new(test: &Test, path: Path, customise: impl Fn(PodSpec) -> PodSpec) -> Self {
        let named = |role| pod(&format!("{role}-{path:?}").to_lowercase()).path(path);
        let [subject, partner] = test.pods([customise(named("subject")), named("partner").on(1)]);
        partner.call::<()>(&PARTNER, "serve", json!({"host": partner.address()}));
        for (client, server) in [(&subject, &partner), (&partner, &subject)] {
            server.serve(80);
            client.await_path(server.at(80), path);
        }
        Self { subject, partner, path }
    }

    fn both(test: &Test) -> Vec<Self> {
        in_parallel([Path::Overlay, Path::Lane], |path| Self::new(test, path, |spec| spec))
    }

    fn run_case(&self, environment: &[&str], program: &str, case: &str) -> Output {
        let partner = format!("PARTNER={}", self.partner.address());
        let lane: &[&str] = if self.path == Path::Lane { &["LANE=1"] } else { &[] };
        let argv = [&["env", &partner], lane, environment, &[program, case]].concat();
        for _ in 1..ATTEMPTS_AT_THE_PATH {
            match self.subject.run(&argv) {
                Output { status: WRONG_PATH, .. } => thread::sleep(BACKOFF),
                settled => return settled,
            }
        }
        self.subject.run(&argv)
    }

    /// Describes each case that failed.
    fn run_cases(&self, program: &str) -> Vec<String> {
        let cases = self.subject.run(&[program]).success();
        assert_ne!(cases, "");
        let failure = |case| {
            let Output { status, stderr, .. } = self.run_case(&[], program, case);
            (status != 0).then(|| format!("{program} {case} on the {:?}: {status}: {stderr}", self.path))
        };
        cases.lines().filter_map(failure).collect()
    }
}

/// For the subject's node.
fn compile(libc: &str, flags: &str, sources: &[&str]) -> Vec<u8> {
    let paths: Vec<_> = sources.iter().map(|source| format!("tests/e2e/suite/sockets/{source}")).collect();
    let compiler = match (nodes()[0].cpu, libc) {
        (ARCH, "gnu") => "cc".into(),
        (ARCH, _) => format!("{libc}-gcc"),
        (cpu, _) => format!("{cpu}-linux-{libc}-gcc"),
    };
    // Debian's libgcc would ask glibc which atomics the CPU has.
    let atomics = if compiler.starts_with("aarch64") { " -mno-outline-atomics" } else { "" };
    compile_c(&compiler, &format!("{flags}{atomics}"), &paths)
}

fn cases_for_glibc() -> Vec<u8> {
    compile("gnu", "-pthread -U_FORTIFY_SOURCE -D_FORTIFY_SOURCE=2 -D_FILE_OFFSET_BITS=64", &CASES)
}

/// The overlay's run shows that the cases expect what Linux does.
#[test]
fn every_case_holds_on_both_paths_under_glibc_and_musl() {
    let loader = format!("/lib/ld-musl-{}.so.1", nodes()[0].cpu);
    let files = [
        ("/tmp/glibc", cases_for_glibc()),
        ("/tmp/musl", compile("musl", "-pthread", &CASES)),
        (&loader, fs::read(&loader).unwrap()),
    ];
    let test = Test::start();
    let failures = in_parallel(Stage::both(&test), |stage| {
        files.iter().for_each(|(path, contents)| stage.subject.write(path, contents));
        [stage.run_cases("/tmp/glibc"), stage.run_cases("/tmp/musl")].concat()
    });
    let failures = failures.concat();
    assert!(failures.is_empty(), "\n{}", failures.join("\n"));
}

/// These stay on the overlay more often than under the shim, so the path is checked for only one.
#[test]
fn every_case_holds_for_a_static_program_under_the_launcher() {
    let test = Test::start();
    let Stage { subject, partner, .. } = Stage::new(&test, Path::Lane, |spec| spec);
    let stage = Stage { subject: subject.trapped(), partner, path: Path::Overlay };
    stage.subject.write("/tmp/static", compile("musl", "-static -pthread", &CASES));
    stage.run_case(&["LANE=1"], "/tmp/static", "connect_keeps_errno_and_flags").success();
    // The keeper cannot tell that a listener was shut down, so its client is reset and not refused.
    let mut failures = stage.run_cases("/tmp/static");
    failures.retain(|it| {
        !(it.contains("a_listener_that_is_shut_down_refuses") && it.contains("== ECONNREFUSED"))
    });
    assert!(failures.is_empty(), "\n{}", failures.join("\n"));
}

#[test]
fn the_shim_loads_beside_anything_and_into_anything() {
    let test = Test::start();
    let preloading = json!({"env": [{"name": "LD_PRELOAD", "value": "libm.so.6"}]});
    let stage = Stage::new(&test, Path::Lane, |spec| spec.container(preloading.clone()));
    let subject = &stage.subject;
    let preload = subject.sh("printenv LD_PRELOAD");
    let shim = preload.trim().strip_prefix("libm.so.6:").expect("the pod's own library comes first");

    subject.write("/tmp/cases", cases_for_glibc());
    subject.write("/tmp/own.so", compile("gnu", "-shared -fPIC", &["own_preload.c"]));
    for order in [format!("LD_PRELOAD=/tmp/own.so:{shim}"), format!("LD_PRELOAD={shim}:/tmp/own.so")] {
        let output = stage.run_case(&[&order], "/tmp/cases", "connect_keeps_errno_and_flags").success();
        assert!(output.contains("wrapped"), "{order}");
    }

    subject.write("/tmp/old.so", compile("gnu", "-shared -fPIC", &["no_dlsym.c"]));
    for case in [
        "connect_keeps_errno_and_flags",
        "blocking_accept_restarts_is_interrupted_and_is_cancelled",
        "a_wait_for_a_lock_is_cancelled",
    ] {
        stage.run_case(&[&format!("LD_PRELOAD=/tmp/old.so:{shim}")], "/tmp/cases", case).success();
    }

    // A library that needs no other and names no symbol version loads under any libc, however old.
    assert_eq!(
        subject.sh(&format!("LD_PRELOAD= ldd {shim}; grep -c GLIBC_ {shim} || :")),
        "\tstatically linked\n0\n"
    );
    subject.write("/tmp/bare", compile("gnu", "-nostdlib -fPIE -pie", &["no_libc.c"]));
    let bare = subject.run(&["env", &format!("LD_PRELOAD={shim}"), "/tmp/bare"]);
    assert_eq!((bare.status, &*bare.stderr), (42, ""));

    subject.sh("install -m 4755 /usr/bin/id /usr/bin/setuid-id");
    let setuid =
        subject.run(&["setpriv", "--reuid=1000", "env", &format!("LD_PRELOAD={shim}"), "setuid-id", "-u"]);
    assert_eq!((&*setuid.stdout, &*setuid.stderr), ("0\n", ""));
}

#[test]
fn random_sequences_of_socket_calls_give_the_same_results_on_both_paths() {
    let test = Test::start();
    compare_sequences(&Stage::both(&test), &[]);
}

#[test]
fn random_sequences_give_the_same_results_under_the_launcher() {
    let test = Test::start();
    let mut stages = Stage::both(&test);
    // Both get a new agent, so that they start with the same descriptors.
    stages[0].subject = stages[0].subject.under(&[]);
    stages[1].subject = stages[1].subject.trapped();
    // The keeper cannot tell that a socket was shut down before it connected.
    compare_sequences(&stages, &["shutdown"]);
}

fn compare_sequences(stages: &[Stage], without: &[&str]) {
    let mut host_sockets = 0;
    let seeds = crate::scale(40, 400);
    for seed in 0..seeds {
        let traces: Vec<(Vec<String>, usize)> = in_parallel(stages, |Stage { subject, partner, .. }| {
            let arguments = json!({"seed": seed, "steps": 80, "without": without, "own": subject.address(), "partner": partner.address()});
            subject.call(&DIFFERENTIAL, "trace", arguments)
        });
        let [(overlay, 0), (lane, on_lane)] = &traces[..] else { panic!("an opted-out pod took the lane") };
        host_sockets += on_lane;
        if let Some(step) = overlay.iter().zip(lane).position(|(overlay, lane)| overlay != lane) {
            let before = overlay[..step].join("\n  ");
            panic!("seed {seed}:\n  {before}\noverlay: {}\nlane:    {}", overlay[step], lane[step]);
        }
    }
    assert!(host_sockets > 2 * seeds, "only {host_sockets} connections took the lane");
}
