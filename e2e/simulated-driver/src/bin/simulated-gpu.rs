use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::{Args, Parser};
use simulated_driver::connection::{Connection, KERNEL_SOCKET};
use simulated_driver::protocol::{DriverRequest, GpuSnapshot, Injection, MIB};
use simulated_driver::{cards, install, kernel};

const DEFAULT_DRIVER: &str = "/run/nvidia/driver";

/// Installs, runs and breaks simulated NVIDIA GPUs.
#[derive(Parser)]
enum Command {
    /// Lay out DIR/lib64 and DIR/bin, and make the device nodes in a private /dev.
    Install {
        #[arg(default_value = DEFAULT_DRIVER)]
        dir: PathBuf,
        /// Sizes in GiB, with counts and models if wanted: 4x16, or 24,48, or 2x16:A10,80:H100.
        #[arg(long, default_value = "16")]
        gpus: String,
    },
    /// Stand in for the kernel driver. Run it in the node's PID namespace.
    Serve {
        #[arg(default_value = DEFAULT_DRIVER)]
        dir: PathBuf,
    },
    /// Show the GPUs and who holds their memory. Fails while the driver is not served.
    List {
        #[arg(default_value = DEFAULT_DRIVER)]
        dir: PathBuf,
    },
    /// Give every process on the GPU error 700, as an illegal address does.
    Fault(Target),
    /// Make the GPU fall off the bus, until it is restored.
    Lose(Target),
    /// Raise an Xid. One that applications do not cause also breaks the GPU, until it is restored.
    Xid {
        #[command(flatten)]
        target: Target,
        #[arg(long, default_value_t = 48)]
        code: u64,
    },
    /// Repair a lost or broken GPU.
    Restore(Target),
}

#[derive(Args)]
struct Target {
    /// The GPU's index, as `list` shows it.
    index: usize,
    #[arg(default_value = DEFAULT_DRIVER)]
    dir: PathBuf,
}

fn main() -> Result<()> {
    match Command::parse() {
        Command::Install { dir, gpus } => {
            let host = std::fs::read_to_string("/proc/sys/kernel/hostname")?;
            install::install(&dir, &cards::parse(&gpus, host.trim())?)
        }
        Command::Serve { dir } => kernel::serve(&dir),
        Command::List { dir } => list(&dir),
        Command::Fault(target) => inject(&target, Injection::Fault),
        Command::Lose(target) => inject(&target, Injection::Lose),
        Command::Xid { target, code } => inject(&target, Injection::Xid(code)),
        Command::Restore(target) => inject(&target, Injection::Restore),
    }
}

fn connect(driver: &Path) -> Result<Connection> {
    Connection::connect(&driver.join(KERNEL_SOCKET))
        .with_context(|| format!("no simulated driver is served in {}; run `simulated-gpu serve`", driver.display()))
}

fn inject(target: &Target, injection: Injection) -> Result<()> {
    connect(&target.dir)?
        .request(DriverRequest::Inject { gpu: target.index, injection })
        .with_context(|| format!("cannot reach GPU {}; `simulated-gpu list` shows the indexes", target.index))
}

fn list(driver: &Path) -> Result<()> {
    for gpu in connect(driver)?.request::<Vec<GpuSnapshot>>(DriverRequest::Gpus)? {
        let (card, lost) = (&gpu.card, if gpu.lost { "  lost" } else { "" });
        let (used, total) = (gpu.used() / MIB, card.bytes / MIB);
        println!(
            "{}  {}  {}  minor {}  {used} of {total} MiB{lost}",
            gpu.index,
            card.uuid_text(),
            card.name,
            card.minor
        );
        for process in &gpu.processes {
            let kind = if process.mps_client { "MPS client" } else { "process" };
            println!("   {kind} {}  {} MiB", process.pid, process.bytes / MIB);
        }
    }
    Ok(())
}
