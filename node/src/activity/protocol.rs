//! The messages of the activity socket, whose other end is the library of `cuda-shim/`. A pod keeps the library that it
//! started with, so the protocol can only gain messages, and each side ignores those that it does not know.
//!
//! The process sends lines. The node sends single bytes, and only to a process that can burst.

use std::time::Duration;

/// The time that one bit of [`Message::Busy`] stands for.
pub const SLOT: Duration = Duration::from_millis(10);
pub const MAX_LINE_BYTES: u64 = 64;

/// The process may use every SM for the next second, or until it is sent [`KEEP_LIMIT`].
pub const BURST: u8 = b'b';
pub const KEEP_LIMIT: u8 = b'l';
/// Plus the position of the process's partition.
pub const POSITION: u8 = 128;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Message {
    /// `burst LIMIT [POSITION]`: it runs without MPS's cap, and keeps to `limit` percent of the SMs by itself. They begin
    /// `position` percent into the GPU's SMs, if it has been told that before.
    CanBurst { limit: u8, position: Option<u8> },
    /// `active`: it has launched work.
    Active,
    /// `idle`: it has had no work for a second.
    Idle,
    /// `busy WINDOW SLOTS`: a bit for each of 32 slots in which it had work. Windows count from the monotonic clock's zero.
    Busy { window: u64, slots: u32 },
    /// `unconfined LAUNCHES`: that many more launches had every SM although a neighbour was busy.
    Unconfined { launches: u64 },
}

impl Message {
    pub fn parse(line: &str) -> Option<Self> {
        let percent = |text: &str| text.parse().ok().filter(|percent| *percent <= 100);
        Some(match line.split_whitespace().collect::<Vec<_>>()[..] {
            ["burst", limit, ref rest @ ..] => Self::CanBurst {
                limit: percent(limit)?,
                position: rest.first().and_then(|text| percent(text)).map(|position| position % 100),
            },
            ["active"] => Self::Active,
            ["idle"] => Self::Idle,
            ["busy", window, slots] => Self::Busy { window: window.parse().ok()?, slots: slots.parse().ok()? },
            ["unconfined", launches] => Self::Unconfined { launches: launches.parse().ok()? },
            _ => return None,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_that_is_new_or_out_of_range_is_ignored() {
        assert_eq!(Message::parse("burst 76 25\n"), Some(Message::CanBurst { limit: 76, position: Some(25) }));
        assert_eq!(Message::parse("busy 7 4294967295\n"), Some(Message::Busy { window: 7, slots: u32::MAX }));
        for line in ["", "burst 101", "busy 7 4294967296", "busy 7", "unconfined -1", "temperature 60"] {
            assert_eq!(Message::parse(line), None, "{line}");
        }
    }
}
