//! Tells the node when this process is active, and at which instants it had work on the GPU.
//! `node/src/activity/protocol.rs` has the messages.
//!
//! A process is *active* from a launch until it has had no work for a second. Meanwhile a thread of ours samples its
//! streams. That thread also keeps the connection, and passes the node's answers to `burst`.

pub mod connection;
mod samples;

use std::{
    mem::MaybeUninit,
    path::PathBuf,
    ptr,
    sync::{
        Mutex, OnceLock,
        atomic::{AtomicU8, Ordering::SeqCst},
    },
    thread,
};

use self::{connection::Connection, samples::Samples};
use crate::{SECOND, burst, driver::dispatch, lock, now, streams::queries};

/// So that a neighbour does not burst in the gaps between one request and the next.
const IDLE_AFTER: u64 = SECOND;
const RECONNECT_INTERVAL: u64 = SECOND / 2;
const STACK_BYTES: usize = 1 << 20;

const IDLE: u8 = 0;
const ACTIVE: u8 = 1;
/// Active, with a launch since the last sample.
const LAUNCHED: u8 = 2;
static STATE: AtomicU8 = AtomicU8::new(IDLE);
static CONNECTION: OnceLock<Connection> = OnceLock::new();
static SAMPLES: Mutex<Samples> = Mutex::new(Samples::new());

pub fn start(socket: PathBuf) {
    let Some(connection) = Connection::new(socket) else { return };
    let connection = CONNECTION.get_or_init(|| connection);
    // The thread inherits the mask, and must take none of the program's signals.
    let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: each set is written before it is read.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
        let body = || dispatch::enter(|| run(connection), || ());
        // Without the thread there is no connection, and the node takes the process for one without this library.
        let _ = thread::Builder::new().name("gpushare".into()).stack_size(STACK_BYTES).spawn(body);
        libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), ptr::null_mut());
    }
}

/// The launching thread itself tells the node, since a neighbour's burst must end soon.
pub fn on_launch() {
    if STATE.swap(LAUNCHED, SeqCst) == IDLE
        && let Some(connection) = CONNECTION.get()
    {
        connection.send(|| "active\n".into());
        connection.wake();
    }
}

pub fn on_exit() {
    let windows = lock(&SAMPLES).take();
    if let Some(connection) = CONNECTION.get().filter(|connection| connection.can_send_at_exit()) {
        report(connection, windows);
    }
}

fn run(connection: &Connection) {
    let (mut last_work, mut next_attempt) = (0, 0);
    loop {
        if !connection.is_open() && now() >= next_attempt {
            next_attempt = now() + RECONNECT_INTERVAL;
            connection.open(|| burst::greeting() + if STATE.load(SeqCst) == IDLE { "idle\n" } else { "active\n" });
        }
        let due = (STATE.load(SeqCst) != IDLE).then(|| lock(&SAMPLES).next_instant(now()));
        let deadline = due.into_iter().chain((!connection.is_open()).then_some(next_attempt)).min();
        if !connection.receive(deadline, burst::on_answer) {
            burst::end();
        }
        if due.is_none_or(|due| now() < due) {
            continue;
        }

        let has_launched = STATE.swap(ACTIVE, SeqCst) == LAUNCHED;
        let has_work = queries::have_work();
        let finished = lock(&SAMPLES).record(now(), has_work == Some(true));
        report(connection, finished);
        if has_launched || has_work != Some(false) {
            last_work = now();
        } else if now() - last_work >= IDLE_AFTER {
            // Decided while the connection is locked, so that the "active" of a launch cannot overtake it.
            connection.send(|| STATE.compare_exchange(ACTIVE, IDLE, SeqCst, SeqCst).map_or("", |_| "idle\n").into());
            report(connection, lock(&SAMPLES).pause());
        }
    }
}

fn report(connection: &Connection, windows: Vec<samples::Window>) {
    for window in windows.iter().filter(|window| window.busy != 0) {
        connection.send(|| format!("busy {} {}\n", window.number, window.busy));
    }
    if !windows.is_empty()
        && let Some(launches) = burst::take_unconfined_launches()
    {
        connection.send(|| format!("unconfined {launches}\n"));
    }
}
