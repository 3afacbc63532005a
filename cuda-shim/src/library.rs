//! Finds the real functions of a library that the program has loaded.

use std::{
    ffi::{CStr, c_int, c_void},
    mem,
    ptr::NonNull,
    sync::OnceLock,
};

use crate::target;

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

/// A handle that we never close, so that the library's functions stay valid even if the program closes its own.
pub struct Library(NonNull<c_void>);

impl Library {
    pub fn loaded(name: &CStr) -> Option<Self> {
        // SAFETY: with RTLD_NOLOAD, no code runs.
        NonNull::new(unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) }).map(Self)
    }

    /// # Safety
    /// `F` is the type of a pointer to that function.
    pub unsafe fn function<F>(&self, name: &CStr) -> Option<F> {
        // SAFETY: the handle is open, and the caller vouches for the type.
        unsafe {
            let address = libc::dlsym(self.0.as_ptr(), name.as_ptr());
            (!address.is_null()).then(|| mem::transmute_copy(&address))
        }
    }

    /// `get_property` names `cublasGetProperty` or its twin in cuBLASLt.
    pub fn has_checked_version(&self, get_property: &CStr) -> bool {
        type GetProperty = unsafe extern "C" fn(c_int, *mut c_int) -> Status;
        // SAFETY: that is the documented type of both.
        let get = unsafe { self.function::<GetProperty>(get_property) };
        get.is_some_and(|get| {
            let mut version = [0; 3];
            // SAFETY: the properties 0, 1 and 2 are the major, minor and patch versions, an int each.
            let read = (0..).zip(&mut version).all(|(property, part)| unsafe { get(property, part) } == SUCCESS);
            read && target::applies_to_version(version)
        })
    }
}

/// Fills `cell` once `find` succeeds. No lock is held while `find` runs: it calls the dynamic loader, and another thread
/// may come here from a constructor, holding the loader's lock.
pub fn cached<T>(cell: &OnceLock<T>, find: impl FnOnce() -> Option<T>) -> Option<&T> {
    cell.get().or_else(|| find().map(|found| cell.get_or_init(|| found)))
}

/// Declares `Real`, which holds a library's real functions, `find_real`, and `replacements`, which pairs those that are
/// `replaced` with the functions of the same names in the calling module.
macro_rules! real_functions {
    (
        library: $library:literal, version from: $get_property:literal;
        used: $($used:ident($($used_argument:ty),*);)*
        -- replaced: $($replaced:ident($($argument:ty),*);)*
    ) => {
        struct Real {
            $($used: unsafe extern "C" fn($($used_argument),*) -> Status,)*
            $($replaced: unsafe extern "C" fn($($argument),*) -> Status,)*
        }

        static REAL: std::sync::OnceLock<Real> = std::sync::OnceLock::new();

        /// Finds nothing unless the library is loaded, in a checked version.
        pub fn find_real() {
            $crate::library::cached(&REAL, || {
                let library = $crate::library::Library::loaded($library)?;
                library.has_checked_version($get_property).then_some(())?;
                let name = |text: &str| std::ffi::CString::new(text).ok();
                // SAFETY: the types are those of the library's header, in every checked version.
                unsafe {
                    Some(Real {
                        $($used: library.function(&name(stringify!($used))?)?,)*
                        $($replaced: library.function(&name(stringify!($replaced))?)?,)*
                    })
                }
            });
        }

        pub fn replacements() -> Vec<$crate::redirect::Replacement> {
            REAL.get().map_or(Vec::new(), |real| vec![$({
                let [real, ours] = [real.$replaced, $replaced].map(|function| function as usize);
                $crate::redirect::Replacement { name: stringify!($replaced), library: Some($library), real, ours }
            }),*])
        }
    };
}
pub(crate) use real_functions;
