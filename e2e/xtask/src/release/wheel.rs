//! The program `gpushare` as a Python wheel, which pip installs as a script. It has no Python module.

use std::{fs, path::Path};

use anyhow::{Context, Result};

use super::{NOTICES, VERSION, crates};
use crate::{
    shell::{Run, cmd, copy, write},
    spawn_safe,
    workspace::Workspace,
};

pub const PROGRAM: &str = "gpushare";
const SUMMARY: &str = "Runs programs on one NVIDIA GPU at the same time, each within its share";

pub fn write_into(workspace: &Workspace, programs: &Path, folder: &Path) -> Result<()> {
    let tree = tempfile::tempdir()?;
    let [data, info] = ["data", "dist-info"].map(|kind| tree.path().join(format!("{PROGRAM}-{VERSION}.{kind}")));
    let program = data.join("scripts").join(PROGRAM);
    copy(programs.join(PROGRAM), &program)?;
    let glibc = newest_glibc(&fs::read(&program)?).context("the program names no version of glibc")?;

    let all = crates::Crates::read(workspace)?;
    let linked = all.linked_into(&[&[PROGRAM][..], &spawn_safe::TARGETS].concat())?;
    write(info.join("licenses").join(NOTICES), crates::notices(&linked)?)?;
    copy(workspace.source("LICENSE"), info.join("licenses/LICENSE"))?;
    let about = format!("Name: {PROGRAM}\nVersion: {VERSION}\nSummary: {SUMMARY}\nLicense-Expression: Apache-2.0");
    write(
        info.join("METADATA"),
        format!("Metadata-Version: 2.4\n{about}\nLicense-File: LICENSE\nLicense-File: {NOTICES}\n"),
    )?;
    let tag = format!("py3-none-manylinux_2_{glibc}_x86_64");
    write(info.join("WHEEL"), format!("Wheel-Version: 1.0\nGenerator: xtask\nRoot-Is-Purelib: false\nTag: {tag}\n"))?;
    let python = workspace.python_tools()?.join("python");
    cmd!(python, "-m", "wheel", "pack", tree.path(), "--dest-dir", folder).read().map(drop)
}

/// The highest N of the symbol versions `GLIBC_2.N` that a program needs.
fn newest_glibc(program: &[u8]) -> Option<u32> {
    let minors = program.split(|byte| *byte == 0).filter_map(|string| string.strip_prefix(b"GLIBC_2."));
    minors.filter_map(|minor| str::from_utf8(minor).ok()?.split('.').next()?.parse().ok()).max()
}
