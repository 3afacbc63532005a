//! Packs all that `xtask gpu` needs beside a checkout, in parts that are small enough to send one at a time.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};

use crate::{
    artifacts::Artifacts,
    images,
    release::wheel,
    shell::{Run, cmd, copy, pipe, progress, write},
    spawn_safe,
    workspace::Workspace,
};

const PART_BYTES: u64 = 55 << 20;
/// Kubernetes' programs have much in common, which only a dictionary that spans several of them can find.
const KIT_COMPRESSION: [&str; 3] = ["--threads=1", "--x86", "--lzma2=preset=3,dict=384MiB"];
const SOURCES: [&str; 2] = ["charts/gpushare", "LICENSE"];

pub fn pack(workspace: &Workspace, release: bool, into: &Path) -> Result<()> {
    let (artifacts, _temp_dir) = Artifacts::prepare(workspace, release)?;
    let mut pieces = kit_pieces(workspace, &artifacts.kit)?;
    let names: Vec<_> = pieces.iter().filter_map(|piece| piece.file_name()?.to_str()).collect();
    let script = include_str!("unpack.sh").replace("KIT_PIECES", &names.join(" "));

    progress("Packing the programs");
    let scratch = tempfile::tempdir()?;
    let (tree, archive) = (scratch.path().join("tree"), scratch.path().join("programs.tar.xz"));
    copy(&artifacts.programs, tree.join("programs"))?;
    fs::rename(tree.join("programs/xtask"), tree.join("xtask"))?;
    fs::remove_file(tree.join("programs/crdgen"))?;
    wheel::write_into(workspace, &artifacts.programs, &tree)?;
    SOURCES.iter().try_for_each(|source| copy(workspace.source(source), tree.join(source)))?;
    spawn_safe::package(workspace, release, &tree.join(spawn_safe::PACKAGE))?;
    let mut compress = cmd!("sh", "-c", "xz --threads=0 --x86 --lzma2=preset=1 >\"$0\"", archive);
    pipe(&mut cmd!("tar", "-c", "-C", tree, "."), &mut compress)?;
    ensure!(fs::metadata(&archive)?.len() <= PART_BYTES, "the programs outgrow one part: pack with --release");
    pieces.push(archive);

    for (index, piece) in pieces.iter().enumerate() {
        let folder =
            into.join(if index + 1 == pieces.len() { "programs".into() } else { format!("kit-{}", index + 1) });
        cmd!("sh", "-c", "rm -f \"$0\"/*.xz*", folder).read()?;
        copy(piece, folder.join(piece.file_name().context("no name")?))?;
        write(folder.join("unpack"), &script)?;
        println!("{}\t{} MiB", folder.display(), fs::metadata(piece)?.len().div_ceil(1 << 20));
    }
    Ok(())
}

/// The files that change only with a pinned version, as pieces of one archive.
fn kit_pieces(workspace: &Workspace, kit: &Path) -> Result<Vec<PathBuf>> {
    let folders = [kit.to_owned(), images::base_layer(workspace)?, images::python_layer(workspace)?];
    let names = folders.each_ref().map(|folder| folder.file_name().unwrap_or_default());
    let packed = workspace.cache.folder("packed-kit", (names, KIT_COMPRESSION, PART_BYTES), |packed| {
        progress("Compressing the cluster's programs, once; this takes minutes");
        let prefix = packed.with_added_extension("tar.xz.").file_name().context("no name")?.to_owned();
        let mut compress =
            cmd!("bash", "-o", "pipefail", "-c", format!("xz \"$@\" | split -d -b {PART_BYTES} - \"$0\""), prefix);
        let mut tar = cmd!("tar", "-c", "--sort=name", "-C", workspace.cache.0);
        pipe(tar.args(names), compress.args(KIT_COMPRESSION).current_dir(packed))
    })?;
    let mut pieces = fs::read_dir(packed)?.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    pieces.retain(|piece| !piece.ends_with(".done"));
    pieces.sort();
    Ok(pieces)
}
