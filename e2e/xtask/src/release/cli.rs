//! The kubectl plugin as an archive, and the manifest by which krew installs it.

use std::path::Path;

use anyhow::Result;
use serde_json::json;

use super::{NOTICES, Options, VERSION};
use crate::{
    archive::{REPRODUCIBLE_TAR, sha256},
    shell::{Run, cmd, copy, write},
    workspace::Workspace,
};

pub const PROGRAM: &str = "kubectl-gpushare";

pub fn write_archive_and_manifest(
    workspace: &Workspace,
    options: &Options,
    programs: &Path,
    notices: &str,
    folder: &Path,
) -> Result<()> {
    let tree = tempfile::tempdir()?;
    copy(programs.join(PROGRAM), tree.path().join(PROGRAM))?;
    copy(workspace.source("LICENSE"), tree.path().join("LICENSE"))?;
    write(tree.path().join(NOTICES), notices)?;
    let name = format!("{PROGRAM}-{VERSION}-linux-amd64.tar.gz");
    let archive = folder.join(&name);
    cmd!("tar", "-czf", archive, "-C", tree.path())
        .args(REPRODUCIBLE_TAR)
        .args([PROGRAM, "LICENSE", NOTICES])
        .read()?;

    // krew needs a URI even when it is given the archive.
    let uri = options.download_url.as_ref().map_or(name.clone(), |url| format!("{}/{name}", url.trim_end_matches('/')));
    let mut manifest = json!({
        "apiVersion": "krew.googlecontainertools.github.com/v1alpha2",
        "kind": "Plugin",
        "metadata": {"name": "gpushare"},
        "spec": {
            "version": format!("v{VERSION}"),
            "shortDescription": "Show and diagnose GPUs shared by gpushare",
            "description": "`top` shows each GPU and the pods on it. `doctor` finds what is wrong, and names the cure.",
            "platforms": [{
                "selector": {"matchLabels": {"os": "linux", "arch": "amd64"}},
                "uri": uri,
                "sha256": sha256(&archive)?,
                "bin": PROGRAM,
            }],
        },
    });
    if let Some(url) = &options.source_url {
        manifest["spec"]["homepage"] = url.as_str().into();
    }
    write(folder.join("gpushare-krew.yaml"), serde_saphyr::to_string(&manifest)?)
}
