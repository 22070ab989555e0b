//! `setup`: the profile, the unit, and what to do with them.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};

use anyhow::{Context, Result};
use clap::{Args, ValueEnum};

use crate::files::{self, Run};
use crate::ports;
use crate::profile::{self, Engine};

const UNIT: &str = "hostlane-rootless.service";
const DEFAULT_PROFILES: [&str; 2] = ["/etc/containers/seccomp.json", "/usr/share/containers/seccomp.json"];

#[derive(Args)]
pub struct Options {
    /// What runs the containers.
    #[arg(long, value_enum, ignore_case = true, default_value_t = Engine::Podman)]
    engine: Engine,

    /// A TCP port to publish, in place of the engine's -p. Each set of ports gets a profile of its own.
    #[arg(short, long, value_name = "[ADDRESS:]HOST_PORT:CONTAINER_PORT", value_delimiter = ',')]
    publish: Vec<String>,

    /// The seccomp profile to start from. By default it is Podman's, and for runc none.
    #[arg(long, value_name = "FILE")]
    base: Option<PathBuf>,
}

pub fn run(options: &Options) -> Result<()> {
    let (list, config) = (options.publish.join(",").replace(char::is_whitespace, ""), files::config()?);
    ports::parse(&list)?;
    let socket = Run::find()?.socket();
    let trapping = |base| profile::trapping(base, options.engine, &socket, &list);
    let profile = match base(options)? {
        Some(path) => {
            let read =
                || trapping(serde_json::from_str(fs::read_to_string(&path)?.trim_start_matches('\u{feff}'))?);
            read().with_context(|| path.display().to_string())?
        }
        None => trapping(profile::allowing_all())?,
    };
    let engine = options.engine.to_possible_value().context("the engine has no name")?;
    let name = Vec::from_iter([engine.get_name()].into_iter().chain(list.split_terminator(','))).join("+");
    let name = name.replace(|it: char| !it.is_ascii_alphanumeric() && !"+-.".contains(it), "_");
    let (path, unit) = (config.join(format!("hostlane/{name}.json")), config.join("systemd/user").join(UNIT));
    files::write(&path, serde_json::to_vec_pretty(&profile)?)?;
    files::write(&unit, unit_for(&env::current_exe()?, &config)?)?;

    eprintln!("Wrote {} and {}.", path.display(), unit.display());
    if !(systemctl(&["daemon-reload"]) && systemctl(&["enable", "--now", UNIT])) {
        eprintln!(
            "systemd did not start the unit. Keep `hostlane-rootless serve` running, or no such container starts."
        );
    }
    if options.engine == Engine::Runc {
        eprintln!("Put this file's contents at linux.seccomp in the container's config.json:");
        println!("{}", path.display());
    } else {
        eprintln!("Add this to `{} run`:", engine.get_name());
        println!("--security-opt seccomp={}", path.display());
    }
    Ok(())
}

fn base(options: &Options) -> Result<Option<PathBuf>> {
    if options.base.is_some() || options.engine == Engine::Runc {
        return Ok(options.base.clone());
    }
    let found = DEFAULT_PROFILES.map(PathBuf::from).into_iter().find(|path| path.exists());
    found.map(Some).with_context(|| format!("{} is missing: name a profile with --base", DEFAULT_PROFILES[1]))
}

fn unit_for(program: &Path, config: &Path) -> Result<String> {
    // Within quotes, systemd reads JSON's escapes.
    let quoted = |text: String| serde_json::to_string(&text.replace('%', "%%"));
    Ok(format!(
        "[Unit]\nDescription=Host sockets for rootless containers\n\n\
         [Service]\nExecStart={} serve\nEnvironment={}\nRestart=always\n\
         # The agents outlive it, and hand their containers to its successor.\nKillMode=process\n\n\
         [Install]\nWantedBy=default.target\n",
        quoted(program.display().to_string())?,
        quoted(format!("XDG_CONFIG_HOME={}", config.display()))?,
    ))
}

fn systemctl(arguments: &[&str]) -> bool {
    Command::new("systemctl")
        .arg("--user")
        .args(arguments)
        .stdout(Stdio::null())
        .status()
        .is_ok_and(|it| it.success())
}
