use std::env;
use std::error::Error;
use std::path::Path;

use libbpf_cargo::SkeletonBuilder;

const OBJECTS: [&str; 8] =
    ["capture", "failsafe", "flows", "guard", "lane_flows", "shaper", "shortcut", "wireguard"];

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=bpf");
    let out = env::var("OUT_DIR")?;
    // Debian keeps <asm/...> per architecture, where clang does not look when it targets eBPF.
    let system_headers = format!("-I/usr/include/{}-linux-gnu", env::var("CARGO_CFG_TARGET_ARCH")?);
    for object in OBJECTS {
        SkeletonBuilder::new()
            .source(format!("bpf/{object}.bpf.c"))
            .obj(Path::new(&out).join(format!("{object}.bpf.o")))
            .clang_args(["-Wall", "-Werror", &system_headers])
            .build()?;
    }
    Ok(())
}
