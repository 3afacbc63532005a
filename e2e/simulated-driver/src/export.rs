//! The macro with which the two libraries export their C functions.

/// Exports each function under all its names. A body gives `Result<(), $error>`; C gets 0 or the error's number.
#[macro_export]
macro_rules! export {
    (@each $error:ty, [$($name:ident)+] $parameters:tt $body:block) => {$(
        #[unsafe(no_mangle)]
        #[allow(unused_unsafe)]
        pub unsafe extern "C" fn $name $parameters -> ::std::ffi::c_uint {
            let call = || -> Result<(), $error> { unsafe { $body } };
            call().map_or_else(|error| error as ::std::ffi::c_uint, |()| 0)
        }
    )+};
    ($error:ty; $(fn $($name:ident)|+ ($($parameters:tt)*) $body:block)*) => {
        $($crate::export!(@each $error, [$($name)+] ($($parameters)*) $body);)*
    };
}
