//! Reads the files that the dynamic loader has loaded, and writes their entries in the global offset table (GOT).

use std::{
    ffi::{CStr, c_char, c_int, c_void},
    ops::{ControlFlow, Range},
    slice,
    sync::atomic::{AtomicUsize, Ordering},
};

use libc::{
    Elf64_Phdr, Elf64_Rela, Elf64_Sym, PF_R, PF_W, PF_X, PROT_READ, PROT_WRITE, PT_DYNAMIC, PT_GNU_RELRO, PT_LOAD,
};

const DT_PLTRELSZ: usize = 2;
const DT_STRTAB: usize = 5;
const DT_SYMTAB: usize = 6;
const DT_RELA: usize = 7;
const DT_RELASZ: usize = 8;
const DT_SONAME: usize = 14;
const DT_JMPREL: usize = 23;
const DT_GNU_HASH: usize = 0x6fff_fef5;
const DT_RELACOUNT: usize = 0x6fff_fff9;
const R_X86_64_GLOB_DAT: u32 = 6;
const R_X86_64_JUMP_SLOT: u32 = 7;
const STT_FUNC: u8 = 2;
const PAGE: usize = 4096;

/// How many files the process has loaded and unloaded so far.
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

/// Four numbers, a Bloom filter of 64-bit words, the buckets and the chains. Its ranges are of the symbol table's indexes.
#[derive(Clone, Copy)]
struct GnuHashTable(*const u32);

impl GnuHashTable {
    fn word(self, index: usize) -> usize {
        // SAFETY: the index follows from the table's own numbers, which the loader has relied on too.
        unsafe { *self.0.add(index) as usize }
    }

    /// The symbols before it are not in the table.
    fn first_symbol(self) -> usize {
        self.word(1)
    }

    fn buckets(self) -> Range<usize> {
        let start = 4 + 2 * self.word(2);
        start..start + self.word(0)
    }

    /// An empty bucket holds 0. The lowest bit ends a chain.
    fn chain_from(self, start: usize) -> Range<usize> {
        if start == 0 || start < self.first_symbol() {
            return 0..0;
        }
        let is_last = |index: &usize| self.word(self.buckets().end + index - self.first_symbol()) & 1 == 1;
        start..(start..).find(is_last).map_or(start, |last| last + 1)
    }

    fn chain_of(self, name: &str) -> Range<usize> {
        let hash = name.bytes().fold(5381u32, |hash, byte| hash.wrapping_mul(33).wrapping_add(byte.into()));
        let bucket = (hash as usize).checked_rem(self.buckets().len());
        self.chain_from(bucket.map_or(0, |bucket| self.word(self.buckets().start + bucket)))
    }

    fn all(self) -> Range<usize> {
        let last_chain = self.buckets().map(|bucket| self.word(bucket)).max().unwrap_or(0);
        self.first_symbol()..self.chain_from(last_chain).end
    }
}

unsafe extern "C" {
    fn _dl_find_object(address: *const c_void, result: *mut [u64; 12]) -> c_int;
}

/// In the order of loading. It holds a recursive lock, without which no file is added or removed.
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
    pub fn counts(&self) -> Counts {
        Counts { loaded: self.0.dlpi_adds, unloaded: self.0.dlpi_subs }
    }

    /// Whether the loader has finished writing to it, which this thread's own `dlopen` may not have.
    pub fn is_relocated(&self) -> bool {
        // SAFETY: it takes any address, and the result has the size of a `struct dl_find_object`.
        let is_known = |address| unsafe { _dl_find_object(address as *const c_void, &mut [0; 12]) } == 0;
        self.segments(PT_LOAD).next().is_some_and(|(range, _)| is_known(range.start))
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

    pub fn soname(&self) -> Option<&'a CStr> {
        Some(self.string(self.table(DT_STRTAB)?, self.dynamic(DT_SONAME).next()?))
    }

    fn hash_table(&self) -> Option<GnuHashTable> {
        self.table(DT_GNU_HASH).map(GnuHashTable)
    }

    /// The names and addresses of the functions that this file defines, among the symbols that `choose` picks.
    fn functions(&self, choose: impl FnOnce(GnuHashTable) -> Range<usize>) -> impl Iterator<Item = (&'a CStr, usize)> {
        let tables = self.table::<Elf64_Sym>(DT_SYMTAB).zip(self.table(DT_STRTAB));
        self.hash_table().map_or(0..0, choose).filter_map(move |index| {
            let (symbols, strings) = tables?;
            // SAFETY: as for `string`.
            let symbol = unsafe { &*symbols.add(index) };
            let is_function = symbol.st_shndx != 0 && symbol.st_info & 0xf == STT_FUNC;
            let address = self.0.dlpi_addr.wrapping_add(symbol.st_value) as usize;
            is_function.then(|| (self.string(strings, symbol.st_name as usize), address))
        })
    }

    /// The address of a function that this file defines.
    pub fn function(&self, name: &str) -> Option<usize> {
        let mut candidates = self.functions(|table| table.chain_of(name));
        candidates.find(|(own, _)| own.to_bytes() == name.as_bytes()).map(|(_, address)| address)
    }

    /// The names of the functions that this file defines.
    pub fn function_names(&self) -> impl Iterator<Item = &'a CStr> {
        self.functions(GnuHashTable::all).map(|(name, _)| name)
    }

    fn is_in_writable_segment(&self, address: usize) -> bool {
        self.segments(PT_LOAD).any(|(range, header)| range.contains(&address) && header.p_flags & PF_W != 0)
    }

    /// Up to `length` bytes of code from `address` on. None if that is not code of this file.
    pub fn code(&self, address: usize, length: usize) -> Option<&'a [u8]> {
        let is_code = |header: &Elf64_Phdr| header.p_flags & (PF_R | PF_X) == PF_R | PF_X;
        let (range, _) = self.segments(PT_LOAD).find(|(range, header)| range.contains(&address) && is_code(header))?;
        // SAFETY: the bytes are in a readable segment.
        Some(unsafe { slice::from_raw_parts(address as *const u8, length.min(range.end - address)) })
    }

    /// The word at `address`, if it is in this file's writable data.
    pub fn variable(&self, address: usize) -> Option<&'a AtomicUsize> {
        let is_relro = self.segments(PT_GNU_RELRO).any(|(range, _)| range.contains(&address));
        // SAFETY: the word is aligned and writable.
        (self.is_in_writable_segment(address) && !is_relro && address.is_multiple_of(size_of::<usize>()))
            .then(|| unsafe { AtomicUsize::from_ptr(address as *mut usize) })
    }

    fn relocations(&self, table: usize, size: usize) -> &'a [Elf64_Rela] {
        let found = self.table(table).zip(self.dynamic(size).next());
        // SAFETY: as for `string`.
        found.map_or(&[], |(start, bytes)| unsafe { slice::from_raw_parts(start, bytes / size_of::<Elf64_Rela>()) })
    }

    /// Those whose names begin with one of `prefixes`. A large library has very many relocations, so this first narrows
    /// them down by the undefined symbols, which come before those in the GNU hash table.
    pub fn imports(&self, prefixes: &[&str]) -> impl Iterator<Item = Import<'a>> {
        let tables = self.table::<Elf64_Sym>(DT_SYMTAB).zip(self.table::<c_char>(DT_STRTAB));
        let wanted_name = move |index: usize| {
            let (symbols, strings) = tables?;
            // SAFETY: as for `string`. A comparison ends at the string's end, where the bytes differ.
            let (symbol, byte) = unsafe { (&*symbols.add(index), |at| *strings.add(at) as u8) };
            let begins_with =
                |prefix: &&str| (symbol.st_name as usize..).zip(prefix.bytes()).all(|(at, b)| byte(at) == b);
            // `st_value` is set if this file defines the function, or if its PLT entry is the function's address for all.
            (symbol.st_value == 0 && prefixes.iter().any(begins_with))
                .then(|| self.string(strings, symbol.st_name as usize))
        };
        // A linker gives 1 or 0 here for a file that defines no symbol.
        let undefined = self.hash_table().map(GnuHashTable::first_symbol).filter(|count| *count > 1);
        // GNU ld also hashes a program's undefined symbol if the program takes its address.
        // SAFETY: the loader gives a C string, which is empty for the program.
        let is_program = unsafe { *self.0.dlpi_name } == 0;
        let candidates = undefined.filter(|_| !is_program).map_or(1..usize::MAX, |count| {
            let mut wanted = (1..count).filter(|index| wanted_name(*index).is_some());
            wanted.next().map_or(0..0, |first| first..wanted.next_back().unwrap_or(first) + 1)
        });
        // A large library has millions of relative relocations. They come first.
        let relative = self.dynamic(DT_RELACOUNT).next().unwrap_or(0);
        let others = self.relocations(DT_RELA, DT_RELASZ).get(relative..).unwrap_or_default();
        let tables = [others, self.relocations(DT_JMPREL, DT_PLTRELSZ)];
        let relocations = (!candidates.is_empty()).then_some(tables).into_iter().flatten().flatten();
        relocations.filter_map(move |relocation| {
            let (kind, index) = (relocation.r_info as u32, (relocation.r_info >> 32) as usize);
            (candidates.contains(&index) && matches!(kind, R_X86_64_GLOB_DAT | R_X86_64_JUMP_SLOT)).then_some(())?;
            let address = self.0.dlpi_addr.wrapping_add(relocation.r_offset) as *mut usize;
            // SAFETY: a GOT entry is an aligned word.
            let entry = unsafe { AtomicUsize::from_ptr(address) };
            Some(Import { name: wanted_name(index)?, entry, is_lazy: kind == R_X86_64_JUMP_SLOT })
        })
    }

    /// Where the import leads, or None if the loader will bind it at its first call.
    pub fn binding(&self, import: &Import) -> Option<usize> {
        Some(import.entry.load(Ordering::Relaxed)).filter(|address| !(import.is_lazy && self.contains(*address)))
    }

    /// # Safety
    /// This file is relocated, and `function` can stand in for the import.
    pub unsafe fn bind(&self, import: &Import, function: usize) {
        let address = import.entry.as_ptr().addr();
        if !self.is_in_writable_segment(address) {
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
