//! The command's parent, and the subreaper of all its descendants. It joins the daemon, starts the command, and holds the
//! run's GPU descriptors until its work has drained.
//!
//! Yama, which Ubuntu turns on, lets a process copy descriptors only from its descendants. So the daemon cannot hold them.
//! Nor can the front, which a SIGKILL of the process group would take along. The supervisor leaves that group.

use std::{
    collections::BTreeSet,
    env,
    ffi::{OsStr, OsString},
    fs::File,
    io::ErrorKind,
    os::{
        fd::{AsRawFd, OwnedFd},
        unix::net::UnixStream,
    },
    process::{Command, ExitCode},
    sync::{
        Arc,
        mpsc::{self, Receiver, RecvTimeoutError, Sender},
    },
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail};
use gpushare_node::keeper::{
    descriptors::{self, DescriptorHolder},
    protocol::DaemonStatus,
};
use rustix::{
    io::{FdFlags, fcntl_setfd, retry_on_intr},
    process::{WaitOptions, getpid, set_child_subreaper, setsid, wait},
    stdio,
};
use signal_hook::iterator::Signals;

use super::{Order, Progress, say, shared_memory, witness::FORWARDED};
use crate::{
    FAILED,
    connection::Connection,
    processes,
    protocol::{self, Environment, FromDaemon, HOLD_SECONDS, Holding, Join, ToDaemon},
    state::StateFolder,
};

pub const NAME: &str = "supervise";
const CANNOT_RUN: u8 = 126;
const NOT_FOUND: u8 = 127;
const MAX_COMMAND_CHARS: usize = 60;
const REPORT_INTERVAL: Duration = Duration::from_millis(100);
/// The longest that the front's exit waits for the daemon.
const NOTED_TIMEOUT: Duration = Duration::from_secs(5);

enum Event {
    Daemon(FromDaemon),
    DaemonGone,
    FrontGone,
    /// `is_last`: no descendant is left.
    CommandExited {
        status: i32,
        is_last: bool,
    },
    LastExited,
}

pub fn supervise() -> Result<ExitCode> {
    let mut inherited = processes::inherited_descriptors();
    processes::set_name(c"gpu-supervisor");
    let number = env::args().nth(2).and_then(|number| number.parse().ok());
    let position = inherited.iter().position(|fd| Some(fd.as_raw_fd()) == number).context("use `gpushare run`")?;
    let front = UnixStream::from(inherited.remove(position));
    fcntl_setfd(&front, FdFlags::CLOEXEC)?;
    if let Err(failure) = start_and_watch(&front, inherited) {
        say(&format!("{failure:#}"));
        processes::kill_descendants();
        let code = match failure.downcast_ref::<CannotStart>() {
            Some(CannotStart(_, ErrorKind::NotFound)) => NOT_FOUND,
            Some(_) => CANNOT_RUN,
            None => FAILED,
        };
        protocol::send(&front, &Progress::Exited { status: i32::from(code) << 8 }).ok();
    }
    Ok(ExitCode::SUCCESS)
}

#[derive(Debug)]
struct CannotStart(OsString, ErrorKind);

impl std::fmt::Display for CannotStart {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "cannot run {}", self.0.display())
    }
}

fn start_and_watch(front: &UnixStream, inherited: Vec<OwnedFd>) -> Result<()> {
    let mut orders = protocol::messages::<Order>(front.try_clone()?);
    let Some(Order { settings, command, front_pid }) = orders.next() else { return Ok(()) };
    let (events, received) = mpsc::channel();
    forward(&events, orders.filter_map(|_| None), Event::FrontGone);

    let line = command.join(OsStr::new(" ")).to_string_lossy().chars().take(MAX_COMMAND_CHARS).collect();
    let folder = StateFolder::of_user()?;
    let Connection { stream: daemon, messages } =
        Connection::open(&folder, &ToDaemon::Join(Join { settings, pid: front_pid, command: line }))?;
    forward(&events, messages.map(Event::Daemon), Event::DaemonGone);
    let environment = loop {
        match received.recv()? {
            Event::Daemon(FromDaemon::Start(environment)) => break environment,
            Event::Daemon(FromDaemon::Say(text)) => say(&text),
            Event::Daemon(FromDaemon::Refused(why)) => bail!(why),
            Event::DaemonGone => bail!("gpushare's daemon was killed: run the command again"),
            Event::FrontGone => return Ok(()),
            _ => {}
        }
    };

    set_child_subreaper(Some(getpid()))?;
    let pid = spawn(&command, environment)?;
    // The command has inherited the process group, the limit and the descriptors. A pipe must close when it has done.
    setsid()?;
    descriptors::raise_limit()?;
    // A signal to every process, as from systemd, must leave the command its clean-up and its protection.
    let _ignored = Signals::new(FORWARDED)?;
    drop(inherited);
    let null = File::options().read(true).write(true).open("/dev/null")?;
    stdio::dup2_stdin(&null).and(stdio::dup2_stdout(&null))?;
    protocol::send(front, &Progress::Started { pid }).ok();
    thread::spawn(move || reap(pid, &events));

    let mut run = Run {
        front,
        daemon: Some(daemon),
        null,
        clients: BTreeSet::new(),
        holder: None,
        holding: Holding::default(),
        phase: Phase::Running,
    };
    run.watch(&received);
    shared_memory::remove_left_by(&run.clients);
    if run.daemon.is_none()
        && let Some(_lock) = folder.try_lock()?
    {
        folder.remove()?;
    }
    Ok(())
}

fn forward(events: &Sender<Event>, source: impl Iterator<Item = Event> + Send + 'static, last: Event) {
    let events = events.clone();
    thread::spawn(move || source.chain([last]).try_for_each(|event| events.send(event)));
}

fn spawn(words: &[OsString], Environment { set, defaults, preload }: Environment) -> Result<u32> {
    let mut command = Command::new(&words[0]);
    command.args(&words[1..]).envs(defaults.into_iter().filter(|(name, _)| env::var_os(name).is_none())).envs(set);
    if let Some(library) = preload {
        let own = env::var_os("LD_PRELOAD").filter(|own| !own.is_empty());
        command.env("LD_PRELOAD", Vec::from_iter([library.into()].into_iter().chain(own)).join(OsStr::new(":")));
    }
    let spawned = command.spawn().map_err(|error| (CannotStart(words[0].clone(), error.kind()), error));
    spawned.map(|child| child.id()).map_err(|(context, error)| anyhow::Error::new(error).context(context))
}

/// Waits for every descendant, until there is none.
fn reap(command: u32, events: &Sender<Event>) {
    while let Ok(Some((pid, status))) = retry_on_intr(|| wait(WaitOptions::empty())) {
        if pid.as_raw_pid().cast_unsigned() == command {
            let is_last = loop {
                match wait(WaitOptions::NOHANG) {
                    Ok(Some(_)) => {}
                    others => break others.is_err(),
                }
            };
            events.send(Event::CommandExited { status: status.as_raw(), is_last }).ok();
        }
    }
    events.send(Event::LastExited).ok();
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Running,
    /// The command has exited, and the daemon may yet explain why.
    Exited {
        status: i32,
        at: Instant,
    },
    /// The front has been told. Programs that the command left in the background keep the run's share.
    Reported,
}

struct Run<'a> {
    front: &'a UnixStream,
    /// `None` once it has died.
    daemon: Option<UnixStream>,
    null: File,
    /// Every process that has started CUDA.
    clients: BTreeSet<u32>,
    /// `None` until a process starts CUDA.
    holder: Option<Arc<DescriptorHolder>>,
    holding: Holding,
    phase: Phase,
}

impl Run<'_> {
    /// Returns once no process is left and no descriptor is held.
    fn watch(&mut self, events: &Receiver<Event>) {
        let mut is_over = false;
        while !is_over
            || self.phase != Phase::Reported
            || !self.holding.held.is_empty()
            || !self.holding.draining.is_empty()
        {
            match events.recv_timeout(REPORT_INTERVAL) {
                Ok(Event::Daemon(FromDaemon::Say(text))) => say(&text),
                Ok(Event::Daemon(FromDaemon::Hold { clients, stopped })) => self.hold(&clients, &stopped),
                Ok(Event::Daemon(FromDaemon::Noted)) => self.report_exit(),
                Ok(Event::DaemonGone) => {
                    self.daemon = None;
                    if !is_over {
                        say("gpushare's daemon was killed. The run's limits would no longer hold, so it is killed too");
                        processes::kill_descendants();
                    }
                }
                Ok(Event::FrontGone) if self.phase == Phase::Running => processes::kill_descendants(),
                Ok(Event::CommandExited { status, is_last }) => {
                    self.phase = Phase::Exited { status, at: Instant::now() };
                    self.tell_daemon(&ToDaemon::Exited { failed: status != 0, is_over: is_last });
                }
                Ok(Event::LastExited) => {
                    is_over = true;
                    self.tell_daemon(&ToDaemon::Exited { failed: false, is_over });
                }
                Err(RecvTimeoutError::Disconnected) => thread::sleep(REPORT_INTERVAL),
                _ => {}
            }
            if matches!(self.phase, Phase::Exited { at, .. } if self.daemon.is_none() || at.elapsed() > NOTED_TIMEOUT) {
                self.report_exit();
            }
            self.update_holding(&[]);
        }
    }

    fn hold(&mut self, clients: &[u32], stopped: &[u32]) {
        self.clients.extend(clients);
        if self.holding.refused.is_some() {
            return;
        }
        if let Some(error) = clients.iter().find_map(|pid| descriptors::check_access(*pid).err()) {
            let why = format!("copying a process's GPU descriptors: {error}");
            say(&format!(
                "if this run is killed in mid-kernel, your other runs on its GPU may fail ({why}). Protection needs Linux \
                 5.6, kernel.yama.ptrace_scope at 0 or 1, and a sandbox that allows pidfd_getfd"
            ));
            self.holding.refused = Some(why);
            return self.tell_daemon(&ToDaemon::Holding(self.holding.clone()));
        }
        let holder = self.holder.get_or_insert_with(DescriptorHolder::start).clone();
        self.update_holding(stopped);
        clients.iter().for_each(|pid| holder.watch(*pid));
    }

    fn update_holding(&mut self, stopped: &[u32]) {
        let (Some(holder), mut status) = (&self.holder, DaemonStatus::default()) else { return };
        holder.update(Duration::from_secs(HOLD_SECONDS), stopped, &mut status);
        let now = Holding { held: status.held, draining: status.draining, refused: self.holding.refused.clone() };
        if std::mem::replace(&mut self.holding, now) != self.holding {
            self.tell_daemon(&ToDaemon::Holding(self.holding.clone()));
        }
    }

    fn tell_daemon(&self, message: &ToDaemon) {
        // If the daemon has died, an event says so.
        self.daemon.iter().for_each(|daemon| drop(protocol::send(daemon, message)));
    }

    fn report_exit(&mut self) {
        let Phase::Exited { status, .. } = self.phase else { return };
        self.phase = Phase::Reported;
        // Whoever reads the run's standard error must not have to wait for the hold.
        stdio::dup2_stderr(&self.null).ok();
        protocol::send(self.front, &Progress::Exited { status }).ok();
    }
}
