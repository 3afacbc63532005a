//! Reads the process's compute limit, and hides MPS's cap from the driver.
//!
//! The environment stays as it is, so a child process that does not load this library has the plain cap.

use std::{
    env,
    ffi::{CStr, c_char},
    ptr,
};

use super::NO_LIMIT;
use crate::elf::File;

const CAP: &CStr = c"CUDA_MPS_ACTIVE_THREAD_PERCENTAGE";
/// Set where the share's limit would not be safe as a cap.
const LIMIT: &str = "GPUSHARE_BURST_LIMIT_PERCENT";

/// None if it is not a whole percentage, which leaves its meaning to the driver.
pub fn limit_percent() -> Option<u32> {
    let Some(text) = env::var_os(LIMIT).or_else(|| env::var_os(CAP.to_str().ok()?)) else { return Some(NO_LIMIT) };
    text.to_str()?.trim().parse().ok().filter(|percent| (1..=NO_LIMIT).contains(percent))
}

/// Redirects the driver's calls to `getenv`. Returns whether it could.
pub fn hide_from(libcuda: &File) -> bool {
    let ours = getenv as *const () as usize;
    let mut is_bound = false;
    libcuda.visit_imports(["getenv\0"], |import| {
        // SAFETY: the driver is running, so it is relocated, and the replacement has the type of `getenv`.
        unsafe { libcuda.bind(&import, ours) };
        is_bound |= libcuda.binding(&import) == Some(ours);
    });
    is_bound
}

unsafe extern "C" fn getenv(name: *const c_char) -> *mut c_char {
    // SAFETY: `getenv` takes a C string.
    unsafe { if CStr::from_ptr(name) == CAP { ptr::null_mut() } else { libc::getenv(name) } }
}
