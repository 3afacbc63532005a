//! The health check: a short-lived child runs a real kernel through MPS, as a container would, and checks the answer.
//!
//! The monitor's own process never starts CUDA, because as a client it would keep a faulted server in `FAULT`.

use std::{
    env,
    ffi::{CStr, OsStr},
    path::PathBuf,
    process::{self, Stdio},
    time::Duration,
};

use anyhow::{Context, ensure};
use async_trait::async_trait;
use cudarc::driver::{
    DriverError, result,
    sys::{self, CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MPS_ENABLED},
};
use gpushare_api::names::{COMPUTE_LIMIT_ENV, PIPE_DIRECTORY_ENV};
use tokio::process::Command;

use crate::{driver::Driver, running_time::timeout};

const CHECK_TIMEOUT: Duration = Duration::from_secs(30);
const THREADS: u32 = 64;

/// `out[i] = i * seed + seed`
const KERNEL: &CStr = c".version 6.0
.target sm_70
.address_size 64
.visible .entry check(.param .u64 out, .param .u32 seed)
{
    .reg .u32 %r<4>;
    .reg .u64 %rd<5>;
    ld.param.u64 %rd1, [out];
    ld.param.u32 %r1, [seed];
    cvta.to.global.u64 %rd2, %rd1;
    mov.u32 %r2, %tid.x;
    mad.lo.u32 %r3, %r2, %r1, %r1;
    mul.wide.u32 %rd3, %r2, 4;
    add.u64 %rd4, %rd2, %rd3;
    st.global.u32 [%rd4], %r3;
    ret;
}
";

#[async_trait]
pub trait HealthCheck: Send + Sync {
    /// Dropping the future cancels the check.
    async fn run(&self) -> anyhow::Result<()>;
}

/// Runs the current program again with the argument `check`, which must make it call [`run_kernel`].
pub struct KernelCheck {
    pub driver: Driver,
    pub client_dir: PathBuf,
}

#[async_trait]
impl HealthCheck for KernelCheck {
    async fn run(&self) -> anyhow::Result<()> {
        run_child(&self.driver, PIPE_DIRECTORY_ENV, self.client_dir.as_ref()).await
    }
}

/// As [`KernelCheck`], without MPS: for a GPU that is only given whole.
pub struct WholeGpuCheck {
    pub driver: Driver,
    pub uuid: String,
}

#[async_trait]
impl HealthCheck for WholeGpuCheck {
    async fn run(&self) -> anyhow::Result<()> {
        run_child(&self.driver, "CUDA_VISIBLE_DEVICES", self.uuid.as_ref()).await
    }
}

/// The variable tells the child which GPU to use.
async fn run_child(driver: &Driver, variable: &str, value: &OsStr) -> anyhow::Result<()> {
    // The program's path may lead to a newer release by now, or nowhere.
    let child = Command::from(driver.command("/proc/self/exe"))
        .arg0(env::args_os().next().unwrap_or_default())
        .arg("check")
        .env(variable, value)
        // A lower cap makes a smaller context. This one fits in the memory that is kept back, even on a full GPU.
        .env(COMPUTE_LIMIT_ENV, "10")
        .env("CUDA_CACHE_DISABLE", "1")
        .stdin(Stdio::null())
        .kill_on_drop(true)
        .output();
    let output = timeout(CHECK_TIMEOUT, child).await.with_context(|| format!("no answer in {CHECK_TIMEOUT:?}"))??;
    ensure!(output.status.success(), "{} ({})", String::from_utf8_lossy(&output.stderr).trim(), output.status);
    Ok(())
}

fn step<T>(name: &str, outcome: Result<T, DriverError>) -> anyhow::Result<T> {
    outcome.map_err(|DriverError(code)| anyhow::anyhow!("{name}: {code:?}"))
}

/// Runs the kernel on the one GPU that this process sees.
#[allow(unsafe_code)]
pub fn run_kernel() -> anyhow::Result<()> {
    let mut seed = process::id();
    let mut answer = [0u32; THREADS as usize];
    // SAFETY: every handle comes from the call before it, the parameters match the kernel's, and the kernel writes
    // THREADS words into an allocation of that size.
    unsafe {
        ensure!(sys::is_culib_present(), "libcuda.so.1 cannot be loaded");
        step("starting CUDA", result::init())?;
        let device = step("finding the GPU", result::device::get(0))?;
        let context = step("making a context", result::primary_ctx::retain(device))?;
        step("using the context", result::ctx::set_current(context))?;
        let attached = match result::device::get_attribute(device, CU_DEVICE_ATTRIBUTE_MPS_ENABLED) {
            // CUDA before 12.3 cannot say. The monitor still finds each process that is outside MPS.
            Err(DriverError(sys::CUresult::CUDA_ERROR_INVALID_VALUE)) => 1,
            answer => step("asking about MPS", answer)?,
        };
        ensure!(attached == 1 || env::var_os(PIPE_DIRECTORY_ENV).is_none(), "CUDA ran without MPS");

        let module = step("loading the kernel", result::module::load_data(KERNEL.as_ptr().cast()))?;
        let kernel = step("finding the kernel", result::module::get_function(module, c"check".into()))?;
        let mut out = step("allocating", result::malloc_sync(size_of_val(&answer)))?;
        let mut parameters = [(&raw mut out).cast(), (&raw mut seed).cast()];
        let stream = std::ptr::null_mut();
        step("launching", result::launch_kernel(kernel, (1, 1, 1), (THREADS, 1, 1), 0, stream, &mut parameters))?;
        step("running the kernel", result::ctx::synchronize())?;
        step("reading the answer", result::memcpy_dtoh_sync(&mut answer, out))?;
    }
    ensure!((1..).zip(answer).all(|(n, got)| got == seed.wrapping_mul(n)), "the kernel gave a wrong answer");
    Ok(())
}
