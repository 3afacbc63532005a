//! Replaces entries in the driver's dispatch table.
//!
//! Each function that `libcuda` exports calls its implementation through a writable table, whose entries the driver
//! itself exchanges for NVIDIA's tools. So one store catches every caller, however and whenever it found the function,
//! and no code is changed. The table is not documented: a driver in which we cannot find every entry is left alone.

use std::{
    cell::Cell,
    sync::atomic::{AtomicUsize, Ordering},
};

use crate::{elf::File, fork};

/// The call through the table comes within the first 70 bytes of a function, on drivers 575 to 595.
const SEARCH_BYTES: usize = 128;

pub struct Hook {
    pub name: &'static str,
    pub original: &'static AtomicUsize,
    pub replacement: usize,
}

/// Hooks that are of use only together.
pub struct Hooks {
    pub hooks: Vec<Hook>,
    /// A function whose name begins with one of these must have a hook or be `harmless`. Otherwise it is new, and a
    /// program could use it to get past us.
    pub prefixes: &'static [&'static str],
    pub harmless: &'static [&'static str],
}

impl Hooks {
    /// Installs all that the driver has functions for, or none. Returns whether it did.
    pub fn install(&self, libcuda: &File) -> bool {
        if !libcuda.function_names().all(|name| self.knows(name.to_bytes())) {
            return false;
        }
        let present = self.hooks.iter().filter_map(|hook| Some((hook, libcuda.function(hook.name)?)));
        let entries: Option<Vec<_>> = present.map(|(hook, function)| Some((hook, entry(libcuda, function)?))).collect();
        let Some(entries) = entries.filter(|entries| !entries.is_empty()) else { return false };
        for (hook, entry) in entries {
            hook.original.store(entry.load(Ordering::Acquire), Ordering::Release);
            entry.store(hook.replacement, Ordering::Release);
        }
        true
    }

    fn knows(&self, name: impl AsRef<[u8]>) -> bool {
        let name = name.as_ref();
        // The first letters are the same in all names, so the last one tells most apart sooner.
        let begins_with = |prefix: &&str| {
            name.get(prefix.len() - 1) == prefix.as_bytes().last() && name.starts_with(prefix.as_bytes())
        };
        !self.prefixes.iter().any(begins_with)
            || self.harmless.iter().any(begins_with)
            || self.hooks.iter().any(|hook| hook.name.as_bytes() == name)
    }
}

fn entry<'a>(libcuda: &File<'a>, function: usize) -> Option<&'a AtomicUsize> {
    let entry = libcuda.variable(first_indirect_branch(libcuda.code(function, SEARCH_BYTES)?, function)?)?;
    libcuda.code(entry.load(Ordering::Acquire), 1).and(Some(entry))
}

/// Where the first `call [rip + offset]` or `jmp [rip + offset]` reads its target, in code that lies at `address`.
fn first_indirect_branch(code: &[u8], address: usize) -> Option<usize> {
    code.windows(6).enumerate().find_map(|(at, instruction)| match *instruction {
        [0xff, 0x15 | 0x25, a, b, c, d] => {
            (address + at + instruction.len()).checked_add_signed(i32::from_le_bytes([a, b, c, d]) as isize)
        }
        _ => None,
    })
}

thread_local! {
    static IS_INSIDE: Cell<bool> = const { Cell::new(false) };
}

/// Runs `hooked`, or else `original` for a call that we ourselves make, or that a forked child makes.
pub fn enter<T>(hooked: impl FnOnce() -> T, original: impl FnOnce() -> T) -> T {
    if fork::is_child() || IS_INSIDE.replace(true) {
        return original();
    }
    let result = hooked();
    IS_INSIDE.set(false);
    result
}

/// `hooks!([names] { |real, arguments| body })` makes a hook for each name. In the body, `real` is the driver's
/// function and `NAME` its name. The body runs within [`enter`], unless `without_enter` comes before the names.
macro_rules! hooks {
    ([$($name:literal),+] $closure:tt) => { [$(hooks!(@one $name $closure)),+] };
    (without_enter [$($name:literal),+] $closure:tt) => { [$(hooks!(@bare $name $closure)),+] };
    (@one $name:literal { |$real:ident, $($argument:ident: $type:ty),+| $body:expr }) => {
        hooks!(@bare $name {
            |$real, $($argument: $type),+| $crate::driver::dispatch::enter(|| $body, || $real($($argument),+))
        })
    };
    (@bare $name:literal { |$real:ident, $($argument:ident: $type:ty),+| $body:expr }) => {{
        use std::sync::atomic::{AtomicUsize, Ordering};
        use $crate::driver::{Status, dispatch};

        const NAME: &str = $name;
        static ORIGINAL: AtomicUsize = AtomicUsize::new(0);
        unsafe extern "C" fn replacement($($argument: $type),+) -> Status {
            type Function = unsafe extern "C" fn($($type),+) -> Status;
            // SAFETY: `install` has stored the original, and the arguments are the program's, for this very function.
            unsafe {
                let $real = std::mem::transmute::<usize, Function>(ORIGINAL.load(Ordering::Acquire));
                $body
            }
        }
        dispatch::Hook { name: NAME, original: &ORIGINAL, replacement: replacement as *const () as usize }
    }};
}
pub(crate) use hooks;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_entry_is_read_from_the_first_call_or_jump_through_memory() {
        // `push rbp`, `push [rbp + 0x30]`, and a branch that reads 0x100 bytes after or before its own end.
        let code = |branch: [u8; 6]| [&[0x55, 0xff, 0x75, 0x30][..], &branch, &[0xff, 0x15, 0, 0, 0, 0]].concat();
        assert_eq!(first_indirect_branch(&code([0xff, 0x15, 0, 1, 0, 0]), 0x1000), Some(0x110a));
        assert_eq!(first_indirect_branch(&code([0xff, 0x25, 0, 0xff, 0xff, 0xff]), 0x1000), Some(0xf0a));
        assert_eq!(first_indirect_branch(&[0x55, 0xe8, 0, 1, 0, 0, 0xff, 0x15, 0], 0x1000), None);
    }

    #[test]
    fn a_new_way_to_launch_work_or_change_a_graph_is_not_known() {
        let (activity, graphs) = (crate::hooks::for_activity(), crate::hooks::for_graphs());
        assert!(["cuLaunchKernelEx_ptsz", "cuLaunchHostFunc_v2", "cuMemAlloc_v9"].iter().all(|n| activity.knows(n)));
        assert!(!activity.knows("cuLaunchKernel_v2") && !activity.knows("cuStreamBeginRecapture"));
        assert!(graphs.knows("cuGraphExecGetId") && !graphs.knows("cuGraphExecUpdate_v3"));
    }
}
