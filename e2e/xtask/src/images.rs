//! What each image holds: ours, and those that the local cluster needs beside it.

use std::{
    fs::{self, Permissions},
    hash::Hash,
    os::unix::fs::{PermissionsExt, symlink},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use serde_json::json;

use crate::{
    archive::{Image, write_layer},
    debian::{Apt, PACKAGE_RECORDS, merge_usr},
    shell::{Run, cmd, copy, progress, write},
    spawn_safe,
    workspace::Workspace,
};

pub const PAUSE: &str = "local.test/pause:latest";
pub const WORKLOAD: &str = "local.test/workload:latest";

pub const PROGRAMS: [&str; 4] = ["gpushare-operator", "gpushare-plugin", "gpushare-keeper", "gpushare-sidecar"];
const PATH: &str = "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// What our programs, NVIDIA's libraries and its MPS programs link against, and a shell.
const BASE_PACKAGES: [&str; 3] = ["libgcc-s1", "libstdc++6", "busybox-static"];
const BASE_FILES: [(&str, &str); 3] = [
    ("etc/passwd", "root:x:0:0:root:/root:/bin/sh\nnonroot:x:65532:65532:nonroot:/tmp:/bin/sh\n"),
    ("etc/group", "root:x:0:\nnonroot:x:65532:\n"),
    ("etc/nsswitch.conf", "passwd: files\ngroup: files\nhosts: files dns\n"),
];
/// Python depends on these only to install itself.
const INSTALLERS: [&str; 5] = ["dpkg", "tar", "tzdata", "debconf", "perl-base"];

fn cached_layer(
    workspace: &Workspace,
    name: &str,
    recipe: impl Hash,
    fill: impl FnOnce(&Path) -> Result<()>,
) -> Result<PathBuf> {
    workspace.cache.folder(name, recipe, |layer| {
        let tree = tempfile::tempdir_in(layer)?;
        fill(tree.path())?;
        write_layer(tree.path(), layer)
    })
}

pub fn base_layer(workspace: &Workspace) -> Result<PathBuf> {
    cached_layer(workspace, "base-layer", (BASE_PACKAGES, BASE_FILES, PACKAGE_RECORDS), |tree| {
        progress("Making the base image");
        merge_usr(tree)?;
        let apt = Apt::own_release()?;
        let packages = apt.with_dependencies(&BASE_PACKAGES)?;
        apt.unpack(&packages.iter().map(String::as_str).collect::<Vec<_>>(), tree)?;
        // Of the packages' documents, their licences stay.
        cmd!("find", "usr/share", "-type", "f", "!", "-name", "copyright", "-delete").current_dir(tree).read()?;
        cmd!("sh", "-c", "rm -r usr/lib/*/gconv").current_dir(tree).read()?;
        copy("/usr/share/common-licenses", tree.join("usr/share/common-licenses"))?;
        copy("/etc/os-release", tree.join("etc/os-release"))?;
        let tools = cmd!(tree.join("bin/busybox"), "--list").read()?;
        for tool in tools.lines().filter(|tool| *tool != "busybox") {
            symlink("busybox", tree.join("bin").join(tool))?;
        }
        BASE_FILES.iter().try_for_each(|(file, text)| write(tree.join(file), text))?;
        ["tmp", "run", "root", "var/log"].iter().try_for_each(|dir| fs::create_dir_all(tree.join(dir)))?;
        Ok(fs::set_permissions(tree.join("tmp"), Permissions::from_mode(0o1777))?)
    })
}

pub fn python_layer(workspace: &Workspace) -> Result<PathBuf> {
    cached_layer(workspace, "python-layer", (BASE_PACKAGES, INSTALLERS), |tree| {
        progress("Making the workload image");
        merge_usr(tree)?;
        let apt = Apt::own_release()?;
        let (base, python) = (apt.with_dependencies(&BASE_PACKAGES)?, apt.with_dependencies(&["python3"])?);
        let wanted = |name: &&String| !base.contains(name) && !INSTALLERS.contains(&name.as_str());
        apt.unpack(&python.iter().filter(wanted).map(String::as_str).collect::<Vec<_>>(), tree)?;
        cmd!("sh", "-c", "rm -rf usr/share/doc usr/share/man usr/share/locale usr/lib/python3*/test")
            .current_dir(tree)
            .read()?;
        // Pods cannot write bytecode, and would compile the standard library at every start.
        cmd!(tree.join("usr/bin/python3"), "-I", "-m", "compileall", "-q", "--invalidation-mode=unchecked-hash")
            .args(["-d", "/usr/lib"])
            .arg(tree.join("usr/lib"))
            .read()
            .map(drop)
    })
}

/// The image that the chart installs. Its top layer is written into the folder `layer`.
pub fn product(workspace: &Workspace, name: String, programs: &Path, release: bool, layer: &Path) -> Result<Image> {
    let tree = tempfile::tempdir_in(layer)?;
    let usr = tree.path().join("usr");
    PROGRAMS.iter().try_for_each(|name| copy(programs.join(name), usr.join("bin").join(name)))?;
    spawn_safe::lay_out(workspace, programs, release, &usr.join("share/gpushare/spawn-safe"))?;
    copy(workspace.source("LICENSE"), usr.join("share/doc/gpushare/LICENSE"))?;
    write_layer(tree.path(), layer)?;
    let labels = json!({
        "org.opencontainers.image.title": "gpushare",
        "org.opencontainers.image.description": "Lets many Kubernetes pods use one NVIDIA GPU at the same time",
        "org.opencontainers.image.version": env!("CARGO_PKG_VERSION"),
        "org.opencontainers.image.licenses": env!("CARGO_PKG_LICENSE"),
    });
    let config = json!({"User": "65532", "Env": [PATH], "Labels": labels});
    Ok(Image { name, layers: vec![base_layer(workspace)?, layer.to_owned()], config })
}

/// The pause and workload images, and a kube-scheduler image called `scheduler`.
pub fn support_images(workspace: &Workspace, kit: &Path, scheduler: String) -> Result<Vec<Image>> {
    let base = base_layer(workspace)?;
    let scheduler_layer = cached_layer(workspace, "scheduler-layer", kit.file_name(), |tree| {
        copy(kit.join("bin/kube-scheduler"), tree.join("usr/local/bin/kube-scheduler"))
    })?;
    let programs = workspace.root.join("e2e/programs");
    let sources = cmd!("sh", "-c", "tail -n +1 *.py").current_dir(&programs).read()?;
    let programs_layer =
        cached_layer(workspace, "programs-layer", sources, |tree| copy(&programs, tree.join("programs")))?;
    Ok(vec![
        Image { name: PAUSE.into(), layers: vec![base.clone()], config: json!({"Cmd": ["/bin/sleep", "inf"]}) },
        Image {
            name: WORKLOAD.into(),
            layers: vec![base.clone(), python_layer(workspace)?, programs_layer],
            config: json!({"Cmd": ["sleep", "inf"], "Env": [PATH, "LD_LIBRARY_PATH=/usr/local/nvidia/lib64", "LANG=C.UTF-8"]}),
        },
        Image { name: scheduler, layers: vec![base, scheduler_layer], config: json!({"Env": [PATH]}) },
    ])
}

/// The images that the chart names with its default values.
pub struct Names {
    pub product: String,
    pub scheduler: String,
}

pub fn names(workspace: &Workspace, kit: &Path, kubernetes: &str) -> Result<Names> {
    let chart = workspace.source("charts/gpushare");
    let rendered = cmd!(kit.join("bin/helm"), "template", chart, "--kube-version", kubernetes).read()?;
    let images = || rendered.lines().filter_map(|line| line.trim_start_matches([' ', '-']).strip_prefix("image: "));
    let find = |scheduler| {
        Some(images().find(|image| image.contains("kube-scheduler") == scheduler)?.trim_matches('"').into())
    };
    Ok(Names {
        product: find(false).context("the chart names no image of ours")?,
        scheduler: find(true).context("the chart names no scheduler image")?,
    })
}
