//! Asks the driver whether this process's GPU is one on which products get a target.

use std::{
    ffi::{CStr, c_int},
    sync::OnceLock,
};

use crate::{
    library::{Library, cached},
    target,
};

const MULTIPROCESSOR_COUNT: c_int = 16;

/// Whether products get a target on this GPU. A program that has a cuBLAS handle has started CUDA, so this never does.
pub fn takes_targets() -> bool {
    static ANSWER: OnceLock<bool> = OnceLock::new();
    cached(&ANSWER, ask) == Some(&true)
}

fn ask() -> Option<bool> {
    let driver = Library::loaded(c"libcuda.so.1")?;
    let (mut devices, mut sms, mut name) = (0, 0, [0; 256]);
    // SAFETY: these are the documented types, and each pointer is to as much memory as the call writes.
    let results = unsafe {
        let get_count: unsafe extern "C" fn(*mut c_int) -> c_int = driver.function(c"cuDeviceGetCount")?;
        let get_name: unsafe extern "C" fn(*mut u8, c_int, c_int) -> c_int = driver.function(c"cuDeviceGetName")?;
        let get_attribute: unsafe extern "C" fn(*mut c_int, c_int, c_int) -> c_int =
            driver.function(c"cuDeviceGetAttribute")?;
        [
            get_count(&mut devices),
            get_name(name.as_mut_ptr(), name.len() as c_int, 0),
            get_attribute(&mut sms, MULTIPROCESSOR_COUNT, 0),
        ]
    };
    let name = CStr::from_bytes_until_nul(&name).ok()?.to_string_lossy();
    // A share has one GPU.
    (results == [0; 3]).then(|| devices == 1 && target::applies_to_gpu(&name, sms))
}
