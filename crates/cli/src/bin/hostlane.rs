//! The CLI under its own name.

fn main() -> std::process::ExitCode {
    hostlane_cli::main()
}
