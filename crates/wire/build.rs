use std::error::Error;

const PROTO_ROOT: &str = "../../proto";
const FILE: &str = "hostlane/v1/pod.proto";

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed={PROTO_ROOT}/{FILE}");
    prost_build::compile_fds(protox::compile([FILE], [PROTO_ROOT])?)?;
    Ok(())
}
