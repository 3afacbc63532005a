//! Speaks for the GPU inside a share pod. It is in every such pod, so it stays very small.
//!
//! - `run` logs what the pod got and what happens to it, and closes its readiness port while the GPU is faulted.
//! - `wait`, its postStart hook, holds the application back until the GPU is healthy.
//! - `ready` fails while the GPU is faulted: the readiness probe of a pod that has no port to spare.

#![forbid(unsafe_code)]

mod beacon;
mod line;
mod log;

use std::{
    env,
    io::{self, BufRead, BufReader},
    os::unix::net::UnixStream,
    process::ExitCode,
    sync::{Arc, atomic::AtomicBool, mpsc},
    thread,
    time::{Duration, Instant},
};

use signal_hook::consts::{SIGINT, SIGTERM};

use crate::{
    line::{Line, Verdict},
    log::Log,
};

const SOCKET: &str = "/run/gpushare/node/plugin.sock";
const PORT_VARIABLE: &str = "GPUSHARE_READINESS_PORT";
const AWAY: &str = "the node's device plugin is away, which by itself does not affect running CUDA processes";
/// A hook that hangs also holds up its pod's deletion. When it gives up, the kubelet starts the sidecar again.
const LONGEST_WAIT: Duration = Duration::from_secs(45);
const ANSWER_PATIENCE: Duration = Duration::from_secs(2);

/// What the plugin says, until it hangs up or is silent for `patience`. Nothing, if it is away.
fn listen(patience: Option<Duration>) -> impl Iterator<Item = Line> {
    let stream = UnixStream::connect(SOCKET).and_then(|stream| stream.set_read_timeout(patience).map(|()| stream));
    let texts = stream.into_iter().flat_map(|stream| BufReader::new(stream).lines().map_while(Result::ok));
    texts.filter_map(|text| Line::parse(&text))
}

fn run() -> io::Result<()> {
    // The first process of a container ignores the signals that it has no handler for.
    for signal in [SIGTERM, SIGINT] {
        signal_hook::flag::register_conditional_shutdown(signal, 0, Arc::new(AtomicBool::new(true)))?;
    }
    let (tell_beacon, readiness) = mpsc::channel();
    if let Ok(port) = env::var(PORT_VARIABLE) {
        let port = port.parse().map_err(|_| io::Error::other(format!("{PORT_VARIABLE} must be a port number")))?;
        thread::spawn(move || beacon::shine(port, &readiness));
    } else {
        drop(readiness);
    }
    let mut log = Log::default();
    loop {
        for line in listen(None).chain([Line::Verdict(Verdict::Pending, AWAY.into())]) {
            // Doubt changes nothing, either way.
            if let Line::Verdict(verdict @ (Verdict::Ready | Verdict::Unready), _) = line {
                // With no port, no one listens.
                let _ = tell_beacon.send(verdict == Verdict::Ready);
            }
            if let Some(news) = log.news(line) {
                println!("{news}");
            }
        }
        thread::sleep(Duration::from_secs(1));
    }
}

fn wait() -> Result<(), String> {
    let deadline = Instant::now() + LONGEST_WAIT;
    let mut reason = "the node's device plugin does not answer".to_owned();
    while Instant::now() < deadline {
        for line in listen(Some(ANSWER_PATIENCE)).take_while(|_| Instant::now() < deadline) {
            match line {
                Line::Verdict(Verdict::Ready, _) => return Ok(()),
                Line::Verdict(_, text) => reason = text,
                Line::Note(_) => {}
            }
        }
        thread::sleep(Duration::from_millis(200));
    }
    Err(format!("the pod's containers are held back: {reason}"))
}

/// Only the plugin's word makes a pod unready: its absence says nothing about the GPU.
fn ready() -> Result<(), String> {
    match listen(Some(ANSWER_PATIENCE)).find(|line| matches!(line, Line::Verdict(..))) {
        Some(Line::Verdict(Verdict::Unready, text)) => Err(text),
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
