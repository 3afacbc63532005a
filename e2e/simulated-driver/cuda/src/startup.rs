//! What `cuInit` does before it connects to MPS, and what it says there.

use std::ffi::{CString, c_int, c_void};
use std::os::unix::ffi::OsStringExt;

use simulated_driver::cards::DRIVER_VERSION;
use simulated_driver::connection::own_file;
use simulated_driver::mps::DaemonCall;

/// Calls the library in `CUDA_INJECTION64_PATH`. A real driver goes on if it is missing or reports a failure.
pub fn inject() {
    let Some(path) = std::env::var_os("CUDA_INJECTION64_PATH").and_then(|path| CString::new(path.into_vec()).ok())
    else {
        return;
    };
    // SAFETY: whoever sets the variable vouches for the library and for the type of this function.
    unsafe {
        let library = libc::dlopen(path.as_ptr(), libc::RTLD_NOW);
        if !library.is_null() {
            let function = libc::dlsym(library, c"InitializeInjection".as_ptr());
            if let Some(function) = std::mem::transmute::<*mut c_void, Option<extern "C" fn() -> c_int>>(function) {
                function();
            }
        }
    }
}

/// A copy of this library whose file name has a later version stands for a forward-compatible `libcuda`.
pub fn greeting() -> DaemonCall {
    let branch = |version: &str| version.split('.').next()?.parse::<u32>().ok();
    let own = own_file().ok().and_then(|file| branch(file.file_name()?.to_str()?.strip_prefix("libcuda.so.")?));
    if own > branch(DRIVER_VERSION) { DaemonCall::NewerClient } else { DaemonCall::NewClient }
}
