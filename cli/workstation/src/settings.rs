//! The flags of `gpushare run`, which are a GpuShare's fields. Field comments become the help.

use clap::ValueEnum;
use gpushare_api::{Size, memory::CONTEXT_MIB};
use serde::{Deserialize, Serialize};

#[derive(clap::Args, Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct RunSettings {
    /// GPU memory for all of the command's processes together, such as 4Gi. It is kept for the run, and rounded up to
    /// whole GiB [default: what other runs leave, with none kept]
    #[arg(long, value_name = "SIZE")]
    pub memory: Option<Size>,
    /// A limit for each CUDA process
    #[arg(long, value_name = "SIZE")]
    pub memory_per_process: Option<Size>,
    /// The most of the GPU's multiprocessors that one process may use. It is lowered if cuBLAS would give wrong results
    /// under it [default: 50, or more for a large share]
    #[arg(long, value_name = "PERCENT", value_parser = percent)]
    pub compute_limit: Option<u32>,
    /// Use all of the GPU's multiprocessors while the other runs are idle. Any compute limit is then safe
    #[arg(long)]
    pub compute_burst: bool,
    /// The kernels of a low run yield to those of the others
    #[arg(long, value_name = "PRIORITY", ignore_case = true)]
    pub compute_priority: Option<Priority>,
    /// How Python starts child processes, which cannot use CUDA after a fork [default: auto]
    #[arg(long, value_name = "MODE", ignore_case = true)]
    pub python_spawn: Option<PythonSpawn>,
    /// The GPUs to choose from, with commas between: indexes as in nvidia-smi, UUIDs, or models such as H100
    /// [default: CUDA_VISIBLE_DEVICES, or all]
    #[arg(long, value_name = "GPUS")]
    pub gpu: Option<String>,
    /// If no GPU has room, wait until one has
    #[arg(long)]
    pub wait: bool,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize, ValueEnum)]
pub enum Priority {
    Normal,
    Low,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize, ValueEnum)]
pub enum PythonSpawn {
    Auto,
    Strict,
    Always,
    Never,
}

fn percent(text: &str) -> Result<u32, &'static str> {
    let number = text.strip_suffix('%').unwrap_or(text).parse().ok();
    number.filter(|percent| (1..=100).contains(percent)).ok_or("write a whole number from 1 to 100")
}

impl RunSettings {
    pub fn gib(&self) -> Option<u32> {
        self.memory.as_ref().map(Size::gib)
    }

    pub fn check(&self) -> anyhow::Result<()> {
        let Some(each) = &self.memory_per_process else { return Ok(()) };
        anyhow::ensure!(
            self.memory.as_ref().is_none_or(|all| each.bytes() <= all.bytes()),
            "--memory-per-process is more than --memory, which is for all processes together: lower it or raise --memory"
        );
        anyhow::ensure!(
            each.mib() > CONTEXT_MIB,
            "--memory-per-process {each} leaves nothing beside a process's CUDA context, of about {CONTEXT_MIB}Mi: raise it"
        );
        Ok(())
    }
}
