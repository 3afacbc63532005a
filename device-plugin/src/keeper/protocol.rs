//! What the plugin and the keeper say to each other: one line of JSON, answered by one JSON value.
//!
//! A keeper outlives many upgrades of the plugin. Fields may be added, with defaults, and never changed.

use std::path::Path;

use serde::{Deserialize, Serialize};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::UnixStream,
};

/// Asks for a daemon on a GPU, and how it is.
#[derive(Debug, Default, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Request {
    pub gpu: String,
    pub hold_seconds: u64,
    /// Ends the daemon and its server, so that others start.
    #[serde(default)]
    pub restart: bool,
    /// Clients whose work MPS has stopped, so that their descriptors need be held only briefly.
    #[serde(default)]
    pub stopped: Vec<u32>,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Report {
    /// Clients can reach the daemon.
    pub up: bool,
    /// Why the last daemon ended or could not start.
    pub failure: Option<String>,
    /// Counts the fatal GPU errors and the ends of a server or daemon.
    pub incidents: u64,
    /// The latest of them.
    pub incident: Option<String>,
    /// Why clients' descriptors cannot be copied.
    pub unprotected: Option<String>,
    /// The living clients whose descriptors are held.
    pub held: Vec<u32>,
    /// The dead clients whose descriptors are still held. Their PIDs may be in use again.
    pub draining: Vec<u32>,
}

pub async fn ask(socket: &Path, request: &Request) -> anyhow::Result<Report> {
    let mut stream = UnixStream::connect(socket).await?;
    stream.write_all(format!("{}\n", serde_json::to_string(request)?).as_bytes()).await?;
    let mut answer = Vec::new();
    stream.read_to_end(&mut answer).await?;
    Ok(serde_json::from_slice(&answer)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_report_of_an_older_or_newer_keeper_can_be_read() {
        let report: Report = serde_json::from_str(r#"{"up":true,"held":[7],"later":1}"#).unwrap();
        assert_eq!(report, Report { up: true, held: vec![7], ..Report::default() });
    }
}
