//! Lean kernels: gives small matrix products an SM count target, so that they leave room for other pods' kernels.
//!
//! The library of `cuda-hook/` loads this one as a process starts CUDA. It exports nothing. It redirects the calls that
//! loaded files make to some of cuBLAS's functions, and to `dlsym`. cuDNN needs no more than that, since it looks up
//! cuBLASLt for its matrix products.
//!
//! - `target` decides which products get a target, on which GPUs and with which versions of cuBLAS.
//! - `cublas` and `cublas_lt` hold the replacements.
//! - `redirect` puts them in place, through the table entries that `elf` finds.
//! - `library` keeps the real functions, `device` asks the driver about the GPU, and `fork` guards forks.

mod cublas;
mod cublas_lt;
mod device;
mod elf;
mod fork;
mod library;
mod redirect;
mod target;

#[used]
#[unsafe(link_section = ".init_array")]
static ON_LOAD: extern "C" fn() = on_load;

extern "C" fn on_load() {
    if fork::register_handlers() {
        redirect::new_files();
    }
}
