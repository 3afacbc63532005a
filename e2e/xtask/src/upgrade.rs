//! `cargo xtask test upgrade`: builds release 0.1 from the git history, for the test in `e2e/upgrade` to start from.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::{
    cluster, scenarios,
    shell::{Run, cmd, copy, pipe, progress},
    workspace::Workspace,
};

const OLD_VERSION: &str = "0.1.0";
const OLD_COMMIT: &str = "4f4f8ed8aa4c0049e04377de2e60f2d69d993698";

/// The cluster that runs the upgrade test.
pub fn cluster(workspace: &Workspace, python: &Path, pytest_flags: &[String]) -> Result<cluster::Options> {
    let old_release = format!("GPUSHARE_OLD_RELEASE={}", old_release(workspace)?.display());
    let groups = scenarios::groups(python, "e2e/upgrade", &[])?;
    let mut cluster = groups.first().context("e2e/upgrade has no test")?.cluster(python, pytest_flags);
    cluster.command.splice(..0, ["env".into(), old_release]);
    Ok(cluster)
}

/// The cached folder with the old release's `image.tar`, `chart` and `kubectl-gpushare`.
fn old_release(workspace: &Workspace) -> Result<PathBuf> {
    workspace.cache.folder("old-release", OLD_COMMIT, |folder| {
        progress(format!("Building release {OLD_VERSION}, once"));
        let git = || cmd!("git", "-C", workspace.root);
        git().args(["cat-file", "-e", OLD_COMMIT]).read().with_context(|| {
            format!("the upgrade test builds commit {OLD_COMMIT}: use a full clone, or run `git fetch --unshallow`")
        })?;
        let sources = tempfile::tempdir_in(folder)?;
        let target = sources.path().join("target");
        copy_built_dependencies(&workspace.target, &target)?;
        // With `--touch` the sources are newer than the copied artifacts, so cargo rebuilds all of our own crates.
        pipe(git().args(["archive", OLD_COMMIT]), &mut cmd!("tar", "-x", "--touch", "-C", sources.path()))?;
        cmd!("cargo", "xtask", "image", "--dev", "--output", folder.join("image.tar"))
            .current_dir(&sources)
            .env("CARGO_TARGET_DIR", &target)
            .env("CARGO_INCREMENTAL", "0")
            .env("GPUSHARE_CACHE", &workspace.cache.0)
            .show()?;
        copy(sources.path().join("charts/gpushare"), folder.join("chart"))?;
        copy(target.join("debug/kubectl-gpushare"), folder.join("kubectl-gpushare"))
    })
}

/// Saves the old release most of its build. It cannot share our target folder, whose programs it would replace.
fn copy_built_dependencies(from: &Path, to: &Path) -> Result<()> {
    ["debug/.fingerprint", "debug/build", "debug/deps"].iter().try_for_each(|dir| copy(from.join(dir), to.join(dir)))
}
