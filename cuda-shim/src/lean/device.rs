//! Asks the driver whether this process's GPU is one on which products get a target.

#![allow(non_snake_case, reason = "the names are the driver's")]

use std::{
    ffi::{CStr, c_int},
    sync::OnceLock,
};

use super::{
    library::{Status, real_functions},
    target,
};
use crate::fork;

const MULTIPROCESSOR_COUNT: c_int = 16;

real_functions! {
    c"libcuda.so.1":
    cuDeviceGetCount(*mut c_int);
    cuDeviceGetName(*mut u8, c_int, c_int);
    cuDeviceGetAttribute(*mut c_int, c_int, c_int);
}

/// The SMs that the process may use, if its products get a target.
pub fn usable_sms() -> Option<i32> {
    static ANSWER: OnceLock<Option<i32>> = OnceLock::new();
    (!fork::is_child()).then_some(())?;
    *ANSWER.get().or_else(|| ask().map(|answer| ANSWER.get_or_init(|| answer)))?
}

/// None until CUDA has started.
fn ask() -> Option<Option<i32>> {
    let driver = real()?;
    let (mut devices, mut sms, mut name) = (0, 0, [0; 256]);
    // SAFETY: each pointer is to as much memory as the call writes.
    let results = unsafe {
        [
            (driver.cuDeviceGetCount)(&mut devices),
            (driver.cuDeviceGetName)(name.as_mut_ptr(), name.len() as c_int, 0),
            (driver.cuDeviceGetAttribute)(&mut sms, MULTIPROCESSOR_COUNT, 0),
        ]
    };
    let name = CStr::from_bytes_until_nul(&name).ok()?.to_string_lossy();
    // A share has one GPU.
    (results == [0; 3]).then(|| (devices == 1 && target::applies_to_gpu(&name)).then_some(sms))
}
