//! Downloads the third-party programs that tests need: the local cluster's (the "kit"), Prometheus and several Pythons.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::Result;

use crate::{
    debian::{Apt, merge_usr},
    shell::{Run, cmd, copy, progress},
    versions::Versions,
    workspace::Workspace,
};

/// Where every node of the local cluster mounts the folder that [`install`] returns.
pub const KIT_DIR: &str = "/var/lib/local-cluster/kit";

const RUNC_PACKAGES: [&str; 2] = ["runc==1.4.1", "libseccomp==2.6.0"];
const CONDA_FILES: [&str; 8] = [
    "bin/kube-apiserver",
    "bin/kube-controller-manager",
    "bin/kube-scheduler",
    "bin/kubelet",
    "bin/kubectl",
    "bin/helm",
    "bin/runc",
    "lib/libseccomp.so.2",
];

/// Fixes containerd at 1.7.24, etcd at 3.5.16 and the network plugins at 1.1.1. Debian withdraws a package when it
/// patches it, so a release is the finest pin that lasts.
const DEBIAN_RELEASE: &str = "trixie";
const DEBIAN_PACKAGES: [&str; 4] = ["containerd", "etcd-server", "containernetworking-plugins", "busybox-static"];
const DEBIAN_FILES: [(&str, &str); 8] = [
    ("usr/bin/containerd", "bin/containerd"),
    ("usr/bin/containerd-shim-runc-v2", "bin/containerd-shim-runc-v2"),
    ("usr/bin/ctr", "bin/ctr"),
    ("usr/bin/etcd", "bin/etcd"),
    ("usr/bin/busybox", "bin/busybox"),
    ("usr/lib/cni/bridge", "cni/bridge"),
    ("usr/lib/cni/host-local", "cni/host-local"),
    ("usr/lib/cni/loopback", "cni/loopback"),
];

const PROMETHEUS: &str = "prometheus==2.34.0";

/// Packages with one program of the same name, for [`program`].
pub const CARGO_DENY: (&str, &str) = ("cargo-deny", "0.19.0");
pub const CRANE: (&str, &str) = ("crane", "0.21.6");

/// Those that spawn safety supports.
pub const ALL_PYTHONS: [&str; 7] = ["3.8", "3.9", "3.10", "3.11", "3.12", "3.13", "3.14"];
pub const TESTED_PYTHONS: [&str; 3] = ["3.8", "3.12", "3.14"];

/// PyPI's PyTorch brings gigabytes of CUDA, and its uWSGI has to be compiled.
const PYTHON_LIBRARIES: [&str; 6] =
    ["python=3.12", "pytorch ==2.13.0 cpu_generic*", "numpy=2.5", "uwsgi=2.0.31", "redis-server=8.8", "pip"];

/// The command that installs the packages given as its arguments into `folder`, to be run from `prefix`.
fn conda_install(workspace: &Workspace, folder: &Path, prefix: &Path) -> Result<Command> {
    Ok(cmd!(workspace.python_tools()?.join("python"), "-c", include_str!("install_conda.py"), folder, prefix))
}

pub fn program(workspace: &Workspace, (name, version): (&str, &str)) -> Result<PathBuf> {
    let folder = workspace.cache.folder(name, version, |folder| {
        progress(format!("Downloading {name}"));
        conda_install(workspace, folder, folder)?.arg(format!("{name}=={version}")).read().map(drop)
    });
    Ok(folder?.join("bin").join(name))
}

pub fn pythons(workspace: &Workspace, versions: &[&str]) -> Result<Vec<PathBuf>> {
    let python = |version| {
        let folder = workspace.cache.folder(&format!("python{version}"), (), |folder| {
            progress(format!("Downloading Python {version}"));
            conda_install(workspace, folder, folder)?.arg(format!("python={version}")).read().map(drop)
        });
        Ok(folder?.join("bin/python"))
    };
    versions.iter().map(python).collect()
}

/// A system root with the oldest glibc that the preload library and the CUDA hook support.
pub fn old_glibc(workspace: &Workspace) -> Result<PathBuf> {
    let package = "sysroot_linux-64=2.17";
    let folder = workspace
        .cache
        .folder("old-glibc", package, |folder| conda_install(workspace, folder, folder)?.arg(package).read().map(drop));
    Ok(folder?.join("x86_64-conda-linux-gnu/sysroot"))
}

/// A Python with a CPU build of PyTorch and the libraries of `spawn-safe/tests/requirements.txt`.
pub fn python_with_libraries(workspace: &Workspace) -> Result<PathBuf> {
    let requirements = workspace.root.join("spawn-safe/tests/requirements.txt");
    let recipe = (PYTHON_LIBRARIES, fs::read(&requirements)?);
    let folder = workspace.cache.folder("python-libraries", recipe, |folder| {
        progress("Downloading PyTorch and the libraries that spawn safety is tested with");
        conda_install(workspace, folder, folder)?.args(PYTHON_LIBRARIES).read()?;
        cmd!(folder.join("bin/python"), "-m", "pip", "install", "--requirement", requirements).read().map(drop)
    });
    Ok(folder?.join("bin/python"))
}

/// A folder for that Python's `PYTHONPATH`, with the packages of `spawn-safe/tests/requirements-no-deps.txt`.
pub fn engines(workspace: &Workspace) -> Result<PathBuf> {
    let requirements = workspace.root.join("spawn-safe/tests/requirements-no-deps.txt");
    let python = python_with_libraries(workspace)?;
    workspace.cache.folder("engines", (&python, fs::read(&requirements)?), |folder| {
        let mut pip = cmd!(python, "-m", "pip", "install", "--requirement", requirements, "--target", folder);
        pip.args(["--no-deps", "--no-compile"]).read().map(drop)
    })
}

/// NVIDIA's MPS programs of the drivers 535 and 550, in a folder for each Debian release that has them.
pub fn old_mps(workspace: &Workspace) -> Result<PathBuf> {
    let releases = ["bookworm", "trixie"];
    workspace.cache.folder("old-mps", releases, |folder| {
        let own = Apt::own_release()?;
        for release in releases {
            if let Some(apt) = own.component(release, "non-free")? {
                fs::create_dir(folder.join(release))?;
                apt.unpack(&["nvidia-cuda-mps"], &folder.join(release))?;
            }
        }
        Ok(())
    })
}

/// The folder with `prometheus` and `promtool`.
pub fn prometheus(workspace: &Workspace) -> Result<PathBuf> {
    workspace.cache.folder("prometheus", PROMETHEUS, |folder| {
        progress("Downloading Prometheus");
        let conda = tempfile::tempdir_in(folder)?;
        conda_install(workspace, conda.path(), folder)?.arg(PROMETHEUS).read()?;
        copy(conda.path().join("bin/prometheus"), folder.join("prometheus"))?;
        // conda-forge has no promtool, and Debian's Prometheus cannot discover pods.
        let debian = tempfile::tempdir_in(folder)?;
        Apt::release(DEBIAN_RELEASE)?.unpack(&["promtool"], debian.path())?;
        copy(debian.path().join("usr/bin/promtool"), folder.join("promtool"))
    })
}

pub fn install(workspace: &Workspace, versions: Versions) -> Result<PathBuf> {
    let (version, helm) = (versions.kubernetes(), format!("kubernetes-helm=={}", versions.helm()));
    let packages = [&helm, RUNC_PACKAGES[0], RUNC_PACKAGES[1]];
    let recipe = (version, packages, CONDA_FILES, DEBIAN_RELEASE, DEBIAN_PACKAGES, DEBIAN_FILES, KIT_DIR);
    workspace.cache.folder("kit", recipe, |kit| {
        progress(format!("Downloading Kubernetes {version}, Helm, containerd and etcd"));
        let conda = tempfile::tempdir_in(kit)?;
        // runc looks for libseccomp under the prefix that it was installed for, which is where nodes mount the kit.
        let kubernetes = ["server", "client"].map(|part| format!("kubernetes-{part}=={version}"));
        conda_install(workspace, conda.path(), Path::new(KIT_DIR))?.args(kubernetes).args(packages).read()?;
        CONDA_FILES.iter().try_for_each(|file| copy(conda.path().join(file), kit.join(file)))?;

        let debian = tempfile::tempdir_in(kit)?;
        merge_usr(debian.path())?;
        Apt::release(DEBIAN_RELEASE)?.unpack(&DEBIAN_PACKAGES, debian.path())?;
        DEBIAN_FILES.iter().try_for_each(|(from, to)| copy(debian.path().join(from), kit.join(to)))
    })
}
