//! Keeps the hook's reference to `dlopen` free of a symbol version.
//!
//! The linker would tie that reference to libc. glibc before 2.34 has the function in libdl, and would refuse to load
//! the hook. So the linker finds the name in an empty library first, and then drops that library as unneeded.

use std::{env, process::Command};

fn main() {
    let out = env::var("OUT_DIR").unwrap();
    let flags = ["-shared", "-nostdlib", "-Wl,--defsym=dlopen=0", "-xc", "/dev/null", "-o"];
    assert!(Command::new("cc").args(flags).arg(format!("{out}/libunversioned.so")).status().unwrap().success());
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-link-search=native={out}");
    println!("cargo::rustc-link-lib=dylib=unversioned");
}
