//! One long-lived `kubectl exec` per pod, through which Python functions are called there.

use std::collections::HashSet;
use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{Receiver, channel};
use std::time::Duration;

use serde_json::{Value, json};

/// A Python file whose functions [`Pod::call`](crate::Pod::call) can run. Its state lasts between calls.
pub struct Module {
    pub name: &'static str,
    pub source: &'static str,
    /// The modules of ours that it imports.
    pub imports: &'static [&'static Module],
}

pub(crate) static PROGRAMS: Module =
    Module { name: "programs", source: include_str!("agent/programs.py"), imports: &[] };
pub static ECHO: Module = Module { name: "echo", source: include_str!("agent/echo.py"), imports: &[] };

/// No call may take longer: a hung pod must fail its test, not the whole run.
const LONGEST_CALL: Duration = Duration::from_secs(900);

pub(crate) struct Agent {
    kubectl: Child,
    replies: Receiver<String>,
    loaded: HashSet<&'static str>,
}

impl Agent {
    /// `wrapper` is a command that the agent runs under.
    pub fn attach(namespace: &str, pod: &str, wrapper: &[String]) -> Self {
        let mut kubectl = Command::new("kubectl")
            .args(["exec", "--stdin", "--namespace", namespace, pod, "--container", "main", "--"])
            .args(wrapper)
            .args(["python3", "-S", "-c", include_str!("agent/main.py")])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .expect("kubectl is on PATH");
        let lines = BufReader::new(kubectl.stdout.take().expect("it is piped")).lines();
        let (sender, replies) = channel();
        std::thread::spawn(move || lines.map_while(Result::ok).try_for_each(|line| sender.send(line)));
        Self { kubectl, replies, loaded: HashSet::new() }
    }

    pub fn call(&mut self, module: &Module, function: &str, arguments: Value) -> Result<Value, String> {
        let mut load = Vec::new();
        self.gather(module, &mut load);
        let request =
            json!({"load": load, "module": module.name, "function": function, "arguments": arguments});
        let input = self.kubectl.stdin.as_mut().expect("it is piped");
        let sent = input.write_all(format!("{request}\n").as_bytes());
        let reply = sent.ok().and_then(|()| self.replies.recv_timeout(LONGEST_CALL).ok());
        let reply = reply.ok_or_else(|| format!("the agent does not answer: {}", self.last_words()))?;
        serde_json::from_str(&reply).map_err(|error| format!("{error} in the reply {reply}"))?
    }

    fn last_words(&mut self) -> String {
        let _ = self.kubectl.kill();
        self.kubectl.stderr.take().and_then(|errors| std::io::read_to_string(errors).ok()).unwrap_or_default()
    }

    fn gather(&mut self, module: &Module, load: &mut Vec<[&'static str; 2]>) {
        if self.loaded.insert(module.name) {
            module.imports.iter().for_each(|import| self.gather(import, load));
            load.push([module.name, module.source]);
        }
    }
}

impl Drop for Agent {
    fn drop(&mut self) {
        let _ = self.kubectl.kill();
        let _ = self.kubectl.wait();
    }
}
