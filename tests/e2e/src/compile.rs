//! Test programs, built from source files in the checkout.

use std::process::Command;

use crate::command::{Output, in_repository};

pub fn compile_c(compiler: &str, flags: &str, sources: &[impl AsRef<str>]) -> Vec<u8> {
    let mut command = Command::new(compiler);
    command.args(["-O1", "-Wall", "-Werror", "-Wl,-z,now", "-s"]).args(flags.split(' '));
    product(command, sources)
}

/// Builds a file, or a module's folder. The program is static.
pub fn compile_go(source: &str) -> Vec<u8> {
    let mut command = Command::new("go");
    command.current_dir(in_repository(source).ancestors().find(|path| path.is_dir()).expect("a folder"));
    // As for the lab's own programs, so that the standard library is compiled once.
    command.env("CGO_ENABLED", "0").args([
        "build",
        "-trimpath",
        "-gcflags=all=-dwarf=false",
        "-ldflags=-s -w",
    ]);
    product(command, &[source])
}

fn product(mut compiler: Command, sources: &[impl AsRef<str>]) -> Vec<u8> {
    let folder = tempfile::tempdir().expect("a temporary folder");
    let program = folder.path().join("program");
    Output::of(
        compiler.arg("-o").arg(&program).args(sources.iter().map(|source| in_repository(source.as_ref()))),
    )
    .success();
    std::fs::read(program).expect("the compiler wrote it")
}
