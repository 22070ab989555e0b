//! Changes to the cluster that are undone when the test ends, however it ends.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::Command;

use tempfile::NamedTempFile;

use crate::cluster::{Component, system_namespace};
use crate::command::{Output, helm, in_repository};
use crate::pod::Pod;

/// Runs a function when dropped.
#[must_use = "it undoes the change as soon as it is dropped"]
pub struct Undo<'a>(Option<Box<dyn FnOnce() + 'a>>);

impl<'a> Undo<'a> {
    pub fn by(undo: impl FnOnce() + 'a) -> Self {
        Self(Some(Box::new(undo)))
    }
}

impl Drop for Undo<'_> {
    fn drop(&mut self) {
        // A second panic while unwinding would abort the whole run.
        let outcome = self.0.take().map(|undo| catch_unwind(AssertUnwindSafe(undo)));
        assert!(matches!(outcome, Some(Ok(()))) || std::thread::panicking(), "a change could not be undone");
    }
}

impl Pod {
    /// In a node's shell: adds nftables rules at a hook, ahead of everyone else's.
    pub fn firewall(&self, hook: &str, rules: &str) -> Undo<'_> {
        let table = format!("table inet e2e-{hook}");
        self.sh(&format!(
            "nft '{table} {{ chain rules {{ type filter hook {hook} priority -400; {rules}; }}; }}'"
        ));
        Undo::by(move || drop(self.sh(&format!("nft delete {table}"))))
    }
}

/// The installed Helm release, as it was found. Needs [`Test::exclusive`](crate::Test::exclusive).
pub struct Release {
    values: NamedTempFile,
}

impl Release {
    pub fn find() -> Self {
        let values = NamedTempFile::new().expect("a temporary file");
        let current =
            helm(&["get", "values", "hostlane", "--namespace", system_namespace(), "--output", "yaml"]);
        std::fs::write(&values, current).expect("room for a small file");
        Self { values }
    }

    /// Installs or upgrades to the values that were found, plus `settings` as for `--set`.
    #[track_caller]
    pub fn install(&self, settings: &str) {
        self.helm("upgrade --install", settings).success();
        Component::Controller.await_rollout();
        Component::Router.await_rollout();
    }

    /// Runs a verb that takes the chart and its values, such as `template`.
    pub fn helm(&self, verb: &str, settings: &str) -> Output {
        let mut helm = Command::new("helm");
        helm.args(verb.split(' ')).arg("hostlane").arg(in_repository("deploy/helm/hostlane"));
        Output::of(
            helm.args(["--namespace", system_namespace(), "--set", settings, "--values"])
                .arg(self.values.path()),
        )
    }

    #[track_caller]
    pub fn change(settings: &str) -> Undo<'static> {
        let release = std::rc::Rc::new(Self::find());
        let original = release.clone();
        let undo = Undo::by(move || original.install(""));
        release.install(settings);
        undo
    }
}
