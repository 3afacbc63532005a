//! A node's cgroups, on cgroup v1 and v2. They lie below the caller's, so the caller's limits still hold.

use std::{
    fs::{self, File},
    os::unix::net::UnixListener,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, kill_process};

use super::mounts::{bind, mount, replace, tmpfs};
use crate::shell::{cmd, wait_for, write};

const ROOT: &str = "/sys/fs/cgroup";
const PREFIX: &str = "gpushare-node-";

fn unified() -> bool {
    Path::new(ROOT).join("cgroup.controllers").exists()
}

/// Whether pods can be given CPU and memory limits. Under cgroup v2 the caller's cgroup may hand down no controllers.
pub fn can_limit() -> bool {
    fs::read_to_string(format!("{ROOT}/cgroup.controllers"))
        .map_or(true, |names| names.split_whitespace().any(|name| name == "cpu"))
}

/// The hierarchies in use, as their controllers (none for v2) and our own path in them.
fn hierarchies() -> Result<Vec<(String, String)>> {
    let lines = fs::read_to_string("/proc/self/cgroup")?;
    let all = lines.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'));
    Ok(all.filter(|(controllers, _)| controllers.is_empty() == unified()).map(|(a, b)| (a.into(), b.into())).collect())
}

fn mount_point(controllers: &str) -> PathBuf {
    Path::new(ROOT).join(controllers.trim_start_matches("name="))
}

/// One cgroup in every hierarchy, removed when this is dropped.
pub struct Group {
    dirs: Vec<PathBuf>,
    /// A lock on each tells other runs that it is in use.
    locks: Vec<File>,
}

impl Group {
    pub fn for_node(node: u8) -> Result<Self> {
        let mut group = Self { dirs: Vec::new(), locks: Vec::new() };
        let name = format!("{PREFIX}{}", &fs::read_to_string("/proc/sys/kernel/random/uuid")?[..8]);
        for (controllers, own) in hierarchies()? {
            // An added node lies beside the first one's pods, wherever its caller is.
            let parent = mount_point(&controllers).join(if node == 1 { own.trim_start_matches('/') } else { "" });
            let dir = parent.join(&name);
            remove_abandoned(&parent)?;
            fs::create_dir(&dir).with_context(|| format!("cannot make the cgroup {}", dir.display()))?;
            group.dirs.push(dir.clone());
            let lock = File::open(&dir)?;
            lock.lock()?;
            group.locks.push(lock);
            if controllers.split(',').any(|controller| controller == "cpuset") {
                for file in ["cpuset.cpus", "cpuset.mems"] {
                    write(dir.join(file), fs::read(parent.join(file))?)?;
                }
            }
        }
        Ok(group)
    }

    /// A process joins the group by writing `0` to each of these.
    pub fn entries(&self) -> Result<Vec<File>> {
        self.dirs.iter().map(|dir| entry(dir)).collect()
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        for dir in &self.dirs {
            if let Err(error) = wait_for("the node's processes to end", || remove(dir)) {
                eprintln!("warning: {} is left: {error:#}", dir.display());
            }
        }
    }
}

fn entry(dir: &Path) -> Result<File> {
    fs::create_dir_all(dir)?;
    Ok(File::options().write(true).open(dir.join("cgroup.procs"))?)
}

/// A run that was killed outright leaves its empty cgroups.
fn remove_abandoned(parent: &Path) -> Result<()> {
    for dir in children(parent)? {
        let ours = dir.file_name().is_some_and(|name| name.to_string_lossy().starts_with(PREFIX));
        // A new one may be about to be locked.
        let old = dir
            .metadata()
            .and_then(|about| about.modified())
            .is_ok_and(|made| made.elapsed().is_ok_and(|age| age.as_secs() > 60));
        if ours && old && File::open(&dir).is_ok_and(|dir| dir.try_lock().is_ok()) {
            remove(&dir).ok();
        }
    }
    Ok(())
}

fn children(dir: &Path) -> Result<Vec<PathBuf>> {
    Ok(fs::read_dir(dir)?
        .flatten()
        .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()))
        .map(|entry| entry.path())
        .collect())
}

fn remove(dir: &Path) -> Result<()> {
    children(dir)?.iter().try_for_each(|child| remove(child))?;
    Ok(fs::remove_dir(dir)?)
}

/// Inside a new node: shows the node's own cgroups as the root.
pub fn mount_own() -> Result<()> {
    if !unified() {
        let hierarchies = hierarchies()?;
        replace(ROOT, || tmpfs(ROOT))?;
        for (controllers, _) in hierarchies {
            let options =
                if controllers.starts_with("name=") { format!("none,{controllers}") } else { controllers.clone() };
            mount("cgroup", mount_point(&controllers), &options)?;
        }
        return Ok(());
    }
    replace(ROOT, || mount("cgroup2", ROOT, ""))?;
    // Only a cgroup with no process of its own can hand its controllers down.
    for pid in fs::read_to_string(format!("{ROOT}/cgroup.procs"))?.lines() {
        write(format!("{ROOT}/init/cgroup.procs"), pid)?;
    }
    for controller in fs::read_to_string(format!("{ROOT}/cgroup.controllers"))?.split_whitespace() {
        write(format!("{ROOT}/cgroup.subtree_control"), format!("+{controller}"))?;
    }
    Ok(())
}

/// With no controllers, a kubelet can make its cgroups but not take over those of the kubelet before it: it fails to
/// set their CPU weight. It makes them anew, harmlessly, if it cannot read their lists of controllers.
pub fn prepare_for_kubelet() -> Result<()> {
    for class in ["besteffort", "burstable"] {
        let list = Path::new(ROOT).join("kubepods").join(class).join("cgroup.controllers");
        if !can_limit() && list.is_file() {
            // Not even root can open a socket.
            let socket = format!("/var/lib/node/unreadable-{class}");
            UnixListener::bind(&socket)?;
            bind(socket, list)?;
        }
    }
    Ok(())
}

/// A service that gives BestEffort pods the CPU weight of 100m, again whenever the kubelet has reset it. On a small
/// machine the chart's unoptimised programs would leave them a hundredth of the node, and tests would crawl.
pub fn best_effort_weight_service() -> Command {
    let (file, weight) = if unified() { ("cpu.weight", "10") } else { ("cpu.shares", "100") };
    let file = mount_point(if unified() { "" } else { "cpu" }).join("kubepods/besteffort").join(file);
    cmd!("sh", "-c", "while sleep 0.3; do echo $1 >$0; done 2>/dev/null", file, weight)
}

/// The hierarchy in which we tell the node's own processes from the control plane's and the user's.
fn tracking() -> PathBuf {
    mount_point(if unified() { "" } else { "freezer" })
}

/// A process that writes `0` here ends when the node is switched off, and so do its children.
pub fn system_entry() -> Result<File> {
    entry(&tracking().join("system"))
}

/// Kills the node's services and every container. Pods' cgroups go too, as in a real reboot: the next kubelet would
/// spend seconds on each.
pub fn kill_node() -> Result<()> {
    wait_for("the node's processes to end", || {
        let found = kill_all(&tracking().join("system"))? + kill_all(&tracking().join("kubepods"))?;
        ensure!(found == 0, "{found} are left");
        let pods = hierarchies()?.into_iter().map(|(controllers, _)| mount_point(&controllers).join("kubepods"));
        pods.filter(|dir| dir.exists()).try_for_each(|dir| remove(&dir))
    })
}

fn kill_all(dir: &Path) -> Result<usize> {
    let Ok(listed) = fs::read_to_string(dir.join("cgroup.procs")) else { return Ok(0) };
    for pid in listed.lines().filter_map(|pid| Pid::from_raw(pid.parse().ok()?)) {
        kill_process(pid, Signal::KILL).ok();
    }
    Ok(listed.lines().count() + children(dir)?.iter().map(|child| kill_all(child)).sum::<Result<usize>>()?)
}
