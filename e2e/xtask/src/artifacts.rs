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

use crate::{archive::Image, images, kit, shell::join, versions::Versions, workspace::Workspace};

#[derive(Clone, Serialize, Deserialize)]
pub struct Artifacts {
    pub kit: PathBuf,
    /// The version of Kubernetes in the kit.
    pub kubernetes: String,
    pub programs: PathBuf,
    pub chart: PathBuf,
    pub product: Image,
    pub support_images: Vec<Image>,
    /// Where pytest is. A bundle has none, and uses the machine's.
    pub python_tools: Option<PathBuf>,
}

impl Artifacts {
    pub fn prepare(workspace: &Workspace, release: bool) -> Result<(Self, TempDir)> {
        Self::prepare_for(workspace, release, Versions::default())
    }

    /// Downloads while it builds. The artifacts are deleted when the returned folder is dropped.
    pub fn prepare_for(workspace: &Workspace, release: bool, versions: Versions) -> Result<(Self, TempDir)> {
        let (programs, downloads) = thread::scope(|scope| {
            let downloads = scope.spawn(|| download(workspace, versions));
            (workspace.build(release), join(downloads))
        });
        let (programs, (kit, name, support_images)) = (programs?, downloads?);
        fs::create_dir_all(&workspace.target)?;
        let folder = TempDir::with_prefix_in("cluster-", &workspace.target)?;
        let programs = snapshot(&programs, folder.path().join("programs"))?;
        let product = images::product(workspace, name, &programs, release, folder.path())?;
        let python_tools = workspace.bundle.is_none().then(|| workspace.python_tools()).transpose()?;
        let chart = workspace.source("charts/gpushare");
        let kubernetes = versions.kubernetes().into();
        Ok((Self { kit, kubernetes, programs, chart, product, support_images, python_tools }, folder))
    }

    /// The same programs and chart, for a cluster of other versions.
    pub fn with_versions(&self, workspace: &Workspace, versions: Versions) -> Result<Self> {
        let (kit, _, support_images) = download(workspace, versions)?;
        Ok(Self { kit, kubernetes: versions.kubernetes().into(), support_images, ..self.clone() })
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

fn download(workspace: &Workspace, versions: Versions) -> Result<(PathBuf, String, Vec<Image>)> {
    let kit = kit::install(workspace, versions)?;
    let names = images::names(workspace, &kit, versions.kubernetes())?;
    let support_images = images::support_images(workspace, &kit, names.scheduler)?;
    Ok((kit, names.product, support_images))
}
