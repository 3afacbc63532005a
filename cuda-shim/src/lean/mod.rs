//! Lean kernels: gives small matrix products an SM count target, so that they leave room for other pods' kernels.
//!
//! It redirects the calls that loaded files make to some of cuBLAS's functions, and to `dlsym`. cuDNN needs no more than
//! that, since it looks up cuBLASLt for its matrix products.
//!
//! - `target` decides which products get a target, on which GPUs and with which versions of cuBLAS.
//! - `cublas` and `cublas_lt` hold the replacements, and `redirect` puts them in place.
//! - `library` keeps the real functions, and `device` asks the driver about the GPU.

mod cublas;
mod cublas_lt;
mod device;
mod library;
mod redirect;
mod target;

pub fn start() {
    redirect::new_files();
}
