//! `gpushare top` and `gpushare doctor`. They ask the daemon, and print its answer with the kubectl plugin's code.

use std::process::ExitCode;

use anyhow::{Context, Result, anyhow};
use kubectl_gpushare::machine::{self, Format, Machine, WatchOptions};

use crate::{
    connection::Connection,
    protocol::{self, FromDaemon, Snapshot, ToDaemon},
    state::StateFolder,
};

/// The inner error says why there are no GPUs.
fn next(connection: &mut Connection) -> Result<Result<Machine, String>> {
    match connection.messages.next().context("gpushare's daemon was killed")? {
        FromDaemon::Snapshot(Snapshot { driver_version, gpus, waiting, unprotected }) => {
            let name = rustix::system::uname().nodename().to_string_lossy().into_owned();
            let waiting = waiting.into_iter().map(|(run, why)| (run.pid, format!("{}: {why}", run.command))).collect();
            Ok(Ok(Machine { name, driver_version, gpus, waiting, unprotected }))
        }
        FromDaemon::Refused(why) => Ok(Err(why)),
        _ => next(connection),
    }
}

pub fn top(watch: &WatchOptions, format: Option<Format>) -> Result<ExitCode> {
    let request = ToDaemon::Show { check: false };
    let (mut connection, mut is_asked) = (Connection::open(&StateFolder::of_user()?, &request)?, true);
    let ask = async || {
        if !std::mem::take(&mut is_asked) {
            protocol::send(&connection.stream, &request)?;
        }
        next(&mut connection)?.map_err(|why| anyhow!(why))
    };
    tokio::runtime::Builder::new_current_thread().enable_time().build()?.block_on(machine::top(ask, watch, format))?;
    Ok(ExitCode::SUCCESS)
}

pub fn doctor(format: Option<Format>) -> Result<ExitCode> {
    let mut connection = Connection::open(&StateFolder::of_user()?, &ToDaemon::Show { check: true })?;
    machine::doctor(next(&mut connection)?, format)
}
