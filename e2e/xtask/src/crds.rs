//! `cargo xtask crds`: the CRDs, from the Rust types.

use anyhow::{Context, Result};

use crate::{
    shell::{Run, cmd, copy},
    workspace::{TEST_FEATURES, Workspace},
};

const COPIES: [&str; 2] = ["crds", "charts/gpushare/files/crds"];

pub fn run(workspace: &Workspace, check: bool) -> Result<()> {
    let scratch = tempfile::tempdir()?;
    let fresh = scratch.path().join("crds");
    std::fs::create_dir(&fresh)?;
    workspace.cargo().args(["run", "--bin", "crdgen", TEST_FEATURES, "--"]).arg(&fresh).show()?;
    for folder in COPIES {
        let path = workspace.root.join(folder);
        if check {
            cmd!("diff", "-ru", path, fresh)
                .show()
                .with_context(|| format!("{folder} is out of date: run `cargo xtask crds`"))?;
        } else {
            cmd!("rm", "-rf", path).read()?;
            copy(&fresh, path)?;
        }
    }
    Ok(())
}
