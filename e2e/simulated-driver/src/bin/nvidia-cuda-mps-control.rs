//! With `-f`, the MPS control daemon; with no option, sends it the commands on standard input.

use std::process::ExitCode;

use anyhow::{Context, Result, bail};
use simulated_driver::connection::Connection;
use simulated_driver::mps::{CONTROL_SOCKET, DaemonCall, PRIVILEGED_SOCKET, daemon, pipe_directory};

fn main() -> ExitCode {
    run().inspect_err(|error| eprintln!("{error:#}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

fn run() -> Result<()> {
    let (mut foreground, mut multi_user) = (false, false);
    for option in std::env::args().skip(1) {
        match option.as_str() {
            "-f" => foreground = true,
            "-M" | "-multiuser-server" => multi_user = true,
            _ => bail!("{option} is not simulated; the options are -f and -M"),
        }
    }
    if foreground { daemon::run(multi_user) } else { send_commands() }
}

fn send_commands() -> Result<()> {
    let connect = |socket| Connection::connect(&pipe_directory().join(socket)).ok();
    let connection = connect(PRIVILEGED_SOCKET).or_else(|| connect(CONTROL_SOCKET));
    let mut connection = connection.context("Cannot find MPS control daemon process")?;
    for line in std::io::stdin().lines() {
        let answer = connection.exchange::<String>(&DaemonCall::Command(line?)).ok();
        print!("{}", answer.context("Lost the connection to the MPS control daemon")?);
    }
    Ok(())
}
