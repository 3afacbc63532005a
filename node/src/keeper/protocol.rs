//! The keeper's socket protocol: a [`DaemonRequest`] as one line of JSON, answered by a [`DaemonStatus`].
//!
//! A keeper keeps running through many upgrades of the plugin. So fields may be added, with defaults, but never
//! changed.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::state_dir::DaemonId;

/// Texts of [`DaemonStatus::incident`], which are shown to users. Quarantine looks for the first, so it cannot change.
pub const FATAL_GPU_ERROR: &str = "a process caused a fatal GPU error";
pub const SERVER_EXITED: &str = "the MPS server exited";
pub const DAEMON_EXITED: &str = "the MPS daemon exited";

/// Starts the shared MPS daemon for a GPU unless it has one, and asks for its status.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct DaemonRequest {
    /// The GPU's UUID.
    pub gpu: String,
    /// How long to hold a dead client's descriptors.
    pub hold_seconds: u64,
    /// Kills the daemon and its server, so that new ones start.
    #[serde(default)]
    pub restart: bool,
    /// Clients whose work MPS has stopped, so that their descriptors need be held only briefly.
    #[serde(default)]
    pub stopped: Vec<u32>,
    /// Processes whose descriptors to hold, whether or not a daemon has logged them.
    #[serde(default)]
    pub clients: Vec<u32>,
    /// The extra daemons to run: any others are stopped. `None` leaves them as they are.
    #[serde(default)]
    pub extra_daemons: Option<BTreeSet<DaemonId>>,
    /// As `restart`, for extra daemons.
    #[serde(default)]
    pub restart_extra: Vec<DaemonId>,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct DaemonStatus {
    /// Clients can reach the daemon.
    pub up: bool,
    /// Why the last daemon exited or could not start.
    pub failure: Option<String>,
    /// Counts the fatal GPU errors and the exits of a server or daemon.
    pub incidents: u64,
    /// The latest of them.
    pub incident: Option<String>,
    /// Why clients' descriptors cannot be copied.
    pub unprotected: Option<String>,
    /// The living clients whose descriptors are held.
    pub held: Vec<u32>,
    /// The dead clients whose descriptors are still held. Their PIDs may be in use again.
    pub draining: Vec<u32>,
    /// The living processes that this daemon has logged as clients, with or without a context.
    pub connected: Vec<u32>,
    /// The GPU's extra daemons. `None`: the keeper is of release 0.1, which cannot run any. The fields about
    /// descriptors cover their clients too, and are set only in the outer status.
    pub extra_daemons: Option<BTreeMap<DaemonId, DaemonStatus>>,
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_messages_of_release_0_1_keep_their_meaning() {
        let request = DaemonRequest {
            gpu: "GPU-0".into(),
            hold_seconds: 5,
            restart: true,
            stopped: vec![7],
            ..Default::default()
        };
        let sent = serde_json::to_value(request).unwrap();
        let old_request = json!({"gpu": "GPU-0", "holdSeconds": 5, "restart": true, "stopped": [7]});
        let old_status = json!({
            "up": true, "failure": "a", "incidents": 2, "incident": "b", "unprotected": "c",
            "held": [7], "draining": [8],
        });
        let read = serde_json::to_value(serde_json::from_value::<DaemonStatus>(old_status.clone()).unwrap()).unwrap();
        for (old, new) in [(old_request, sent), (old_status, read)] {
            old.as_object().unwrap().iter().for_each(|(field, value)| assert_eq!(&new[field], value, "{field}"));
        }
    }

    #[test]
    fn the_status_of_an_older_or_newer_keeper_can_be_read() {
        let status: DaemonStatus = serde_json::from_str(r#"{"up":true,"held":[7],"later":1}"#).unwrap();
        assert_eq!(status, DaemonStatus { up: true, held: vec![7], ..DaemonStatus::default() });
    }
}
