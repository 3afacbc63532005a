//! Steps between an unmodified program and NVIDIA's libraries. The library of `cuda-hook/` loads this one as a process
//! starts CUDA. It exports nothing.
//!
//! - `lean` has cuBLAS choose kernels for few SMs when a product is small.
//! - `activity` tells the node when the process has work on the GPU.
//! - `burst` lets it use every SM while its neighbours are idle.
//!
//! The last two see the program's calls to the driver through `hooks`. `driver` has the driver's functions, `elf` reads
//! loaded files, and `fork` guards forks.

mod activity;
mod burst;
mod driver;
mod elf;
mod fork;
mod hooks;
mod lean;
mod streams;

use std::{
    env,
    ops::ControlFlow::{Break, Continue},
    sync::{Mutex, MutexGuard, PoisonError},
    thread,
    time::Duration,
};

#[used]
#[unsafe(link_section = ".init_array")]
static ON_LOAD: extern "C" fn() = on_load;

/// Runs inside `cuInit`, so it may not call the driver.
extern "C" fn on_load() {
    if !fork::register_handlers() {
        return;
    }
    if is_on("GPUSHARE_LEAN_KERNELS") {
        lean::start();
    }
    let wants_burst = is_on("GPUSHARE_COMPUTE_BURST");
    let socket = env::var_os("GPUSHARE_ACTIVITY_SOCKET").filter(|_| wants_burst || is_on("GPUSHARE_BUSY_TIME"));
    let Some(socket) = socket else { return };
    let mut is_hooked = false;
    fork::between_forks(|| {
        elf::visit_files(|file| {
            if file.soname() != Some(c"libcuda.so.1") {
                return Continue(());
            }
            driver::find_functions(&file);
            is_hooked = hooks::for_activity().install(&file);
            if is_hooked && wants_burst && driver::has_green_contexts() && hooks::for_graphs().install(&file) {
                burst::start(&file);
            }
            Break(())
        });
    });
    if is_hooked {
        driver::keep_loaded();
        activity::start(socket.into());
    }
}

fn is_on(switch: &str) -> bool {
    env::var_os(switch).is_some_and(|value| value.eq_ignore_ascii_case("on"))
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Gives up after a second: a program may exit because a call hangs, or in a signal handler that has interrupted us.
fn lock_at_exit<T>(mutex: &Mutex<T>) -> Option<MutexGuard<'_, T>> {
    (0..1000).find_map(|_| mutex.try_lock().inspect_err(|_| thread::sleep(Duration::from_millis(1))).ok())
}

/// Nanoseconds on a clock that all of the machine's processes share.
fn now() -> u64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the pointer is to a `timespec`.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut time) };
    time.tv_sec.unsigned_abs() * SECOND + time.tv_nsec.unsigned_abs()
}

const SECOND: u64 = 1_000_000_000;
