//! `gpushare`: the front end to `gpushare_node` on a machine with no Kubernetes.
//!
//! A *run* is one `gpushare run` with all of its descendants. It stands where a cluster has a pod. Its processes:
//!
//! - `run::front` is the one that the user started. It passes signals on, and exits as the command does.
//! - `run::supervisor` is its child, and the command's parent. It holds the run's GPU descriptors.
//! - The [`daemon`] serves all runs of one user. It books memory, and runs MPS and each GPU's monitor.
//!
//! [`connection`] finds or starts the daemon, in the user's [`state`] folder, and [`protocol`] has their messages.
//! [`views`] asks it for `top` and `doctor`, and prints them with the kubectl plugin's code.

#![deny(unsafe_code)]

mod connection;
mod daemon;
mod processes;
mod protocol;
mod run;
mod settings;
mod state;
mod views;

use std::{env, ffi::OsString, process::ExitCode};

use clap::{CommandFactory, Parser};
use gpushare_node::health_check;
use kubectl_gpushare::machine::{self, Format, WatchOptions};

use self::settings::RunSettings;

/// The status of `env` and `timeout` when they fail themselves.
const FAILED: u8 = 125;

/// Runs programs on one NVIDIA GPU at the same time, each within its share.
#[derive(Parser)]
#[command(name = "gpushare", version, disable_help_subcommand = true)]
enum Arguments {
    /// Run a command on a GPU, beside your other runs
    ///
    /// The exit status is the command's; 125 if gpushare fails or finds no room, 126 if the command cannot be run, and
    /// 127 if it is not found.
    Run {
        #[command(flatten)]
        settings: RunSettings,
        /// The command and its arguments
        #[arg(required = true, trailing_var_arg = true)]
        command: Vec<OsString>,
    },
    /// Draw each GPU with your runs, and list their use, limit and a suggested size
    Top {
        #[command(flatten)]
        watch: WatchOptions,
        #[command(flatten)]
        output: Output,
    },
    /// Check the driver, MPS and each GPU, and give the cure for each failure
    Doctor(Output),
    /// Print a shell's completion script
    Completion { shell: clap_complete::Shell },
}

#[derive(clap::Args)]
struct Output {
    /// Print data instead of text
    #[arg(long, short, value_name = "FORMAT", ignore_case = true)]
    output: Option<Format>,
}

fn main() -> ExitCode {
    let first = env::args_os().nth(1).unwrap_or_default();
    let outcome = match first.to_str().unwrap_or_default() {
        // The program starts itself with these. They are kept out of the help and the completion.
        "check" => health_check::run_kernel().map(|()| ExitCode::SUCCESS),
        daemon::DETACH => daemon::detach(),
        daemon::SERVE => daemon::serve(),
        run::supervisor::NAME => run::supervisor::supervise(),
        run::witness::NAME => run::witness::answer(),
        _ => match Arguments::try_parse() {
            Ok(arguments) => obey(arguments),
            Err(error) if first == "run" && error.use_stderr() => {
                run::say_unprefixed(&error.to_string());
                return FAILED.into();
            }
            Err(error) => error.exit(),
        },
    };
    outcome.unwrap_or_else(|error| {
        run::say(&format!("{error:#}"));
        if first == "top" || first == "doctor" { ExitCode::FAILURE } else { FAILED.into() }
    })
}

fn obey(arguments: Arguments) -> anyhow::Result<ExitCode> {
    match arguments {
        Arguments::Run { settings, command } => run::front::run(settings, command),
        Arguments::Top { watch, output } => views::top(&watch, output.output),
        Arguments::Doctor(output) => views::doctor(output.output),
        Arguments::Completion { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "gpushare", &mut script);
            machine::print(&String::from_utf8(script)?).map(|_| ExitCode::SUCCESS)
        }
    }
}
