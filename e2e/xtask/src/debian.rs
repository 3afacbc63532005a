//! Unpacks Debian packages into a folder, with package lists of its own, so that nothing is installed on the machine.

use std::{fs, os::unix::fs::symlink, path::Path, process::Command};

use anyhow::{Context, Result};
use tempfile::TempDir;

use crate::shell::{Run, cmd, pipe, write};

/// Where vulnerability scanners look for the packages of an image that has no dpkg.
pub const PACKAGE_RECORDS: &str = "var/lib/dpkg/status.d";

/// A one-line field of a package's control file.
pub fn field<'a>(control: &'a str, name: &str) -> Option<&'a str> {
    control.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(": "))
}

pub struct Apt {
    state: TempDir,
    options: Vec<String>,
}

impl Apt {
    /// The machine's own release, whose C library is the one that our programs are linked against.
    pub fn own_release() -> Result<Self> {
        Self::new(None)
    }

    /// A named Debian release, from the mirror that the machine uses. Ubuntu has none, and gives its own release.
    pub fn release(name: &str) -> Result<Self> {
        let own = Self::own_release()?;
        Ok(own.component(name, "main")?.unwrap_or(own))
    }

    /// One component of a Debian release, from the mirror that this one uses. `None` on Ubuntu.
    pub fn component(&self, release: &str, component: &str) -> Result<Option<Self>> {
        let mirrors = self.get().args(["indextargets", "--format", "$(REPO_URI)", "Label: Debian"]).read()?;
        let keyring = "/usr/share/keyrings/debian-archive-keyring.gpg";
        let source = |mirror| format!("deb [signed-by={keyring}] {mirror} {release} {component}");
        mirrors.lines().next().map(|mirror| Self::new(Some(source(mirror)))).transpose()
    }

    fn new(source: Option<String>) -> Result<Self> {
        let state = tempfile::tempdir()?;
        let dir = state.path().display();
        // The machine's hooks run its own programs on its own files, so they are left out.
        let hooks =
            ["Pre-Invoke", "Post-Invoke", "Post-Invoke-Success"].map(|hook| format!("#clear APT::Update::{hook};\n"));
        write(state.path().join("apt.conf"), hooks.concat())?;
        fs::create_dir_all(state.path().join("lists/partial"))?;
        let mut options = vec![
            format!("-c={dir}/apt.conf"),
            format!("-oDir::State={dir}"),
            format!("-oDir::Cache={dir}"),
            "-oDir::State::status=/dev/null".into(),
            "-oDebug::NoLocking=true".into(),
            "-oAPT::Sandbox::User=root".into(),
            "-oAcquire::Languages=none".into(),
            "-oAcquire::Retries=3".into(),
            "-oAcquire::IndexTargets::deb::DEP-11::DefaultEnabled=false".into(),
        ];
        if let Some(source) = source {
            write(state.path().join("sources.list"), source)?;
            options.extend([format!("-oDir::Etc::SourceList={dir}/sources.list"), "-oDir::Etc::SourceParts=-".into()]);
        }
        let apt = Self { state, options };
        // A third party's source that is out of reach must not stop us; a missing package is reported later.
        if let Err(error) = apt.get().arg("update").read() {
            eprintln!("warning: {error:#}");
        }
        Ok(apt)
    }

    fn get(&self) -> Command {
        let mut command = cmd!("apt-get");
        command.args(&self.options);
        command
    }

    /// Unpacks exactly these packages, and writes the control file of each into [`PACKAGE_RECORDS`].
    pub fn unpack(&self, packages: &[&str], into: &Path) -> Result<()> {
        let downloads = tempfile::tempdir_in(&self.state)?;
        self.get().arg("download").args(packages).current_dir(&downloads).read()?;
        for package in fs::read_dir(&downloads)? {
            let package = package?.path();
            let control = cmd!("dpkg-deb", "--field", package).read()?;
            let name = field(&control, "Package").context("a package has no name")?;
            write(into.join(PACKAGE_RECORDS).join(name), &control)?;
            let mut contents = cmd!("dpkg-deb", "--fsys-tarfile", package);
            pipe(&mut contents, &mut cmd!("tar", "-x", "--keep-directory-symlink", "-C", into))?;
        }
        Ok(())
    }

    /// The names of these packages and of all that they need.
    pub fn with_dependencies(&self, packages: &[&str]) -> Result<Vec<String>> {
        let plan = self.get().args(["install", "--simulate", "--no-install-recommends"]).args(packages).read()?;
        Ok(plan.lines().filter_map(|line| Some(line.strip_prefix("Inst ")?.split(' ').next()?.to_owned())).collect())
    }
}

/// Makes `/bin` and its like links into `/usr`, so that a package finds its files under either name.
pub fn merge_usr(tree: &Path) -> Result<()> {
    for dir in ["bin", "sbin", "lib", "lib64"] {
        fs::create_dir_all(tree.join("usr").join(dir))?;
        symlink(Path::new("usr").join(dir), tree.join(dir))?;
    }
    Ok(())
}
