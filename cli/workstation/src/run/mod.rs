//! The processes of one `gpushare run`: the [`front`], its [`witness`] and the [`supervisor`], and what they send each
//! other.

pub mod front;
mod shared_memory;
pub mod supervisor;
pub mod witness;

use std::{
    ffi::OsString,
    io::{self, Write},
};

use serde::{Deserialize, Serialize};

use crate::settings::RunSettings;

/// The front's only message. If it closes the connection while the command runs, it has been killed.
#[derive(Deserialize, Serialize)]
struct Order {
    settings: RunSettings,
    command: Vec<OsString>,
    front_pid: u32,
}

/// From the supervisor to the front.
#[derive(Deserialize, Serialize)]
enum Progress {
    Started {
        pid: u32,
    },
    /// With a status as `wait` gives it.
    Exited {
        status: i32,
    },
}

/// Tells the user of trouble, in one line. A command line in it stays text.
pub fn say(text: &str) {
    say_unprefixed(&format!("gpushare: {}\n", kubectl_gpushare::machine::plain(text)));
}

pub fn say_unprefixed(text: &str) {
    // The terminal may have been closed.
    let _ = io::stderr().write_all(text.as_bytes());
}
