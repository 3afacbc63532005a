//! Holds copies of MPS clients' GPU descriptors until their work has drained.
//!
//! When the last of a client's descriptors closes, the driver tears its memory down under any kernel still running,
//! which is a fatal error for every client of the server. While a copy is open, that cannot happen.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs, io, mem,
    os::fd::{AsRawFd, OwnedFd, RawFd},
    path::Path,
    sync::{
        Arc, Mutex,
        mpsc::{self, Receiver, RecvTimeoutError, Sender},
    },
    thread,
    time::{Duration, Instant},
};

use rustix::{
    io::Errno,
    process::{Resource, Rlimit, getrlimit, setrlimit},
};

use super::{protocol::DaemonStatus, sync::lock};
use crate::process::PidFd;

const MIN_SCAN_INTERVAL: Duration = Duration::from_millis(5);
const MAX_SCAN_INTERVAL: Duration = Duration::from_secs(10);
const EXIT_POLL_INTERVAL: Duration = Duration::from_millis(100);
/// The hold for a client whose work MPS has stopped. Without any hold, such a client can still break a neighbour.
const SHORT_HOLD: Duration = Duration::from_millis(700);

/// A client opens its descriptors just after the daemon has logged it, so scans are frequent at first and then rarer.
fn scan_interval(since_announced: Duration) -> Duration {
    (since_announced / 50).clamp(MIN_SCAN_INTERVAL, MAX_SCAN_INTERVAL)
}

pub struct DescriptorHolder {
    announced: Sender<u32>,
    state: Mutex<HolderState>,
}

#[derive(Default)]
struct HolderState {
    hold: Duration,
    unprotected: Option<String>,
    held: Vec<u32>,
    draining: Vec<u32>,
    /// The clients in `held` and `draining` whose work MPS has stopped.
    stopped: BTreeSet<u32>,
}

impl HolderState {
    fn is_due(&self, pending: &PendingClose, now: Instant) -> bool {
        let hold = if self.stopped.contains(&pending.pid) { pending.hold.min(SHORT_HOLD) } else { pending.hold };
        now >= pending.since + hold
    }
}

struct Client {
    process: PidFd,
    /// By the descriptor's number in the client.
    copies: BTreeMap<RawFd, OwnedFd>,
    /// When a scan last found that it had closed a descriptor.
    last_close: Option<Instant>,
    announced: Instant,
    next_scan: Instant,
}

/// Copies whose originals are closed. They are closed too, `hold` after `since`.
struct PendingClose {
    copies: Vec<OwnedFd>,
    pid: u32,
    is_dead: bool,
    since: Instant,
    hold: Duration,
}

/// Lets this process, and those that it starts, have as many descriptors as the system allows.
pub fn raise_limit() -> io::Result<()> {
    let maximum = getrlimit(Resource::Nofile).maximum;
    Ok(setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?)
}

/// Whether this process may copy the descriptors of that one. It may, if that has exited.
pub fn check_access(pid: u32) -> io::Result<()> {
    let copy = PidFd::open(pid).and_then(|process| Ok(process.copy_descriptor(RawFd::MAX)?));
    match copy.as_ref().err().and_then(Errno::from_io_error) {
        Some(Errno::BADF | Errno::SRCH) => Ok(()),
        _ => copy.map(drop),
    }
}

impl DescriptorHolder {
    pub fn start() -> Arc<Self> {
        let (announced, announcements) = mpsc::channel();
        let (to_close, pending) = mpsc::channel();
        let holder = Arc::new(Self { announced, state: Mutex::default() });
        let (tracker, closer) = (holder.clone(), holder.clone());
        thread::spawn(move || tracker.track(&announcements, &to_close));
        // Closing a last copy waits for the driver, and must not delay the next client's scan.
        thread::spawn(move || closer.close_when_due(&pending));
        holder
    }

    /// Copies the GPU descriptors that the process has, and those that it opens later.
    pub fn watch(&self, pid: u32) {
        // The tracker lives as long as this sender does.
        let _ = self.announced.send(pid);
    }

    pub fn update(&self, hold: Duration, stopped: &[u32], status: &mut DaemonStatus) {
        let mut state = lock(&self.state);
        state.hold = hold;
        state.stopped.extend(stopped);
        status.unprotected.clone_from(&state.unprotected);
        status.held.clone_from(&state.held);
        status.draining.clone_from(&state.draining);
    }

    fn track(&self, announcements: &Receiver<u32>, to_close: &Sender<PendingClose>) {
        let mut clients: Vec<Client> = Vec::new();
        loop {
            let next_scan =
                clients.iter().map(|client| client.next_scan.saturating_duration_since(Instant::now())).min();
            let announced =
                match announcements.recv_timeout(next_scan.map_or(MAX_SCAN_INTERVAL, |t| t.min(EXIT_POLL_INTERVAL))) {
                    Ok(pid) => Some(pid),
                    Err(RecvTimeoutError::Timeout) => None,
                    Err(RecvTimeoutError::Disconnected) => return,
                };
            // Dead clients are removed first, in case a new client has the PID of one.
            for dead in clients.extract_if(.., |client| client.process.has_exited()) {
                self.schedule_close(dead.copies.into_values().collect(), dead.process.pid(), true, to_close);
            }
            let now = Instant::now();
            if let Some(pid) = announced {
                self.add_client(&mut clients, pid, now);
            }
            for client in clients.iter_mut().filter(|client| client.next_scan <= now) {
                client.next_scan = now + scan_interval(now - client.announced);
                match client.scan() {
                    Ok(closed) => {
                        // Only a successful copy shows that copying works.
                        if !client.copies.is_empty() {
                            lock(&self.state).unprotected = None;
                        }
                        if !closed.is_empty() {
                            client.last_close = Some(now);
                        }
                        self.schedule_close(closed, client.process.pid(), false, to_close);
                    }
                    Err(error) => self.record_failure(&error),
                }
            }
            let mut state = lock(&self.state);
            let holding = clients.iter().filter(|client| client.is_held(state.hold, now));
            state.held = holding.map(|client| client.process.pid()).collect();
        }
    }

    fn add_client(&self, clients: &mut Vec<Client>, pid: u32, now: Instant) {
        if let Some(client) = clients.iter_mut().find(|client| client.process.pid() == pid) {
            (client.announced, client.next_scan) = (now, now);
            return;
        }
        lock(&self.state).stopped.remove(&pid);
        match PidFd::open(pid) {
            Ok(process) => clients.push(Client {
                process,
                copies: BTreeMap::new(),
                last_close: None,
                announced: now,
                next_scan: now,
            }),
            Err(error) => self.record_failure(&error),
        }
    }

    fn record_failure(&self, error: &io::Error) {
        let client_is_gone =
            error.kind() == io::ErrorKind::NotFound || Errno::from_io_error(error) == Some(Errno::SRCH);
        if !client_is_gone {
            let why = format!("copying a client's descriptors: {error}; it needs Linux 5.6 and ptrace rights");
            lock(&self.state).unprotected = Some(why);
        }
    }

    fn schedule_close(&self, copies: Vec<OwnedFd>, pid: u32, is_dead: bool, to_close: &Sender<PendingClose>) {
        if copies.is_empty() && !is_dead {
            return;
        }
        let mut state = lock(&self.state);
        state.draining.extend(is_dead.then_some(pid));
        // The closer lives as long as this sender does.
        let _ = to_close.send(PendingClose { copies, pid, is_dead, since: Instant::now(), hold: state.hold });
    }

    fn close_when_due(&self, pending: &Receiver<PendingClose>) {
        let mut waiting = Vec::new();
        loop {
            match pending.recv_timeout(if waiting.is_empty() { Duration::MAX } else { EXIT_POLL_INTERVAL }) {
                Ok(more) => waiting.push(more),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return,
            }
            let is_due = |pending: &mut PendingClose| lock(&self.state).is_due(pending, Instant::now());
            for PendingClose { copies, pid, is_dead, .. } in waiting.extract_if(.., is_due) {
                drop(copies);
                let mut state = lock(&self.state);
                if let Some(place) = state.draining.iter().position(|dead| is_dead && *dead == pid) {
                    state.draining.remove(place);
                    state.stopped.remove(&pid);
                }
            }
        }
    }
}

fn is_gpu_device(link: &Path) -> bool {
    fs::read_link(link).is_ok_and(|target| target.to_string_lossy().starts_with("/dev/nvidia"))
}

impl Client {
    /// The copies of closed descriptors count until they are closed too: a client closes its own before it is dead.
    fn is_held(&self, hold: Duration, now: Instant) -> bool {
        !self.copies.is_empty() || self.last_close.is_some_and(|at| now < at + hold)
    }

    /// Copies every GPU descriptor afresh, and returns the copies of those that are gone: a dying process closes its
    /// descriptors before it counts as dead.
    fn scan(&mut self) -> io::Result<Vec<OwnedFd>> {
        let mut fresh = BTreeMap::new();
        for entry in fs::read_dir(format!("/proc/{}/fd", self.process.pid()))? {
            let link = entry?.path();
            let number = link.file_name().and_then(|name| name.to_str()?.parse().ok());
            let Some(number) = number.filter(|_| is_gpu_device(&link)) else { continue };
            match self.process.copy_descriptor(number) {
                // The number may have come to mean another file since the link was read.
                Ok(copy) if is_gpu_device(format!("/proc/self/fd/{}", copy.as_raw_fd()).as_ref()) => {
                    fresh.insert(number, copy);
                }
                Ok(_) | Err(Errno::BADF) => {}
                Err(error) => return Err(error.into()),
            }
        }
        let old = mem::replace(&mut self.copies, fresh);
        Ok(old.into_iter().filter(|(number, _)| !self.copies.contains_key(number)).map(|(_, copy)| copy).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_client_whose_work_was_stopped_is_released_early() {
        let (since, hold) = (Instant::now(), Duration::from_secs(5));
        let state = HolderState { stopped: [1].into(), ..HolderState::default() };
        let is_due = |pid, millis| {
            state.is_due(
                &PendingClose { copies: vec![], pid, is_dead: true, since, hold },
                since + Duration::from_millis(millis),
            )
        };
        assert_eq!([is_due(1, 600), is_due(1, 700), is_due(2, 4900), is_due(2, 5000)], [false, true, false, true]);
    }

    #[test]
    fn scans_are_dense_while_a_context_is_made_and_rare_later() {
        assert_eq!(scan_interval(Duration::from_millis(140)), MIN_SCAN_INTERVAL);
        assert_eq!(scan_interval(Duration::from_secs(1)), Duration::from_millis(20));
        assert_eq!(scan_interval(Duration::from_secs(3600)), MAX_SCAN_INTERVAL);
    }
}
