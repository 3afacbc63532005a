//! Builds and downloads all that a local cluster is started from: tools, programs, the chart and images.

use std::{
    fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    thread,
};

use anyhow::Result;
use serde::{Deserialize, Serialize};
use tempfile::TempDir;

use crate::{archive::Image, images, kit, shell::join, workspace::Workspace};

#[derive(Clone, Serialize, Deserialize)]
pub struct Artifacts {
    pub kit: PathBuf,
    pub programs: PathBuf,
    pub chart: PathBuf,
    pub product: Image,
    pub support_images: Vec<Image>,
    /// Where pytest is. A bundle has none, and uses the machine's.
    pub python_tools: Option<PathBuf>,
}

impl Artifacts {
    /// Downloads while it builds. The artifacts are deleted when the returned folder is dropped.
    pub fn prepare(workspace: &Workspace, release: bool) -> Result<(Self, TempDir)> {
        let (programs, downloads) = thread::scope(|scope| {
            let downloads = scope.spawn(|| download(workspace));
            (workspace.build(release), join(downloads))
        });
        let (programs, (kit, name, support_images)) = (programs?, downloads?);
        fs::create_dir_all(&workspace.target)?;
        let folder = TempDir::with_prefix_in("cluster-", &workspace.target)?;
        let programs = snapshot(&programs, folder.path().join("programs"))?;
        let product = images::product(workspace, name, &programs, release, folder.path())?;
        let python_tools = workspace.bundle.is_none().then(|| workspace.python_tools()).transpose()?;
        let chart = workspace.source("charts/gpushare");
        Ok((Self { kit, programs, chart, product, support_images, python_tools }, folder))
    }

    pub fn tool(&self, name: &str) -> PathBuf {
        self.kit.join("bin").join(name)
    }
}

/// Hard-links the programs, so that a build while the cluster runs does not change them.
fn snapshot(built: &Path, into: PathBuf) -> Result<PathBuf> {
    fs::create_dir(&into)?;
    for entry in fs::read_dir(built)? {
        let entry = entry?;
        let (about, copy) = (entry.metadata()?, into.join(entry.file_name()));
        if about.is_file() && about.permissions().mode() & 0o100 != 0 {
            fs::hard_link(entry.path(), copy)?;
        }
    }
    Ok(into)
}

fn download(workspace: &Workspace) -> Result<(PathBuf, String, Vec<Image>)> {
    let kit = kit::install(workspace)?;
    let names = images::names(workspace, &kit)?;
    let support_images = images::support_images(workspace, &kit, names.scheduler)?;
    Ok((kit, names.product, support_images))
}
