fn main() {
    // The C runtime's start files would import versioned symbols from the build machine's libc.
    println!("cargo::rustc-cdylib-link-arg=-nostartfiles");
    // One mapping fewer at every process start. The pointers that the hooks follow are writable anyway.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,norelro");
    println!("cargo::rerun-if-changed=build.rs");
}
