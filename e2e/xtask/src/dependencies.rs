//! Checks our dependencies: that the node core, with the keeper, and the sidecar have no Kubernetes or gRPC library
//! among theirs, and that all have licences that `deny.toml` allows.

use anyhow::{Result, ensure};

use crate::{
    kit,
    shell::{Run, cmd},
    workspace::Workspace,
};

const PACKAGES: [&str; 2] = ["gpushare-node", "gpushare-sidecar"];
const FORBIDDEN: [&str; 3] = ["kube", "k8s-openapi", "tonic"];

pub fn check(workspace: &Workspace) -> Result<()> {
    for package in PACKAGES {
        let tree = workspace.cargo().args(["tree", "--prefix=none", "--package", package]).read()?;
        if let Some(name) = forbidden(&tree) {
            anyhow::bail!("{package} must not depend on {name}: `cargo tree -p {package} -i {name}` shows how it does");
        }
        ensure!(tree.contains("gpushare-api"), "`cargo tree` did not list the dependencies of {package}:\n{tree}");
    }
    // A build of the whole workspace turns the feature on for every package, and would hide a missing `cfg`.
    workspace.cargo().args(["check", "--package=gpushare-api", "--no-default-features"]).show()
}

pub fn check_licences(workspace: &Workspace) -> Result<()> {
    let cargo_deny = kit::program(workspace, kit::CARGO_DENY)?;
    cmd!(cargo_deny, "--locked", "--workspace", "check", "licenses").current_dir(&workspace.root).show()
}

/// The first forbidden crate in the output of `cargo tree`. The parts of one, such as `kube-core`, count too.
fn forbidden(tree: &str) -> Option<&str> {
    let is_part_of =
        |name: &str, family| name.strip_prefix(family).is_some_and(|rest| rest.is_empty() || rest.starts_with('-'));
    tree.lines()
        .filter_map(|line| line.split(' ').next())
        .find(|name| FORBIDDEN.iter().any(|family| is_part_of(name, family)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_forbidden_crate_or_a_part_of_one_is_found() {
        assert_eq!(forbidden("gpushare-node v0.2.0 (/src/kube)\ntokio v1.0.0\ntonicity v1.0.0\n"), None);
        assert_eq!(forbidden("tokio v1.0.0\nkube-core v5.3.0\n"), Some("kube-core"));
        assert_eq!(forbidden("tonic v0.14.0 (*)\n"), Some("tonic"));
    }
}
