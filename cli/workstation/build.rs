//! Builds the libraries that a run loads into its programs, and lists them with the Python package for `injected.rs`.
//!
//! `cargo install` installs only a program, so the program must carry them. Stable Cargo cannot give one package
//! another's shared library, so this runs Cargo itself. They depend only on `libc` and `rustix`.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Command,
};

/// Each library's folder and package.
const LIBRARIES: [(&str, &str); 3] =
    [("spawn-safe", "gpushare-preload"), ("cuda-hook", "gpushare-cuda-hook"), ("cuda-shim", "gpushare-cuda-shim")];

fn python_files(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let files = entries.flat_map(|path| if path.is_dir() { python_files(&path) } else { vec![path] });
    files.filter(|path| path.extension().is_some_and(|extension| extension == "py")).collect()
}

fn main() {
    let variable = |name| env::var(name).unwrap();
    let root = fs::canonicalize(variable("CARGO_MANIFEST_DIR") + "/../..").unwrap();
    let (out, target) = (PathBuf::from(variable("OUT_DIR")), variable("TARGET"));
    let mut cargo = Command::new(variable("CARGO"));
    cargo.current_dir(&root).args(["build", "--release", "--target", &target, "--target-dir"]).arg(&out);
    // Under `cargo clippy` this names the linter.
    cargo.env_remove("RUSTC_WORKSPACE_WRAPPER").env("CARGO_INCREMENTAL", "0");
    let mut files = Vec::new();
    for (folder, package) in LIBRARIES {
        cargo.args(["--package", package]);
        let name = format!("lib{}.so", package.replace('-', "_"));
        files.push((PathBuf::from(&name), out.join(&target).join("release").join(name)));
        let inputs = ["src", "python", "build.rs", "Cargo.toml"].map(|input| root.join(folder).join(input));
        inputs
            .iter()
            .filter(|path| path.exists())
            .for_each(|path| println!("cargo::rerun-if-changed={}", path.display()));
    }
    assert!(cargo.status().unwrap().success(), "the libraries did not build");

    let package = root.join("spawn-safe");
    for path in python_files(&package.join("python")) {
        files.push((path.strip_prefix(&package).unwrap().into(), path));
    }
    files.sort();
    let entries: String = files.iter().map(|(name, path)| format!("({name:?}, include_bytes!({path:?})),\n")).collect();
    fs::write(out.join("files.rs"), format!("&[\n{entries}]")).unwrap();
}
