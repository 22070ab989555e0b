//! The CLI under the name by which kubectl finds a plugin.

fn main() -> std::process::ExitCode {
    hostlane_cli::main()
}
