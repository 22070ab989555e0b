use std::error::Error;

const PROTO_DIR: &str = "../../proto/nri";

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed={PROTO_DIR}");
    Ok(prost_build::compile_fds(protox::compile(["nri.proto"], [PROTO_DIR])?)?)
}
