//! What the device plugin sends to a pod's sidecar, over a Unix socket.
//!
//! Each line is a keyword, a space and text for people. An update is any number of `note` lines and then one of
//! `ready`, `unready` or `pending`. The plugin sends a whole update whenever a part of it changes, and the sidecar
//! sends nothing.
//!
//! A sidecar keeps running through many upgrades of the plugin. So these four keywords never change, and a sidecar
//! skips a line whose keyword it does not know.

use std::fmt;

/// The socket's name, in the folder that a sidecar has at [`crate::names::NODE_MOUNT`].
pub const SOCKET_NAME: &str = "plugin.sock";
/// In the sidecar: the port that it keeps open while the pod is ready. Without it, the probe runs a command.
pub const READINESS_PORT_ENV: &str = "GPUSHARE_READINESS_PORT";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Readiness {
    Ready,
    Unready,
    /// The plugin does not know yet. The pod stays as it is.
    Pending,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Message {
    /// Something for the sidecar's log.
    Note(String),
    /// Whether the pod's GPU works, and why.
    Status(Readiness, String),
}

impl Message {
    /// `None` for a keyword that only a later release knows.
    pub fn parse(line: &str) -> Option<Self> {
        let (keyword, text) = line.split_once(' ')?;
        let readiness = match keyword {
            "note" => return Some(Self::Note(text.into())),
            "ready" => Readiness::Ready,
            "unready" => Readiness::Unready,
            "pending" => Readiness::Pending,
            _ => return None,
        };
        Some(Self::Status(readiness, text.into()))
    }
}

/// The line, with its newline. Control characters become spaces, so that no text can start a line of its own.
impl fmt::Display for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (keyword, text) = match self {
            Self::Note(text) => ("note", text),
            Self::Status(Readiness::Ready, text) => ("ready", text),
            Self::Status(Readiness::Unready, text) => ("unready", text),
            Self::Status(Readiness::Pending, text) => ("pending", text),
        };
        writeln!(f, "{keyword} {}", text.replace(char::is_control, " "))
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    #[test]
    fn each_line_of_release_0_1_is_read_and_written_alike() {
        for line in ["note a b", "ready a b", "unready a b", "pending a b"] {
            assert_eq!(Message::parse(line).unwrap().to_string(), format!("{line}\n"));
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn the_first_word_alone_decides(text in r"(ready | |\PC){0,9}") {
            prop_assert_eq!(Message::parse(&format!("note {text}")), Some(Message::Note(text.clone())));
            prop_assert_eq!(Message::parse(&format!("later {text}")), None);
            let unready = Message::parse(&format!("unready {text}"));
            prop_assert_eq!(unready, Some(Message::Status(Readiness::Unready, text)));
        }
    }
}
