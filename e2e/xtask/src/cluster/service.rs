//! Programs that run in the background, each with a log and a record of its process.

use std::{
    fs::{self, File},
    io::Write,
    os::unix::process::CommandExt,
    process::{Command, Stdio},
};

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, kill_process, setsid};

use super::config::SHARED_DIR;
use crate::{
    kit::KIT_DIR,
    shell::{wait_for, write},
};

pub fn log_file(name: &str) -> String {
    format!("/var/log/{name}.log")
}

fn pid_file(name: &str) -> String {
    format!("/var/lib/node/{name}.pid")
}

/// Starts `command` unless it runs already, in the cgroup that `entry` opens, if any.
pub fn start(name: &str, command: &mut Command, mut entry: Option<File>) -> Result<()> {
    if running(name).is_some() {
        return Ok(());
    }
    let log = File::options().create(true).append(true).open(log_file(name))?;
    command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log).current_dir("/").env_clear();
    // Go's collector takes less of a small machine's CPU when it may let the heap grow.
    command.env("GOGC", "300").env("PATH", format!("{SHARED_DIR}/runtime:{KIT_DIR}/bin:/usr/sbin:/usr/bin:/sbin:/bin"));
    // SAFETY: the closure only makes system calls.
    unsafe {
        command.pre_exec(move || {
            // Out of reach of the terminal's Ctrl-C, which is for the user's command.
            setsid()?;
            entry.as_mut().map_or(Ok(()), |entry| entry.write_all(b"0"))
        });
    }
    write(pid_file(name), command.spawn().with_context(|| format!("cannot start {name}"))?.id().to_string())
}

pub fn stop(name: &str) -> Result<()> {
    if let Some(pid) = running(name) {
        kill_process(pid, Signal::TERM)?;
    }
    wait_for(&format!("{name} to stop"), || running(name).is_none().then_some(()).context("it still runs"))?;
    remove_pid_file(name);
    Ok(())
}

pub fn remove_pid_file(name: &str) {
    fs::remove_file(pid_file(name)).ok();
}

fn running(name: &str) -> Option<Pid> {
    let pid = fs::read_to_string(pid_file(name)).ok()?;
    // A process that has ended, but has not been reaped, has no program.
    fs::read_link(format!("/proc/{pid}/exe")).ok()?;
    Pid::from_raw(pid.parse().ok()?)
}

/// Waits until `ready` succeeds, but no longer than the service lives.
pub fn wait_until(name: &str, mut ready: impl FnMut() -> Result<()>) -> Result<()> {
    let alive = wait_for(name, || if running(name).is_some() { ready().map(|()| true) } else { Ok(false) })?;
    ensure!(alive, "{name} has ended:\n{}", tail(&log_file(name), 20));
    Ok(())
}

pub fn tail(file: &str, lines: usize) -> String {
    let text = String::from_utf8_lossy(&fs::read(file).unwrap_or_default()).into_owned();
    let all: Vec<_> = text.lines().collect();
    all[all.len().saturating_sub(lines)..].join("\n")
}
