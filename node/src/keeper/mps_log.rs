//! Parses a line of the MPS daemon's log, to find new clients and faults.

#[derive(Debug, PartialEq)]
pub enum LogLine {
    /// A process is starting CUDA or making a context. It has no new work on the GPU yet.
    Client(u32),
    FatalError,
    ServerExited,
    /// Worth keeping in the keeper's own log.
    Notable,
    /// The echo of a query, or a step in a client's connecting or disconnecting.
    Noise,
}

const NOTABLE: [&str; 9] =
    ["Starting", "NEW SERVER", "Failed", "Error", "error", "Unable", "Could not", "Refusing", "requesting client"];

/// Reads a line such as `[2026-01-01 00:00:00.000 Control   641] NEW CLIENT 649 from user 0: Server already exists`.
///
/// The log echoes commands and process names, which clients control, so only the start of a message is trusted.
pub fn parse(line: &str) -> LogLine {
    let Some((_, message)) = line.strip_prefix('[').and_then(|line| line.split_once("] ")) else {
        return LogLine::Notable;
    };
    let words: Vec<_> = message.split_whitespace().take(9).collect();
    match words[..] {
        ["NEW", "CLIENT", pid, ..] => pid.parse().map_or(LogLine::Notable, LogLine::Client),
        // Up to driver 580, and from 590 on.
        ["Server", "is", "handling", "a", "fatal", "GPU", ..]
        | ["Server", "has", "begun", "teardown", "sequence", "to", "handle", "a", "fatal", ..] => LogLine::FatalError,
        ["Server", _, "exited", ..] => LogLine::ServerExited,
        _ if NOTABLE.iter().any(|word| message.contains(word)) => LogLine::Notable,
        _ => LogLine::Noise,
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::fixtures::seeded;

    fn logged(message: &str) -> LogLine {
        parse(&format!("[2026-12-25 14:39:06.621 Control   641] {message}"))
    }

    #[test]
    fn lines_of_driver_580() {
        assert_eq!(logged("NEW CLIENT 649 from user 0: Server already exists"), LogLine::Client(649));
        assert_eq!(logged("Server is handling a fatal GPU error."), LogLine::FatalError);
        assert_eq!(logged("Server 651 exited with status 0"), LogLine::ServerExited);
        assert_eq!(logged("Failed to accept client {PID: 713, Context ID: 0} with status 807"), LogLine::Notable);
        assert_eq!(logged("Cmd:get_server_list"), LogLine::Noise);
        assert_eq!(parse("An instance of this daemon is already running"), LogLine::Notable);
    }

    #[test]
    fn the_fault_line_of_drivers_590_and_595() {
        assert_eq!(logged("Server has begun teardown sequence to handle a fatal GPU error."), LogLine::FatalError);
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn an_echoed_command_is_never_an_event(
            text in r"(\] |\[| |NEW CLIENT 1|Server 2 exited|Server is handling a fatal GPU error|\PC){0,8}",
        ) {
            let line = logged(&format!("Cmd:{text}"));
            prop_assert!(matches!(line, LogLine::Noise | LogLine::Notable));
        }
    }
}
