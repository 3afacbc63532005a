//! Interprets a small part of PTX: integer arithmetic, branches, global memory and the clock.
//!
//! A kernel runs to its end at launch, one thread after another, on a clock of its own. The time that passed on that
//! clock is how long the work then counts as in flight, so a long kernel costs no CPU.

mod parse;
mod program;

use std::time::Duration;

use simulated_driver::protocol::{CudaError, CudaResult};

pub use self::parse::parse;
pub use self::program::Kernel;
use self::program::{Action, Instruction, Operand};
use crate::memory::Memory;

pub const MAX_THREADS_IN_A_BLOCK: u64 = 1024;
const MAX_STEPS: u64 = 200_000_000;

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Shape {
    pub grid: [u32; 3],
    pub block: [u32; 3],
}

impl Shape {
    pub fn blocks(&self) -> u64 {
        count(self.grid)
    }

    pub fn is_valid(&self) -> bool {
        count(self.grid) > 0 && (1..=MAX_THREADS_IN_A_BLOCK).contains(&count(self.block))
    }
}

fn count(extent: [u32; 3]) -> u64 {
    extent.into_iter().map(u64::from).fold(1, u64::saturating_mul)
}

fn points([x, y, z]: [u32; 3]) -> impl Iterator<Item = [u32; 3]> {
    (0..z).flat_map(move |k| (0..y).flat_map(move |j| (0..x).map(move |i| [i, j, k])))
}

pub fn from_bytes(bytes: &[u8]) -> u64 {
    bytes.iter().rev().fold(0, |value, &byte| value << 8 | u64::from(byte))
}

struct Thread {
    registers: Vec<u64>,
    geometry: [[u32; 3]; 4],
    multiprocessor: u32,
    nanoseconds: u64,
}

impl Thread {
    fn read(&mut self, operand: Operand) -> u64 {
        match operand {
            Operand::Register(register) => self.registers[register],
            Operand::Number(number) => number,
            Operand::Geometry(which, axis) => self.geometry[which][axis].into(),
            Operand::Multiprocessor => self.multiprocessor.into(),
            Operand::Clock => {
                // Growing steps end any wait within a few hundred turns; a first reading takes no time.
                let now = self.nanoseconds;
                self.nanoseconds = now.saturating_add(1 + now / 32);
                now
            }
        }
    }
}

impl Kernel {
    /// Gives the time that the slowest thread took. The blocks go to the multiprocessors in turn.
    pub fn run(
        &self,
        shape: Shape,
        arguments: &[u64],
        multiprocessors: &[u32],
        memory: &mut Memory,
    ) -> CudaResult<Duration> {
        let (mut longest, mut steps) = (0, 0);
        for (block, &multiprocessor) in points(shape.grid).zip(multiprocessors.iter().cycle()) {
            for place in points(shape.block) {
                let mut registers = arguments.to_vec();
                registers.resize(self.registers, 0);
                let mut thread = Thread {
                    registers,
                    geometry: [place, shape.block, block, shape.grid],
                    multiprocessor,
                    nanoseconds: 0,
                };
                self.run_thread(&mut thread, memory, &mut steps)?;
                longest = longest.max(thread.nanoseconds);
            }
        }
        Ok(Duration::from_nanos(longest))
    }

    fn run_thread(&self, thread: &mut Thread, memory: &mut Memory, steps: &mut u64) -> CudaResult<()> {
        let mut next = 0;
        while let Some(Instruction { guard, action }) = self.code.get(next) {
            (next, *steps) = (next + 1, *steps + 1);
            if *steps > MAX_STEPS {
                return Err(CudaError::LaunchTimeout);
            }
            if guard.is_some_and(|(register, wanted)| (thread.registers[register] != 0) != wanted) {
                continue;
            }
            match *action {
                Action::Compute { to, result, operation, operands, ref from } => {
                    let mut values = [0; 3];
                    for (position, &operand) in from.iter().enumerate() {
                        // The addend of a multiply-add is as wide as its result.
                        values[position] = if position == 2 { result } else { operands }.value(thread.read(operand));
                    }
                    thread.registers[to] = result.value(operation(values) as u64) as u64;
                }
                Action::Load { to, kind, address: (base, offset) } => {
                    let mut bytes = [0; 8];
                    let address = thread.read(base).wrapping_add(offset);
                    memory.read(address, &mut bytes[..kind.bytes]).ok_or(CudaError::IllegalAddress)?;
                    thread.registers[to] = kind.value(u64::from_le_bytes(bytes)) as u64;
                }
                Action::Store { from, kind, address: (base, offset) } => {
                    let (address, bytes) = (thread.read(base).wrapping_add(offset), thread.read(from).to_le_bytes());
                    memory.write(address, &bytes[..kind.bytes]).ok_or(CudaError::IllegalAddress)?;
                }
                Action::Sleep(time) => thread.nanoseconds = thread.read(time).saturating_add(thread.nanoseconds),
                Action::Branch(target) => next = target,
                Action::Trap => return Err(CudaError::LaunchFailed),
                Action::Return => break,
            }
        }
        Ok(())
    }
}
