//! Mounting file systems, with errors that name the path.

use std::{
    ffi::CString,
    fs::{self, File},
    path::Path,
};

use anyhow::{Context, Result};
use rustix::mount::{MountFlags, UnmountFlags, mount_bind_recursive, unmount};

/// Mounts over `dir`, after unmounting whatever is mounted there.
pub fn replace(dir: &str, mount: impl FnOnce() -> Result<()>) -> Result<()> {
    unmount(dir, UnmountFlags::DETACH).ok();
    mount()
}

pub fn tmpfs(dir: &str) -> Result<()> {
    mount("tmpfs", dir, "mode=755")
}

pub fn mount(kind: &str, dir: impl AsRef<Path>, options: &str) -> Result<()> {
    let dir = dir.as_ref();
    fs::create_dir_all(dir)?;
    rustix::mount::mount(kind, dir, kind, MountFlags::empty(), CString::new(options)?.as_c_str())
        .with_context(|| format!("cannot mount {kind} on {}", dir.display()))
}

pub fn bind(from: impl AsRef<Path>, to: impl AsRef<Path>) -> Result<()> {
    let (from, to) = (from.as_ref(), to.as_ref());
    if from.is_dir() {
        fs::create_dir_all(to)?;
    } else if !to.exists() {
        File::create(to)?;
    }
    mount_bind_recursive(from, to).with_context(|| format!("cannot mount {} on {}", from.display(), to.display()))
}
