//! The folder that the plugin mounts into pods: the preload library, the CUDA hook and shim, and the Python package.
//!
//! Pods cannot write there, and without bytecode each start of Python would spend up to 6 ms compiling the package.

use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::{
    kit,
    shell::{Run, cmd, copy},
    workspace::Workspace,
};

pub const PACKAGE: &str = "spawn-safe/python";
/// The names of the libraries as targets of Cargo.
pub const TARGETS: [&str; 3] = ["gpushare_preload", "gpushare_cuda_hook", "gpushare_cuda_shim"];
pub const PRELOAD: &str = "libgpushare_preload.so";

/// Writes the folder `into`. Unless it is for a `release`, its bytecode is for the machine's own Python alone.
pub fn lay_out(workspace: &Workspace, programs: &Path, release: bool, into: &Path) -> Result<()> {
    for library in TARGETS.map(|target| format!("lib{target}.so")) {
        copy(programs.join(&library), into.join(&library))?;
    }
    package(workspace, release, &into.join("python"))
}

pub fn package(workspace: &Workspace, release: bool, into: &Path) -> Result<()> {
    copy(workspace.source(PACKAGE), into)?;
    if workspace.bundle.is_some() {
        // It was compiled when it was packed.
        return Ok(());
    }
    cmd!("find", into, "-name", "__pycache__", "-prune", "-exec", "rm", "-r", "{}", "+").read()?;
    let pythons = if release { kit::pythons(workspace, &kit::ALL_PYTHONS)? } else { vec![PathBuf::from("python3")] };
    pythons.iter().try_for_each(|python| {
        let mut compile = cmd!(python, "-I", "-m", "compileall", "-q", "--invalidation-mode=unchecked-hash");
        compile.args(["-d", "python"]).arg(into).read().map(drop)
    })
}
