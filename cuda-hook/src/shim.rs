//! Loads the library of `cuda-shim/`, which lies beside this one and starts from its constructor.

use std::ffi::{CStr, c_char, c_int, c_void};

// A weak reference to `dlopen`, which stable Rust cannot declare. See build.rs too.
std::arch::global_asm!(
    ".weak dlopen",
    ".pushsection .data.rel.ro.gpushare_weak, \"aw\"",
    ".balign 8",
    ".globl gpushare_dlopen",
    ".hidden gpushare_dlopen",
    "gpushare_dlopen: .8byte dlopen",
    ".popsection",
);
unsafe extern "C" {
    safe static gpushare_dlopen: Option<unsafe extern "C" fn(*const c_char, c_int) -> *mut c_void>;
}

/// If it does not load, as on a glibc that is too old for it, the program runs without it.
pub fn load_if_wanted() {
    let (Some(dlopen), Some(folder)) = (gpushare_dlopen, own_folder()) else { return };
    let is_on = |name| variable(name).is_some_and(|switch| switch.eq_ignore_ascii_case(b"on"));
    if !(is_on(c"GPUSHARE_LEAN_KERNELS") || is_on(c"GPUSHARE_BUSY_TIME") || is_on(c"GPUSHARE_COMPUTE_BURST")) {
        return;
    }
    let mut path = [0; libc::PATH_MAX as usize];
    // SAFETY: the format matches its arguments, and `snprintf` ends the path with a zero.
    unsafe {
        let format = c"%.*slibgpushare_cuda_shim.so".as_ptr();
        libc::snprintf(path.as_mut_ptr(), path.len(), format, folder.len() as c_int, folder.as_ptr());
        if dlopen(path.as_ptr(), libc::RTLD_NOW).is_null() {
            // A call that succeeds clears the error, which `dlerror` would give to the program.
            dlopen(std::ptr::null(), libc::RTLD_LAZY);
        }
    }
}

fn own_folder() -> Option<&'static [u8]> {
    variable(c"CUDA_INJECTION64_PATH")?.strip_suffix(b"libgpushare_cuda_hook.so")
}

fn variable(name: &CStr) -> Option<&'static [u8]> {
    // SAFETY: a value that is not null is a C string, and glibc never frees one.
    unsafe {
        let value = libc::getenv(name.as_ptr());
        (!value.is_null()).then(|| CStr::from_ptr(value).to_bytes())
    }
}
