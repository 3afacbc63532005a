//! The command line.

use clap::Parser;

use crate::{cluster::Connection, defrag, doctor, gpu, terminal::Format, top};

/// Shows who is on each GPU, diagnoses what is wrong, and manages single GPUs.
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
    /// Keep new pods off one GPU. Those on it keep running
    Cordon(gpu::Options),
    /// Let one GPU take new pods again, and end its drain
    Uncordon(gpu::Options),
    /// Cordon one GPU, have its pods evicted within their disruption budgets, and wait until it is empty
    Drain(gpu::DrainOptions),
    /// Keep one GPU for the pods of one namespace
    Reserve(gpu::ReserveOptions),
    /// Let one GPU take pods of any namespace again
    Unreserve(gpu::Options),
    /// Show the fewest pods to move so that a waiting pod fits, and with --apply, move them
    ///
    /// It moves only pods of a Deployment, ReplicaSet or StatefulSet, of no higher priority than the waiting pod, within
    /// their disruption budgets, and only if another GPU has room for each.
    Defrag(defrag::Options),
    /// Print a shell's completion script for kubectl-gpushare
    ///
    /// To complete `kubectl gpushare`, put a link to this program named kubectl_complete-gpushare on your PATH.
    Completion { shell: clap_complete::Shell },
}
