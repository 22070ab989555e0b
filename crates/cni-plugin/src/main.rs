//! Runs one CNI call: the environment and standard input in, JSON and an exit status out.

use std::io::{self, Read, Write};
use std::process::ExitCode;

use hostlane_cni::call::{self, Call};
use hostlane_cni::error::{Code, Error, OrFail};
use serde_json::Value;

fn main() -> ExitCode {
    let mut input = Vec::new();
    let (output, status) = match run(&mut input) {
        Ok(output) => (output, ExitCode::SUCCESS),
        Err(error) => (Some(error.to_json(call::version_for_errors(&input))), ExitCode::FAILURE),
    };
    match output.map(|output| writeln!(io::stdout(), "{output}")) {
        Some(Err(_)) => ExitCode::FAILURE,
        _ => status,
    }
}

fn run(input: &mut Vec<u8>) -> Result<Option<Value>, Error> {
    // Someone who runs the plugin by hand gets the error without having to close its input.
    if std::env::var_os("CNI_COMMAND").is_some() {
        let mut bounded = io::stdin().take(call::MAX_INPUT as u64 + 1);
        bounded.read_to_end(input).or_fail(Code::Io, "cannot read the configuration")?;
    }
    hostlane_cni::execute(Call::parse(|name| std::env::var_os(name), input)?)
}
