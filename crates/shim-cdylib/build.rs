fn main() {
    // The C runtime's start files would import versioned symbols from the build machine's libc.
    println!("cargo::rustc-cdylib-link-arg=-nostartfiles");
    println!("cargo::rerun-if-changed=build.rs");
}
