//! Gives a node namespaces and cgroups of its own, and removes them when it stops.

use std::{
    fs::File,
    io::{self, Write},
    os::unix::{
        fs::symlink,
        process::{CommandExt, ExitStatusExt},
    },
    process::{self, Child, Command, ExitStatus, Stdio},
    thread,
    time::Duration,
};

use anyhow::{Context, Result};
use rustix::process::{Pid, Signal, WaitOptions, kill_process, set_parent_process_death_signal, wait};
use signal_hook::{
    consts::{SIGCHLD, SIGHUP, SIGINT, SIGTERM},
    iterator::Signals,
};

use super::{
    cgroups::Group,
    config::{CONTROL, NodeConfig, SHARED_DIR},
};
use crate::shell::{interrupt, join};

/// How long the command may take to exit after a signal.
const GRACE_PERIOD: Duration = Duration::from_secs(5);

pub fn run(config: &NodeConfig, output: Option<File>) -> Result<u8> {
    let signals = Signals::new([SIGINT, SIGTERM, SIGHUP, SIGCHLD])?;
    let group = Group::for_node(config.node)?;
    let mut init = itself("init", config)?;
    if let Some(output) = output {
        init.stdin(Stdio::null()).stdout(output.try_clone()?).stderr(output);
    }
    let mut entries = group.entries()?;
    // SAFETY: the closure only makes system calls.
    unsafe {
        init.pre_exec(move || {
            set_parent_process_death_signal(Some(Signal::KILL))?;
            entries.iter_mut().try_for_each(|entry| entry.write_all(b"0"))?;
            unshare(
                libc::CLONE_NEWNS
                    | libc::CLONE_NEWNET
                    | libc::CLONE_NEWIPC
                    | libc::CLONE_NEWUTS
                    | libc::CLONE_NEWCGROUP,
            )
        });
    }
    // A new PID namespace takes in every later child of the thread that asked for it, so that thread is a spare one.
    thread::scope(|scope| {
        join(scope.spawn(|| {
            let init = unshare(libc::CLONE_NEWPID).and_then(|()| init.spawn());
            let init = init.context("cannot make the cluster's namespaces; a container must be privileged")?;
            if config.node > 1 {
                symlink(init.id().to_string(), init_file(&config.node_name()))?;
            }
            pass_signals(init, signals)
        }))
    })
}

/// A link whose text is the PID of an added node's first process. Unlike a file, it is never seen half written.
fn init_file(node: &str) -> String {
    format!("{SHARED_DIR}/{node}.init")
}

/// The first process of an added node, as the first node sees it.
pub fn added_node(node: &str) -> Result<String> {
    let pid = std::fs::read_link(init_file(node)).with_context(|| format!("no node {node} was added"))?;
    Ok(pid.display().to_string())
}

fn pass_signals(mut init: Child, mut signals: Signals) -> Result<u8> {
    loop {
        if let Some(status) = init.try_wait()? {
            return Ok(exit_code(status));
        }
        for signal in signals.wait().filter(|signal| *signal != SIGCHLD) {
            interrupt();
            // Until init has set its handlers it would ignore the signal, and it has nothing to shut down yet, so it is killed.
            let status = std::fs::read_to_string(format!("/proc/{}/status", init.id()))?;
            let caught =
                status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("SigCgt:")?.trim(), 16).ok());
            let handled = caught.is_some_and(|mask| mask >> (signal - 1) & 1 == 1);
            kill_process(
                Pid::from_child(&init),
                Signal::from_named_raw(signal).filter(|_| handled).unwrap_or(Signal::KILL),
            )?;
        }
    }
}

/// The first process of a node: reaps orphans until the process that boots the node has ended.
pub fn init(config: &NodeConfig) -> Result<u8> {
    let mut signals = Signals::new([SIGINT, SIGTERM, SIGHUP])?;
    let boot = Pid::from_raw(itself("boot", config)?.spawn()?.id().cast_signed()).context("no process ID")?;
    thread::spawn(move || {
        if let Some(signal) = signals.forever().next().and_then(Signal::from_named_raw) {
            kill_process(boot, signal).ok();
            thread::sleep(GRACE_PERIOD);
            process::exit(128 + signal.as_raw());
        }
    });
    loop {
        match wait(WaitOptions::empty()) {
            Ok(Some((pid, status))) if pid == boot => return Ok(exit_code(ExitStatus::from_raw(status.as_raw()))),
            Ok(_) | Err(rustix::io::Errno::INTR) => {}
            Err(error) => return Err(error.into()),
        }
    }
}

fn itself(step: &str, config: &NodeConfig) -> Result<Command> {
    // By this name the program can be run even after a build has replaced its file.
    let mut command = Command::new("/proc/self/exe");
    command.arg0(CONTROL).arg(step).arg(serde_json::to_string(config)?);
    Ok(command)
}

fn unshare(flags: i32) -> io::Result<()> {
    // SAFETY: no flag that we pass takes descriptors or memory away from other threads.
    if unsafe { libc::unshare(flags) } == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// As a shell reports it.
fn exit_code(status: ExitStatus) -> u8 {
    status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8
}
