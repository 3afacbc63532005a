//! Where the sources, the built programs and the cache are: in a checkout, or in a bundle that needs no cargo.

use std::{
    env,
    path::{self, Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};

use crate::{
    cache::Cache,
    shell::{Run, cmd, progress},
};

/// What the unit tests turn on. Unoptimised builds ask for it too, or all that depends on tokio would be built twice.
pub const TEST_FEATURES: &str = "--features=tokio/test-util";

pub struct Workspace {
    /// The checkout.
    pub root: PathBuf,
    pub target: PathBuf,
    pub cache: Cache,
    /// The unpacked bundle that this program runs from, if any.
    pub bundle: Option<PathBuf>,
}

impl Workspace {
    /// Finds the checkout at or above `start`.
    pub fn find(start: &Path) -> Result<Self> {
        let root = start.ancestors().find(|dir| dir.join("e2e/xtask").is_dir());
        let root = root.context("run this inside a checkout of gpushare")?.to_owned();
        let setting =
            |name, default| env::var_os(name).filter(|dir| !dir.is_empty()).map_or(Ok(default), path::absolute);
        let bundle = env::current_exe()?.parent().filter(|dir| dir.join("programs").is_dir()).map(Path::to_owned);
        let (target, cache) = match &bundle {
            Some(bundle) => (bundle.join("target"), bundle.join("cache")),
            None => {
                let target = setting("CARGO_TARGET_DIR", root.join("target"))?;
                (target.clone(), setting("GPUSHARE_CACHE", target.join("cache"))?)
            }
        };
        Ok(Self { root, target, cache: Cache(cache), bundle })
    }

    /// The path of a part of the sources that a bundle carries with it.
    pub fn source(&self, path: &str) -> PathBuf {
        self.bundle.as_ref().unwrap_or(&self.root).join(path)
    }

    pub fn cargo(&self) -> Command {
        let mut cargo = cmd!("cargo");
        cargo.current_dir(&self.root).env("CARGO_TARGET_DIR", &self.target);
        cargo
    }

    /// Builds every program and returns their folder.
    pub fn build(&self, release: bool) -> Result<PathBuf> {
        if let Some(bundle) = &self.bundle {
            return Ok(bundle.join("programs"));
        }
        progress("Building the programs");
        self.cargo().args(["build", "--workspace"]).arg(if release { "--release" } else { TEST_FEATURES }).show()?;
        Ok(self.target.join(if release { "release" } else { "debug" }))
    }

    /// The `bin` folder of a virtual environment with the tools of `e2e/requirements.txt`.
    pub fn python_tools(&self) -> Result<PathBuf> {
        let requirements = self.root.join("e2e/requirements.txt");
        let folder = self.cache.folder("python-tools", std::fs::read(&requirements)?, |folder| {
            progress("Installing the Python tools");
            cmd!("python3", "-m", "venv", folder).read()?;
            cmd!(folder.join("bin/pip"), "install", "--no-compile", "--requirement", requirements).read().map(drop)
        });
        Ok(folder?.join("bin"))
    }
}
