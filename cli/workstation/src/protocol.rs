//! The messages between the daemon and its clients, each one line of JSON.
//!
//! The daemon may be of an older release than a client, since it lives as long as any run. So messages and fields may be
//! added, and never changed.

use std::{
    io::{self, BufRead, BufReader, Write},
    os::unix::net::UnixStream,
};

use gpushare_api::node::Gpu;
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::settings::RunSettings;

/// For how long a dead process's GPU descriptors are held, as by default in a cluster.
pub const HOLD_SECONDS: u64 = 5;

#[derive(Debug, Deserialize, Serialize)]
pub enum ToDaemon {
    /// A supervisor's first message. It is answered by `Start` or `Refused`.
    Join(Join),
    /// What the supervisor holds has changed.
    Holding(Holding),
    /// The command has exited. It is answered by `Noted`, after any `Say` that explains a failure.
    Exited {
        failed: bool,
        /// The run has no process left, so its memory is free for another.
        is_over: bool,
    },
    /// It is answered by `Snapshot` or `Refused`.
    Show {
        /// Whether to run the health check first, on each GPU that has no run.
        check: bool,
    },
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Join {
    pub settings: RunSettings,
    /// The PID by which the user knows the run.
    pub pid: u32,
    /// The beginning of the command line.
    pub command: String,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct Holding {
    /// The living processes whose descriptors are held.
    pub held: Vec<u32>,
    /// The dead ones.
    pub draining: Vec<u32>,
    /// Why the system lets none be held.
    pub refused: Option<String>,
}

#[derive(Debug, Deserialize, Serialize)]
pub enum FromDaemon {
    Start(Environment),
    Refused(String),
    /// A line for the user.
    Say(String),
    /// As in the keeper's request.
    Hold {
        clients: Vec<u32>,
        stopped: Vec<u32>,
    },
    Noted,
    Snapshot(Snapshot),
}

/// The variables with which the command joins its GPU.
#[derive(Debug, Default, Deserialize, Serialize)]
pub struct Environment {
    pub set: Vec<(String, String)>,
    /// The user's own values win over these.
    pub defaults: Vec<(String, String)>,
    /// A library to put first in `LD_PRELOAD`.
    pub preload: Option<String>,
}

#[derive(Debug, Default, Deserialize, Serialize)]
pub struct Snapshot {
    pub driver_version: String,
    /// In a tenant, `pod` is the run's PID and `container` its command.
    pub gpus: Vec<Gpu>,
    /// The runs that have no GPU yet, each with why.
    pub waiting: Vec<(Join, String)>,
    /// Why some run has no kill protection.
    pub unprotected: Option<String>,
}

pub fn line(message: &impl Serialize) -> String {
    serde_json::to_string(message).expect("no message has a map") + "\n"
}

pub fn send(mut stream: &UnixStream, message: &impl Serialize) -> io::Result<()> {
    stream.write_all(line(message).as_bytes())
}

/// Ends when the other side closes the connection. A message of a later release is skipped.
pub fn messages<T: DeserializeOwned>(stream: UnixStream) -> impl Iterator<Item = T> {
    BufReader::new(stream).lines().map_while(Result::ok).filter_map(|line| serde_json::from_str(&line).ok())
}
