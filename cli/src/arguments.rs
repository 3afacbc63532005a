//! The command line.

use clap::Parser;

use crate::{cluster::Connection, doctor, terminal::Format, top};

/// Shows who is on each GPU, and diagnoses what is wrong.
#[derive(Parser)]
#[command(name = "kubectl-gpushare", bin_name = "kubectl gpushare", version, disable_help_subcommand = true)]
pub struct Arguments {
    #[command(subcommand)]
    pub command: Command,
    /// Print data instead of text
    #[arg(long, short, global = true, value_name = "FORMAT", ignore_case = true)]
    pub output: Option<Format>,
    #[command(flatten)]
    pub connection: Connection,
}

#[derive(clap::Subcommand)]
pub enum Command {
    /// Draw each GPU with its tenants, and list pods with their use, limit and a suggested size
    Top(top::Options),
    /// Check the chain from the driver to a pod, and give the cure for each failure
    Doctor(doctor::Options),
    /// Print a shell's completion script for kubectl-gpushare
    ///
    /// To complete `kubectl gpushare`, put a link to this program named kubectl_complete-gpushare on your PATH.
    Completion { shell: clap_complete::Shell },
}
