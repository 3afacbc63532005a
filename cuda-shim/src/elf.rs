//! Reads the files that the dynamic loader has loaded, and writes their entries in the global offset table (GOT).

use std::{
    ffi::{CStr, c_char, c_int, c_void},
    ops::{ControlFlow, Range},
    slice,
    sync::atomic::{AtomicUsize, Ordering},
};

use libc::{Elf64_Phdr, Elf64_Rela, Elf64_Sym, PF_W, PROT_READ, PROT_WRITE, PT_DYNAMIC, PT_GNU_RELRO, PT_LOAD};

const DT_NEEDED: usize = 1;
const DT_PLTRELSZ: usize = 2;
const DT_STRTAB: usize = 5;
const DT_SYMTAB: usize = 6;
const DT_RELA: usize = 7;
const DT_RELASZ: usize = 8;
const DT_JMPREL: usize = 23;
const DT_RELACOUNT: usize = 0x6fff_fff9;
const R_X86_64_GLOB_DAT: u32 = 6;
const R_X86_64_JUMP_SLOT: u32 = 7;
const PAGE: usize = 4096;

/// How many files the process has loaded and unloaded so far.
#[derive(Clone, Copy, Default)]
pub struct Counts {
    pub loaded: u64,
    pub unloaded: u64,
}

pub struct File<'a>(&'a libc::dl_phdr_info);

/// The GOT entry through which a file calls a function of another.
pub struct Import<'a> {
    pub name: &'a CStr,
    entry: &'a AtomicUsize,
    is_lazy: bool,
}

/// No file is unloaded meanwhile. `visit` must not call the loader, and may see a file that is not yet relocated.
pub fn visit_files(mut visit: impl FnMut(File) -> ControlFlow<()>) {
    type Visit<'a> = &'a mut dyn FnMut(File) -> ControlFlow<()>;
    unsafe extern "C" fn each(info: *mut libc::dl_phdr_info, _size: usize, visit: *mut c_void) -> c_int {
        // SAFETY: the loader passes a valid `info`, and the pointer from below.
        unsafe { (*visit.cast::<Visit>())(File(&*info)).is_break().into() }
    }
    let mut visit: Visit = &mut visit;
    // SAFETY: `visit` outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(each), (&raw mut visit).cast()) };
}

impl<'a> File<'a> {
    /// No other file has the same one until this one is unloaded.
    pub fn id(&self) -> usize {
        self.0.dlpi_phdr.addr()
    }

    pub fn counts(&self) -> Counts {
        Counts { loaded: self.0.dlpi_adds, unloaded: self.0.dlpi_subs }
    }

    /// Without its folder.
    pub fn name(&self) -> &'a [u8] {
        // SAFETY: the loader names every file with a C string.
        let path = unsafe { CStr::from_ptr(self.0.dlpi_name) }.to_bytes();
        path.rsplit(|byte| *byte == b'/').next().unwrap_or(path)
    }

    fn segments(&self, kind: u32) -> impl Iterator<Item = (Range<usize>, &'a Elf64_Phdr)> {
        let base = self.0.dlpi_addr as usize;
        // SAFETY: the loader gives the address and number of the headers.
        let headers = unsafe { slice::from_raw_parts(self.0.dlpi_phdr, self.0.dlpi_phnum.into()) };
        headers.iter().filter(move |header| header.p_type == kind).map(move |header| {
            let start = base.wrapping_add(header.p_vaddr as usize);
            (start..start + header.p_memsz as usize, header)
        })
    }

    pub fn contains(&self, address: usize) -> bool {
        self.segments(PT_LOAD).any(|(range, _)| range.contains(&address))
    }

    /// The values of the dynamic section's entries with this tag.
    fn dynamic(&self, tag: usize) -> impl Iterator<Item = usize> {
        // SAFETY: the segment is an array of tags and values.
        let entries = self.segments(PT_DYNAMIC).flat_map(|(range, _)| unsafe {
            slice::from_raw_parts(range.start as *const [usize; 2], range.len() / size_of::<[usize; 2]>())
        });
        entries.take_while(|[tag, _]| *tag != 0).filter(move |[found, _]| *found == tag).map(|[_, value]| *value)
    }

    /// The loader has made such an entry absolute, except in a read-only dynamic section, as the vDSO's is.
    fn table<T>(&self, tag: usize) -> Option<*const T> {
        self.dynamic(tag).next().filter(|address| self.contains(*address)).map(|address| address as *const T)
    }

    fn string(&self, strings: *const c_char, offset: usize) -> &'a CStr {
        // SAFETY: the offset is from this file's own tables, which the loader has relied on too.
        unsafe { CStr::from_ptr(strings.add(offset)) }
    }

    pub fn needs(&self, library: &CStr) -> bool {
        let names = |strings| self.dynamic(DT_NEEDED).any(|offset| self.string(strings, offset) == library);
        self.table(DT_STRTAB).is_some_and(names)
    }

    fn relocations(&self, table: usize, size: usize) -> &'a [Elf64_Rela] {
        let found = self.table(table).zip(self.dynamic(size).next());
        // SAFETY: as for `string`.
        found.map_or(&[], |(start, bytes)| unsafe { slice::from_raw_parts(start, bytes / size_of::<Elf64_Rela>()) })
    }

    pub fn imports(&self) -> impl Iterator<Item = Import<'a>> {
        let tables = self.table::<Elf64_Sym>(DT_SYMTAB).zip(self.table(DT_STRTAB));
        // A large library has millions of relative relocations. They come first.
        let relative = self.dynamic(DT_RELACOUNT).next().unwrap_or(0);
        let others = self.relocations(DT_RELA, DT_RELASZ).iter().skip(relative);
        others.chain(self.relocations(DT_JMPREL, DT_PLTRELSZ)).filter_map(move |relocation| {
            let (symbols, strings) = tables?;
            let kind = relocation.r_info as u32;
            matches!(kind, R_X86_64_GLOB_DAT | R_X86_64_JUMP_SLOT).then_some(())?;
            // SAFETY: as for `string`. A GOT entry is an aligned word.
            let (symbol, entry) = unsafe {
                let entry = self.0.dlpi_addr.wrapping_add(relocation.r_offset) as *mut usize;
                (&*symbols.add((relocation.r_info >> 32) as usize), AtomicUsize::from_ptr(entry))
            };
            // With a value, the symbol is defined here, or the program's stub for it stands for the function everywhere.
            (symbol.st_value == 0).then(|| Import {
                name: self.string(strings, symbol.st_name as usize),
                entry,
                is_lazy: kind == R_X86_64_JUMP_SLOT,
            })
        })
    }

    /// Where the import leads, or None if the loader will bind it at its first call.
    pub fn binding(&self, import: &Import) -> Option<usize> {
        Some(import.entry.load(Ordering::Relaxed)).filter(|address| !(import.is_lazy && self.contains(*address)))
    }

    /// # Safety
    /// The loader has finished with this file, and `function` can stand in for the import.
    pub unsafe fn bind(&self, import: &Import, function: usize) {
        let address = import.entry.as_ptr().addr();
        if !self.segments(PT_LOAD).any(|(range, header)| range.contains(&address) && header.p_flags & PF_W != 0) {
            return;
        }
        // The loader rounds both ends of the read-only part down.
        let page = address / PAGE;
        let is_read_only =
            self.segments(PT_GNU_RELRO).any(|(part, _)| (part.start / PAGE..part.end / PAGE).contains(&page));
        // SAFETY: the page is this file's, and stays readable.
        let protect =
            |flags| !is_read_only || unsafe { libc::mprotect((page * PAGE) as *mut c_void, PAGE, flags) } == 0;
        if protect(PROT_READ | PROT_WRITE) {
            import.entry.store(function, Ordering::Release);
            protect(PROT_READ);
        }
    }
}
