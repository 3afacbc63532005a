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

use rustix::io::Errno;

use super::{lock, protocol::Report};
use crate::process::Process;

const FASTEST_SCAN: Duration = Duration::from_millis(5);
const SLOWEST_SCAN: Duration = Duration::from_secs(10);
const DEATH_CHECK: Duration = Duration::from_millis(100);
/// The hold for a client whose work MPS has stopped. With none at all, matrix products have broken a neighbour.
const SHORT_HOLD: Duration = Duration::from_millis(700);

/// A client opens its descriptors within moments of announcing itself, so scans thin out from there.
fn scan_interval(since_announced: Duration) -> Duration {
    (since_announced / 50).clamp(FASTEST_SCAN, SLOWEST_SCAN)
}

pub struct Holder {
    announced: Sender<u32>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    hold: Duration,
    unprotected: Option<String>,
    held: Vec<u32>,
    draining: Vec<u32>,
    /// Those of the held and the draining whose work MPS has stopped.
    stopped: BTreeSet<u32>,
}

impl State {
    fn is_due(&self, orphans: &Orphans, now: Instant) -> bool {
        let hold = if self.stopped.contains(&orphans.pid) { orphans.hold.min(SHORT_HOLD) } else { orphans.hold };
        now >= orphans.since + hold
    }
}

struct Client {
    process: Process,
    /// By the number that the client knows them under.
    copies: BTreeMap<RawFd, OwnedFd>,
    announced: Instant,
    next_scan: Instant,
}

/// Copies whose originals are closed.
struct Orphans {
    copies: Vec<OwnedFd>,
    pid: u32,
    is_dead: bool,
    since: Instant,
    hold: Duration,
}

impl Holder {
    pub fn start() -> Arc<Self> {
        let (announced, announcements) = mpsc::channel();
        let (orphaned, orphans) = mpsc::channel();
        let holder = Arc::new(Self { announced, state: Mutex::default() });
        let (tracker, closer) = (holder.clone(), holder.clone());
        thread::spawn(move || tracker.track(&announcements, &orphaned));
        // Closing a last copy waits for the driver, and must not delay the next client's scan.
        thread::spawn(move || closer.release(&orphans));
        holder
    }

    /// Takes the descriptors that the process has, and those that it is about to open.
    pub fn watch(&self, pid: u32) {
        // The tracker lives as long as this sender does.
        let _ = self.announced.send(pid);
    }

    pub fn update(&self, hold: Duration, stopped: &[u32], report: &mut Report) {
        let mut state = lock(&self.state);
        state.hold = hold;
        state.stopped.extend(stopped);
        report.unprotected.clone_from(&state.unprotected);
        report.held.clone_from(&state.held);
        report.draining.clone_from(&state.draining);
    }

    fn track(&self, announcements: &Receiver<u32>, orphaned: &Sender<Orphans>) {
        let mut clients: Vec<Client> = Vec::new();
        loop {
            let next_scan =
                clients.iter().map(|client| client.next_scan.saturating_duration_since(Instant::now())).min();
            let announced = match announcements.recv_timeout(next_scan.map_or(SLOWEST_SCAN, |t| t.min(DEATH_CHECK))) {
                Ok(pid) => Some(pid),
                Err(RecvTimeoutError::Timeout) => None,
                Err(RecvTimeoutError::Disconnected) => return,
            };
            // The dead go first, so that a new process with one's PID is not taken for it.
            for dead in clients.extract_if(.., |client| client.process.has_exited()) {
                self.orphan(dead.copies.into_values().collect(), dead.process.pid(), true, orphaned);
            }
            let now = Instant::now();
            if let Some(pid) = announced {
                self.admit(&mut clients, pid, now);
            }
            for client in clients.iter_mut().filter(|client| client.next_scan <= now) {
                client.next_scan = now + scan_interval(now - client.announced);
                match client.scan() {
                    Ok(closed) => {
                        // A scan that found nothing to copy proves nothing.
                        if !client.copies.is_empty() {
                            lock(&self.state).unprotected = None;
                        }
                        self.orphan(closed, client.process.pid(), false, orphaned);
                    }
                    Err(error) => self.note_failure(&error),
                }
            }
            let holding = clients.iter().filter(|client| !client.copies.is_empty());
            lock(&self.state).held = holding.map(|client| client.process.pid()).collect();
        }
    }

    fn admit(&self, clients: &mut Vec<Client>, pid: u32, now: Instant) {
        if let Some(client) = clients.iter_mut().find(|client| client.process.pid() == pid) {
            (client.announced, client.next_scan) = (now, now);
            return;
        }
        lock(&self.state).stopped.remove(&pid);
        match Process::open(pid) {
            Ok(process) => clients.push(Client { process, copies: BTreeMap::new(), announced: now, next_scan: now }),
            Err(error) => self.note_failure(&error),
        }
    }

    fn note_failure(&self, error: &io::Error) {
        let client_is_gone =
            error.kind() == io::ErrorKind::NotFound || Errno::from_io_error(error) == Some(Errno::SRCH);
        if !client_is_gone {
            let why = format!("copying a client's descriptors: {error}; it needs Linux 5.6 and ptrace rights");
            lock(&self.state).unprotected = Some(why);
        }
    }

    fn orphan(&self, copies: Vec<OwnedFd>, pid: u32, is_dead: bool, orphaned: &Sender<Orphans>) {
        if copies.is_empty() && !is_dead {
            return;
        }
        let mut state = lock(&self.state);
        state.draining.extend(is_dead.then_some(pid));
        // The closer lives as long as this sender does.
        let _ = orphaned.send(Orphans { copies, pid, is_dead, since: Instant::now(), hold: state.hold });
    }

    fn release(&self, orphans: &Receiver<Orphans>) {
        let mut waiting = Vec::new();
        loop {
            match orphans.recv_timeout(if waiting.is_empty() { Duration::MAX } else { DEATH_CHECK }) {
                Ok(more) => waiting.push(more),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return,
            }
            let is_due = |orphans: &mut Orphans| lock(&self.state).is_due(orphans, Instant::now());
            for Orphans { copies, pid, is_dead, .. } in waiting.extract_if(.., is_due) {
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

fn leads_to_gpu(link: &Path) -> bool {
    fs::read_link(link).is_ok_and(|target| target.to_string_lossy().starts_with("/dev/nvidia"))
}

impl Client {
    /// Copies every GPU descriptor afresh, and returns the copies of those that are gone: a dying process closes its
    /// descriptors before it counts as dead.
    fn scan(&mut self) -> io::Result<Vec<OwnedFd>> {
        let mut fresh = BTreeMap::new();
        for entry in fs::read_dir(format!("/proc/{}/fd", self.process.pid()))? {
            let link = entry?.path();
            let number = link.file_name().and_then(|name| name.to_str()?.parse().ok());
            let Some(number) = number.filter(|_| leads_to_gpu(&link)) else { continue };
            match self.process.copy_descriptor(number) {
                // The number may have come to mean another file since the link was read.
                Ok(copy) if leads_to_gpu(format!("/proc/self/fd/{}", copy.as_raw_fd()).as_ref()) => {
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
    fn only_a_client_whose_work_was_stopped_is_let_go_early() {
        let (since, hold) = (Instant::now(), Duration::from_secs(5));
        let state = State { stopped: [1].into(), ..State::default() };
        let is_due = |pid, millis| {
            state.is_due(
                &Orphans { copies: vec![], pid, is_dead: true, since, hold },
                since + Duration::from_millis(millis),
            )
        };
        assert_eq!([is_due(1, 600), is_due(1, 700), is_due(2, 4900), is_due(2, 5000)], [false, true, false, true]);
    }

    #[test]
    fn scans_are_dense_while_a_context_is_made_and_rare_later() {
        assert_eq!(scan_interval(Duration::from_millis(140)), FASTEST_SCAN);
        assert_eq!(scan_interval(Duration::from_secs(1)), Duration::from_millis(20));
        assert_eq!(scan_interval(Duration::from_secs(3600)), SLOWEST_SCAN);
    }
}
