//! The macro with which the two libraries export their C functions.

/// Exports each function under all its names. A body gives `Result<(), $error>`; C gets 0 or the error's number.
///
/// As in NVIDIA's `libcuda`, an exported function reaches its implementation through a writable pointer.
#[macro_export]
macro_rules! export {
    (@each $error:ty, [$($name:ident)+] $parameters:tt $body:block) => {$(
        const _: () = {
            #[allow(unused_unsafe)]
            unsafe extern "C" fn implementation $parameters -> ::std::ffi::c_uint {
                let call = || -> Result<(), $error> { unsafe { $body } };
                call().map_or_else(|error| error as ::std::ffi::c_uint, |()| 0)
            }
            static ENTRY: ::std::sync::atomic::AtomicPtr<()> = ::std::sync::atomic::AtomicPtr::new(implementation as _);

            #[unsafe(no_mangle)]
            #[unsafe(naked)]
            unsafe extern "C" fn $name() {
                ::std::arch::naked_asm!("jmp qword ptr [rip + {}]", sym ENTRY)
            }
        };
    )+};
    ($error:ty; $(fn $($name:ident)|+ ($($parameters:tt)*) $body:block)*) => {
        $($crate::export!(@each $error, [$($name)+] ($($parameters)*) $body);)*
    };
}
