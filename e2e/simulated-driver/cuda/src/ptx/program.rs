//! A parsed PTX kernel.

pub struct Kernel {
    pub name: String,
    pub parameter_sizes: Vec<usize>,
    /// The number of registers. The first ones hold the parameters.
    pub registers: usize,
    pub code: Vec<Instruction>,
}

pub struct Instruction {
    /// A predicate register, and the value that it must have.
    pub guard: Option<(usize, bool)>,
    pub action: Action,
}

pub enum Action {
    Compute { to: usize, result: Type, operation: Operation, operands: Type, from: Vec<Operand> },
    Load { to: usize, kind: Type, address: Address },
    Store { from: Operand, kind: Type, address: Address },
    Sleep(Operand),
    Branch(usize),
    Trap,
    Return,
}

pub type Operation = fn([i128; 3]) -> i128;
pub type Address = (Operand, u64);

#[derive(Clone, Copy)]
pub enum Operand {
    Register(usize),
    Number(u64),
    /// One of [`GEOMETRY`], and an axis.
    Geometry(usize, usize),
    Multiprocessor,
    Clock,
}

pub const GEOMETRY: [&str; 4] = ["%tid", "%ntid", "%ctaid", "%nctaid"];

#[derive(Clone, Copy)]
pub struct Type {
    pub bytes: usize,
    pub signed: bool,
}

impl Type {
    /// The number that a register's low bits stand for.
    pub fn value(self, bits: u64) -> i128 {
        let unused = 64 - 8 * self.bytes;
        if self.signed { ((bits << unused).cast_signed() >> unused).into() } else { (bits << unused >> unused).into() }
    }
}
