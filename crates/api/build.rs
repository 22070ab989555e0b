use std::error::Error;

const PROTO_ROOT: &str = "../../proto";
const FILES: [&str; 4] = [
    "hostlane/v1/controller.proto",
    "hostlane/v1/node.proto",
    "hostlane/v1/peer.proto",
    "hostlane/v1/pod.proto",
];

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed={PROTO_ROOT}/hostlane");
    tonic_prost_build::configure()
        // The shim cannot link tonic, so these messages are generated in the crate that it shares.
        .extern_path(".hostlane.v1.pod", "::hostlane_wire::pod")
        .bytes(".hostlane.v1.controller.Chunk.parts")
        .compile_fds(protox::compile(FILES, [PROTO_ROOT])?)?;
    Ok(())
}
