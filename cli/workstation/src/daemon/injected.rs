//! The files that a run loads into its programs: the preload library, the CUDA hook and shim, and the Python package.
//! `build.rs` puts them into this program.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};

const FILES: &[(&str, &[u8])] = include!(concat!(env!("OUT_DIR"), "/files.rs"));

pub fn path(state: &Path, name: &str) -> PathBuf {
    state.join("lib").join(name)
}

pub fn install(state: &Path) -> Result<()> {
    FILES.iter().try_for_each(|(name, content)| {
        let file = path(state, name);
        let written = fs::create_dir_all(file.parent().unwrap_or(state)).and_then(|()| fs::write(&file, content));
        written.with_context(|| format!("writing {}", file.display()))
    })
}
