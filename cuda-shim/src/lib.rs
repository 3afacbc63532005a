//! Lean kernels: gives small matrix products an SM count target, so that they leave room for other pods' kernels.
//!
//! The library of `cuda-hook/` loads this one as a process starts CUDA. It exports nothing. It redirects the calls that
//! loaded files make to some of cuBLAS's functions, and to `dlsym`. cuDNN needs no more than that, since it looks up
//! cuBLASLt for its matrix products.
//!
//! - `target` decides which products get a target, on which GPUs and with which versions of cuBLAS.
//! - `cublas` and `cublas_lt` hold the replacements.
//! - `redirect` puts them in place, through the table entries that `elf` finds.
//! - `library` finds the real functions, and `device` asks the driver about the GPU.

mod cublas;
mod cublas_lt;
mod device;
mod elf;
mod library;
mod redirect;
mod target;

use std::sync::atomic::{AtomicBool, Ordering};

static IS_FORKED: AtomicBool = AtomicBool::new(false);

/// A forked child cannot use CUDA, and may have inherited a lock that is held. There we only pass calls on.
fn is_forked() -> bool {
    IS_FORKED.load(Ordering::Relaxed)
}

#[used]
#[unsafe(link_section = ".init_array")]
static ON_LOAD: extern "C" fn() = on_load;

extern "C" fn on_load() {
    extern "C" fn in_child() {
        IS_FORKED.store(true, Ordering::Relaxed);
    }
    // SAFETY: the handler only sets a flag, and this library is never unloaded.
    if unsafe { libc::pthread_atfork(None, None, Some(in_child)) } == 0 {
        redirect::new_files();
        // SAFETY: it takes no argument. It clears any error of ours, which the program would otherwise be given.
        unsafe { libc::dlerror() };
    }
}
