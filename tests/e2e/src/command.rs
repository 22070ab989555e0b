//! Programs that run beside the tests, such as kubectl and helm.

use std::path::PathBuf;
use std::process::Command;

use crate::cluster::nodes;

use serde::Deserialize;

/// How a program ended, here or in a pod. A negative status is a signal.
#[derive(Debug, Deserialize)]
pub struct Output {
    pub status: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Output {
    pub fn of(command: &mut Command) -> Self {
        let output = command.output().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
        let [stdout, stderr] =
            [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
        Self { status: output.status.code().unwrap_or(-1), stdout, stderr }
    }

    /// The standard output of a program that had to succeed.
    #[track_caller]
    pub fn success(self) -> String {
        assert!(self.status == 0, "exit status {}\n{}\n{}", self.status, self.stdout, self.stderr);
        self.stdout
    }
}

#[track_caller]
pub fn kubectl(arguments: &[&str]) -> String {
    Output::of(Command::new("kubectl").args(arguments)).success()
}

/// Runs a line of shell, such as one from the docs, at the top of the checkout.
pub fn shell(script: &str) -> Output {
    Output::of(Command::new("bash").args(["-ec", script]).current_dir(in_repository("")))
}

#[track_caller]
pub fn helm(arguments: &[&str]) -> String {
    Output::of(Command::new("helm").args(arguments)).success()
}

/// A path in the checkout that these tests were built from.
pub fn in_repository(path: &str) -> PathBuf {
    [env!("CARGO_MANIFEST_DIR"), "../..", path].iter().collect()
}

/// Runs a script of tests/e2e/lab, such as `node` or `reboot`. Only for tests in a module named `lab`.
#[track_caller]
pub fn lab(script: &str, arguments: &[&str]) -> Output {
    Output::of(Command::new(in_repository("tests/e2e/lab").join(script)).args(arguments))
}

/// Runs a shell script as root on one of the lab's [`nodes`].
#[track_caller]
pub fn on_node(node: usize, script: &str) -> Output {
    lab("node", &[&nodes()[node].name, "sh", "-ec", script])
}
