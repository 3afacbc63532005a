//! Tells a signal that was sent to the whole process group, as by a terminal, from one that was sent to the front alone.
//!
//! The command has got the first kind already, and many programs take a second SIGINT or SIGTERM as an order to skip
//! their clean-up. A signal does not say to whom it was sent. So the front keeps an idle process in the group, and asks
//! whether that has got it too.

use std::{
    collections::BTreeSet,
    io::{self, Read, Write},
    os::{fd::OwnedFd, unix::net::UnixStream},
    process::{ExitCode, Stdio},
    time::Duration,
};

use anyhow::{Context, Result};
use signal_hook::{
    consts::{SIGALRM, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGWINCH},
    iterator::Signals,
};

use crate::processes;

pub const NAME: &str = "witness";
pub const FORWARDED: [i32; 8] = [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM, SIGWINCH];
const ANSWER_TIMEOUT: Duration = Duration::from_secs(1);

pub struct Witness {
    stream: UnixStream,
    /// The questions whose answers have not been read, because they did not come in time.
    unanswered: usize,
}

impl Witness {
    /// The process exits when the front does.
    pub fn start() -> Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        ours.set_read_timeout(Some(ANSWER_TIMEOUT))?;
        let (input, output) = (OwnedFd::from(theirs.try_clone()?), OwnedFd::from(theirs));
        let mut witness = processes::own_program(NAME);
        witness.stdin(input).stdout(output).stderr(Stdio::null()).spawn().context("starting a helper process")?;
        Ok(Self { stream: ours, unanswered: 0 })
    }

    /// Without an answer it is false: a signal that comes twice does less harm than one that is lost.
    pub fn also_got(&mut self, signal: i32) -> bool {
        let mut answer = [0];
        if self.stream.write_all(&[signal as u8]).is_err() {
            return false;
        }
        self.unanswered += 1;
        while self.unanswered > 0 && self.stream.read_exact(&mut answer).is_ok() {
            self.unanswered -= 1;
        }
        self.unanswered == 0 && answer == [1]
    }
}

pub fn answer() -> Result<ExitCode> {
    drop(processes::inherited_descriptors());
    // `pkill gpushare` must not reach it, or the front would take that signal for the group's.
    processes::set_name(c"signal-witness");
    let (mut signals, mut got) = (Signals::new(FORWARDED)?, BTreeSet::new());
    let mut output = io::stdout();
    for signal in io::stdin().lock().bytes() {
        got.extend(signals.pending());
        output.write_all(&[got.remove(&i32::from(signal?)).into()])?;
        output.flush()?;
    }
    Ok(ExitCode::SUCCESS)
}
