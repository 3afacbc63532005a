//! The process that the user started. It stays in the command's process group, so that a shell's job control acts on
//! both. It passes on the signals that are sent to it alone, and exits as the command does.

use std::{
    env,
    ffi::OsString,
    os::{
        fd::AsRawFd,
        unix::{net::UnixStream, process::ExitStatusExt},
    },
    process::{self, ExitCode, ExitStatus},
    thread,
};

use anyhow::{Context, Result, bail};
use rustix::{
    io::{FdFlags, fcntl_setfd},
    process::{Resource, Rlimit, Signal, getpid, set_child_subreaper, setrlimit},
};
use signal_hook::{iterator::Signals, low_level::emulate_default_handler};

use super::{
    Order, Progress, supervisor,
    witness::{FORWARDED, Witness},
};
use crate::{processes, protocol, settings::RunSettings};

pub fn run(mut settings: RunSettings, command: Vec<OsString>) -> Result<ExitCode> {
    settings.check()?;
    settings.gpu = settings.gpu.or_else(|| env::var("CUDA_VISIBLE_DEVICES").ok());
    let witness = Witness::start()?;
    let (ours, theirs) = UnixStream::pair()?;
    fcntl_setfd(&theirs, FdFlags::empty())?;
    // No signal has a handler yet, so the command inherits those that were ignored, as under `nohup`.
    let mut supervisor = processes::own_program(supervisor::NAME);
    supervisor.arg(theirs.as_raw_fd().to_string()).spawn().context("starting the run's supervisor")?;
    drop(theirs);
    protocol::send(&ours, &Order { settings, command, front_pid: process::id() })?;

    let mut witness = Some(witness);
    for progress in protocol::messages(ours) {
        match progress {
            Progress::Started { pid } => {
                // Not earlier, or a daemon that the supervisor has started would become our child.
                set_child_subreaper(Some(getpid()))?;
                let (mut signals, mut witness) = (Signals::new(FORWARDED)?, witness.take());
                thread::spawn(move || {
                    // A command such as `timeout` leaves the group, and then misses the group's signals too.
                    let is_missed = |signal: &i32| {
                        witness.as_mut().is_none_or(|witness| !witness.also_got(*signal))
                            || !processes::is_in_own_group(pid)
                    };
                    signals.forever().filter(is_missed).filter_map(Signal::from_named_raw).for_each(|signal| {
                        processes::signal(pid, signal);
                    });
                });
            }
            Progress::Exited { status } => return exit_as(ExitStatus::from_raw(status)),
        }
    }
    processes::kill_descendants();
    bail!("the run's supervisor was killed, so its command was killed too")
}

/// A shell stops a script on Ctrl-C only if its child has died of that signal, and not if it exits with 130.
fn exit_as(status: ExitStatus) -> Result<ExitCode> {
    let Some(signal) = status.signal() else { return Ok((status.code().unwrap_or_default() as u8).into()) };
    setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) })?;
    // This returns only for a signal that it does not know, such as a real-time one.
    let _ = emulate_default_handler(signal);
    Ok((128 + signal as u8).into())
}
