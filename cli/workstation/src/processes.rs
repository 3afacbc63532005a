//! Finds and kills processes through `/proc`, and starts this program's own helpers.

use std::{
    ffi::CStr,
    fs, iter,
    os::{
        fd::{FromRawFd, OwnedFd, RawFd},
        unix::process::CommandExt,
    },
    process::{self, Command},
    thread,
    time::{Duration, Instant},
};

use procfs::process::{Process, Stat};
use rustix::process::{Pid, Signal, getpgid, getpgrp, kill_process};

/// A process can take a while to die in the driver. After this long it is left to do so.
const KILL_TIMEOUT: Duration = Duration::from_secs(10);
/// PIDs can be reused while a chain of parents is read, which could make it a circle.
const MAX_DEPTH: usize = 4096;

pub fn all() -> impl Iterator<Item = u32> {
    fs::read_dir("/proc").into_iter().flatten().filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
}

fn stat(pid: u32) -> Option<Stat> {
    Process::new(pid.cast_signed()).ok()?.stat().ok()
}

/// The parent first.
pub fn ancestors(pid: u32) -> impl Iterator<Item = u32> {
    iter::successors(Some(pid), |pid| Some(stat(*pid)?.ppid.cast_unsigned())).skip(1).take(MAX_DEPTH)
}

/// Whether it is one of NVIDIA's MPS programs, with a variable that begins like `marker`.
pub fn is_mps(pid: u32, marker: &str) -> bool {
    let read = |file| fs::read(format!("/proc/{pid}/{file}")).unwrap_or_default();
    read("comm").starts_with(b"nvidia-cuda-mps")
        && read("environ").split(|byte| *byte == 0).any(|variable| variable.starts_with(marker.as_bytes()))
}

pub fn signal(pid: u32, signal: Signal) {
    if let Some(pid) = Pid::from_raw(pid.cast_signed()) {
        // This fails if the process has exited.
        let _ = kill_process(pid, signal);
    }
}

/// Kills what `find` returns until that is nothing, since a process may fork as it is found.
pub fn kill_all(find: impl Fn() -> Vec<u32>) {
    let began = Instant::now();
    while let found @ [_, ..] = &find()[..]
        && began.elapsed() < KILL_TIMEOUT
    {
        found.iter().for_each(|pid| signal(*pid, Signal::KILL));
        thread::sleep(Duration::from_millis(10));
    }
}

/// Only a subreaper finds those whose parents have exited.
pub fn kill_descendants() {
    // A process whose main thread has exited is shown as a zombie, although its other threads run.
    let is_alive = |pid: &u32| stat(*pid).is_some_and(|stat| stat.state != 'Z' || stat.num_threads > 1);
    kill_all(|| all().filter(|pid| ancestors(*pid).any(|above| above == process::id())).filter(is_alive).collect());
}

/// This program again, even if an upgrade has replaced its file.
pub fn own_program(argument: &str) -> Command {
    let mut command = Command::new("/proc/self/exe");
    command.arg0("gpushare").arg(argument);
    command
}

/// Whether the process is in this one's process group.
pub fn is_in_own_group(pid: u32) -> bool {
    getpgid(Pid::from_raw(pid.cast_signed())) == Ok(getpgrp())
}

/// Names this process for `ps`, so that `killall gpushare` reaches only what the user started.
pub fn set_name(name: &CStr) {
    // It cannot fail with a valid name.
    let _ = rustix::thread::set_name(name);
}

/// The descriptors beyond the standard three that this process was started with. Call it before anything is opened.
#[allow(unsafe_code)]
pub fn inherited_descriptors() -> Vec<OwnedFd> {
    let listed = fs::read_dir("/proc/self/fd").into_iter().flatten();
    let numbers: Vec<RawFd> = listed.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok()).collect();
    // The listing had a descriptor of its own, which is closed by now.
    let open = numbers.into_iter().filter(|fd| *fd > 2 && fs::read_link(format!("/proc/self/fd/{fd}")).is_ok());
    // SAFETY: each is open, and nothing in this process owns it yet.
    open.map(|fd| unsafe { OwnedFd::from_raw_fd(fd) }).collect()
}
