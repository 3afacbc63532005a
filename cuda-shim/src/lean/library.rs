//! Keeps the addresses of a library's real functions, read from its own symbol table.

use std::{
    ffi::{CStr, c_int},
    ops::ControlFlow::{Break, Continue},
    sync::atomic::{AtomicUsize, Ordering},
};

use super::target;
use crate::elf;

/// `cublasStatus_t`.
pub type Status = c_int;
pub const SUCCESS: Status = 0;
pub const NOT_INITIALIZED: Status = 1;
const INVALID_VALUE: Status = 7;
const NOT_SUPPORTED: Status = 15;

/// Whether cuBLAS turned a call down before it launched anything, so that the call can be made again.
pub fn is_refusal(status: Status) -> bool {
    matches!(status, INVALID_VALUE | NOT_SUPPORTED)
}

/// `get_property` is `cublasGetProperty` or its twin in cuBLASLt.
pub fn is_checked_version(get_property: unsafe extern "C" fn(c_int, *mut c_int) -> Status) -> bool {
    let mut version = [0; 3];
    // SAFETY: the properties 0, 1 and 2 are the major, minor and patch versions, an int each.
    let read = (0..).zip(&mut version).all(|(property, part)| unsafe { get_property(property, part) } == SUCCESS);
    read && target::applies_to_version(version)
}

/// Stores each function's address in the first loaded file that has this soname, or 0. The program may unload that file,
/// together with the files that call it, and load another.
pub fn find(soname: &CStr, functions: &[(&str, &AtomicUsize)]) {
    let mut is_loaded = false;
    elf::visit_files(|file| {
        is_loaded = file.soname() == Some(soname);
        if !is_loaded {
            return Continue(());
        }
        functions.iter().for_each(|(name, address)| address.store(file.function(name).unwrap_or(0), Ordering::Release));
        Break(())
    });
    if !is_loaded {
        functions.iter().for_each(|(_, address)| address.store(0, Ordering::Release));
    }
}

/// Declares `Real`, which holds a library's functions, `find_real`, which finds them, and `real`, which returns them.
macro_rules! real_functions {
    ($soname:literal: $($name:ident($($argument:ty),*);)*) => {
        struct Real {
            $($name: unsafe extern "C" fn($($argument),*) -> Status,)*
        }

        #[allow(non_upper_case_globals)]
        mod address {
            use std::sync::atomic::AtomicUsize;
            $(pub static $name: AtomicUsize = AtomicUsize::new(0);)*
        }

        pub fn find_real() {
            $crate::lean::library::find($soname, &[$((stringify!($name), &address::$name)),*]);
        }

        fn real() -> Option<Real> {
            Some(Real { $($name: {
                type Function = Option<unsafe extern "C" fn($($argument),*) -> Status>;
                let address = address::$name.load(std::sync::atomic::Ordering::Acquire);
                // SAFETY: the type is that of the library's header, which holds for as long as the soname does.
                unsafe { std::mem::transmute::<usize, Function>(address) }?
            }),* })
        }
    };
}

/// Declares `replacements`, which pairs these real functions with those of the same names in the calling module.
macro_rules! replacements {
    ($($name:ident),*) => {
        pub fn replacements() -> impl Iterator<Item = $crate::lean::redirect::Replacement> {
            real().into_iter().flat_map(|real| [$({
                let [real, ours] = [real.$name, $name].map(|function| function as usize);
                $crate::lean::redirect::Replacement { name: stringify!($name), real, ours }
            }),*])
        }
    };
}
pub(crate) use {real_functions, replacements};
