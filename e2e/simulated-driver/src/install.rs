//! Lays out a driver's folder and makes the device nodes.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rustix::fs::{CWD, FileType, Mode, makedev, mknodat};

use crate::cards::{CardSpec, DRIVER_VERSION};
use crate::devices;

const CARDS_FILE: &str = "cards.json";
const PROGRAMS: [&str; 3] = ["nvidia-cuda-mps-control", "nvidia-cuda-mps-server", "simulated-gpu"];
/// Cargo's name for each library, and NVIDIA's.
const LIBRARIES: [(&str, &str); 2] = [("libcuda.so", "libcuda.so"), ("libnvidia_ml.so", "libnvidia-ml.so")];
const DEVTMPFS: &str = " - devtmpfs ";

/// Installs the files beside this program in `driver`. Running it again, as after a reboot, does no harm.
pub fn install(driver: &Path, cards: &[CardSpec]) -> Result<()> {
    ensure!(
        !dev_is_the_machines()?,
        "/dev is the machine's own; give this process a private one, as e2e/simulated-driver/with-gpus does"
    );
    let program = std::env::current_exe()?;
    let built = program.parent().context("this program lies in no folder")?;
    let (bin, lib) = (driver.join("bin"), driver.join("lib64"));
    for folder in [&bin, &lib] {
        fs::create_dir_all(folder).with_context(|| format!("creating {}", folder.display()))?;
    }
    for name in PROGRAMS {
        copy(&built.join(name), &bin.join(name))?;
    }
    for (source, name) in LIBRARIES {
        let (file, soname) = (format!("{name}.{DRIVER_VERSION}"), format!("{name}.1"));
        copy(&built.join(source), &lib.join(&file))?;
        symlink(&file, cleared(&lib.join(&soname)))?;
        symlink(&soname, cleared(&lib.join(name)))?;
    }
    fs::write(driver.join(CARDS_FILE), serde_json::to_vec(cards)?)?;

    let shared = [devices::CONTROL_NODE, devices::UVM_NODE, devices::UVM_TOOLS_NODE].map(PathBuf::from);
    for node in cards.iter().map(devices::node).chain(shared) {
        make_node(&node).with_context(|| format!("making {}", node.display()))?;
    }
    Ok(())
}

pub fn installed_cards(driver: &Path) -> Result<Vec<CardSpec>> {
    let text = fs::read(driver.join(CARDS_FILE))
        .with_context(|| format!("{} holds no driver; run `simulated-gpu install` first", driver.display()))?;
    Ok(serde_json::from_slice(&text)?)
}

fn dev_is_the_machines() -> Result<bool> {
    let device = fs::metadata("/dev")?.dev();
    let number = format!("{}:{}", rustix::fs::major(device), rustix::fs::minor(device));
    let mounts = fs::read_to_string("/proc/self/mountinfo")?;
    Ok(mounts.lines().any(|mount| mount.split(' ').nth(2) == Some(&number) && mount.contains(DEVTMPFS)))
}

fn cleared(path: &Path) -> &Path {
    let _ = fs::remove_file(path);
    path
}

fn copy(from: &Path, to: &Path) -> Result<()> {
    ensure!(from.exists(), "{} is missing; run the copy that `cargo build --workspace` makes", from.display());
    ensure!(to.canonicalize().ok().as_deref() != Some(from), "run the copy that cargo built, not the installed one");
    fs::copy(from, cleared(to)).with_context(|| format!("copying {} to {}", from.display(), to.display()))?;
    Ok(())
}

/// Each node is the null device, which container runtimes pass on like any other and which anyone can open.
fn make_node(node: &Path) -> Result<()> {
    mknodat(CWD, cleared(node), FileType::CharacterDevice, Mode::empty(), makedev(1, 3))?;
    Ok(fs::set_permissions(node, Permissions::from_mode(0o666))?)
}
