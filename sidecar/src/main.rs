//! The sidecar of a share pod. It reads the device plugin's updates from the node's socket, and turns them into log
//! lines and the pod's readiness. Every share pod has one, so it stays very small.
//!
//! - `run` logs what the pod got and what happens to it, and closes its readiness port while the GPU is faulted.
//! - `wait` is its postStart hook. It delays the application's start until the GPU is healthy.
//! - `ready` fails while the GPU is faulted. It is the readiness probe of a pod that has no free port.

#![forbid(unsafe_code)]

mod log;
mod readiness_port;

use std::{
    env,
    io::{self, BufRead, BufReader},
    os::unix::net::UnixStream,
    process::ExitCode,
    sync::{Arc, atomic::AtomicBool, mpsc},
    thread,
    time::{Duration, Instant},
};

use gpushare_api::{
    names::NODE_MOUNT,
    sidecar::{Message, READINESS_PORT_ENV, Readiness, SOCKET_NAME},
};
use signal_hook::consts::{SIGINT, SIGTERM};

use crate::log::LogFilter;

const PLUGIN_DOWN: &str = "the node's device plugin is away, which by itself does not affect running CUDA processes";
/// A hook that hangs also delays its pod's deletion. When it gives up, the kubelet starts the sidecar again.
const WAIT_TIMEOUT: Duration = Duration::from_secs(45);
const READ_TIMEOUT: Duration = Duration::from_secs(2);

/// The plugin's messages, until it disconnects or is silent for `timeout`. There are none while it is down.
fn receive(timeout: Option<Duration>) -> impl Iterator<Item = Message> {
    let stream = UnixStream::connect(format!("{NODE_MOUNT}/{SOCKET_NAME}"))
        .and_then(|stream| stream.set_read_timeout(timeout).map(|()| stream));
    let lines = stream.into_iter().flat_map(|stream| BufReader::new(stream).lines().map_while(Result::ok));
    lines.filter_map(|line| Message::parse(&line))
}

fn run() -> io::Result<()> {
    // The first process of a container ignores the signals that it has no handler for.
    for signal in [SIGTERM, SIGINT] {
        signal_hook::flag::register_conditional_shutdown(signal, 0, Arc::new(AtomicBool::new(true)))?;
    }
    let (set_ready, readiness) = mpsc::channel();
    if let Ok(port) = env::var(READINESS_PORT_ENV) {
        let port = port.parse().map_err(|_| io::Error::other(format!("{READINESS_PORT_ENV} must be a port number")))?;
        thread::spawn(move || readiness_port::serve(port, &readiness));
    } else {
        drop(readiness);
    }
    let mut log = LogFilter::default();
    loop {
        for message in receive(None).chain([Message::Status(Readiness::Pending, PLUGIN_DOWN.into())]) {
            // `Pending` leaves the port as it is.
            if let Message::Status(status @ (Readiness::Ready | Readiness::Unready), _) = message {
                // This fails if the sidecar has no port, which is harmless.
                let _ = set_ready.send(status == Readiness::Ready);
            }
            if let Some(text) = log.next_line(message) {
                println!("{text}");
            }
        }
        thread::sleep(Duration::from_secs(1));
    }
}

fn wait() -> Result<(), String> {
    let deadline = Instant::now() + WAIT_TIMEOUT;
    let mut reason = "the node's device plugin does not answer".to_owned();
    while Instant::now() < deadline {
        for message in receive(Some(READ_TIMEOUT)).take_while(|_| Instant::now() < deadline) {
            match message {
                Message::Status(Readiness::Ready, _) => return Ok(()),
                Message::Status(_, text) => reason = text,
                Message::Note(_) => {}
            }
        }
        thread::sleep(Duration::from_millis(200));
    }
    Err(format!("the pod's containers are held back: {reason}"))
}

/// Fails only if the plugin says `unready`. A plugin that is down says nothing about the GPU.
fn ready() -> Result<(), String> {
    match receive(Some(READ_TIMEOUT)).find(|message| matches!(message, Message::Status(..))) {
        Some(Message::Status(Readiness::Unready, text)) => Err(text),
        _ => Ok(()),
    }
}

fn main() -> ExitCode {
    let outcome = match env::args().nth(1).as_deref() {
        Some("run") => run().map_err(|error| error.to_string()),
        Some("wait") => wait(),
        Some("ready") => ready(),
        _ => Err("usage: gpushare-sidecar run|wait|ready".into()),
    };
    outcome.inspect_err(|why| eprintln!("{why}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
