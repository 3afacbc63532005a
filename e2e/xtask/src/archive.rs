//! Container images in the archive format of `docker save`, made with no container engine.

use std::{
    fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::shell::{Run, cmd, pipe, write};

pub const REPRODUCIBLE_TAR: [&str; 6] =
    ["--sort=name", "--mtime=@1000000000", "--owner=0", "--group=0", "--numeric-owner", "--mode=a+rX"];

#[derive(Clone, Serialize, Deserialize)]
pub struct Image {
    pub name: String,
    /// Folders that [`write_layer`] filled, lowest first.
    pub layers: Vec<PathBuf>,
    /// The `config` object of the OCI image specification.
    pub config: Value,
}

/// Packs the file tree `tree` into the folder `layer`. The same files always give the same bytes.
pub fn write_layer(tree: &Path, layer: &Path) -> Result<()> {
    let tar = layer.join("layer.tar");
    cmd!("tar", "-cf", tar, "-C", tree).args(REPRODUCIBLE_TAR).arg(".").read()?;
    write(layer.join("digest"), sha256(&tar)?)
}

pub fn sha256(file: &Path) -> Result<String> {
    let line = cmd!("openssl", "dgst", "-sha256", "-r", file).read()?;
    Ok(line.get(..64).context("openssl printed no digest")?.to_owned())
}

pub fn save(image: Image, file: &Path) -> Result<()> {
    send(&[image], &mut cmd!("sh", "-c", "cat >\"$0\"", file))
}

/// Writes one archive of `images` to the standard input of `reader`.
pub fn send(images: &[Image], reader: &mut Command) -> Result<()> {
    let dir = tempfile::tempdir()?;
    let mut manifest = Vec::new();
    for image in images {
        let (mut files, mut digests) = (Vec::new(), Vec::new());
        for layer in &image.layers {
            let digest = fs::read_to_string(layer.join("digest"))?;
            let file = format!("{digest}.tar");
            if !dir.path().join(&file).exists() {
                symlink(layer.join("layer.tar"), dir.path().join(&file))?;
            }
            files.push(file);
            digests.push(format!("sha256:{digest}"));
        }
        let config = json!({
            "architecture": if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" },
            "os": "linux",
            "config": image.config,
            "rootfs": {"type": "layers", "diff_ids": digests},
        });
        let draft = dir.path().join("config");
        write(&draft, config.to_string())?;
        let file = format!("{}.json", sha256(&draft)?);
        fs::rename(draft, dir.path().join(&file))?;
        manifest.push(json!({"Config": file, "RepoTags": [image.name], "Layers": files}));
    }
    write(dir.path().join("manifest.json"), Value::from(manifest).to_string())?;
    // Named one by one: some readers do not take `./manifest.json` for `manifest.json`.
    let files = fs::read_dir(&dir)?.map(|entry| Ok(entry?.file_name())).collect::<Result<Vec<_>>>()?;
    pipe(cmd!("tar", "-c", "--dereference", "-C", dir.path()).args(files), reader)
}
