//! Reads PTX text. Whatever the interpreter cannot run is refused by name.

use super::program::{Action, Address, GEOMETRY, Instruction, Kernel, Operand, Operation, Type};

const PREDICATE: Type = Type { bytes: 1, signed: false };

pub fn parse(source: &str) -> Result<Vec<Kernel>, String> {
    let lines: Vec<_> = source.lines().map(|line| line.split_once("//").map_or(line, |(code, _)| code)).collect();
    let source = lines.join("\n");
    if !source.trim_start().starts_with(".version") {
        return Err("a module must be PTX text that starts with .version".into());
    }
    source.split(".entry").skip(1).map(kernel).collect()
}

fn kernel(text: &str) -> Result<Kernel, String> {
    let parts = || {
        let (name, rest) = text.split_once('(')?;
        let (parameters, rest) = rest.split_once(')')?;
        Some((name.trim(), parameters, rest.split_once('{')?.1.split_once('}')?.0))
    };
    let (name, parameters, body) = parts().ok_or("an entry must have the form name(parameters) { body }")?;

    let mut names = Names::default();
    let mut parameter_sizes = Vec::new();
    for parameter in list(parameters) {
        let words: Vec<_> = parameter.split_whitespace().collect();
        let kind = words.get(1).and_then(|word| parse_type(word.strip_prefix('.')?));
        parameter_sizes.push(kind.ok_or_else(|| format!("the parameter `{parameter}` is not simulated"))?.bytes);
        names.register(words[words.len() - 1]);
    }
    let mut statements = Vec::new();
    for mut statement in body.split(';') {
        while let Some((label, rest)) = statement.split_once(':') {
            names.labels.push((label.trim(), statements.len()));
            statement = rest;
        }
        statements.extend(Some(statement.trim()).filter(|text| !text.is_empty() && !text.starts_with(".reg")));
    }
    let code = statements
        .into_iter()
        .map(|text| names.instruction(text).ok_or_else(|| format!("the statement `{text}` is not simulated")))
        .collect::<Result<_, _>>()?;
    Ok(Kernel { name: name.into(), parameter_sizes, registers: names.registers.len(), code })
}

fn list(text: &str) -> impl Iterator<Item = &str> {
    text.split(',').map(str::trim).filter(|item| !item.is_empty())
}

fn parse_type(text: &str) -> Option<Type> {
    let bytes = match text.strip_prefix(['u', 's', 'b'])? {
        "8" => 1,
        "16" => 2,
        "32" => 4,
        "64" => 8,
        _ => return None,
    };
    Some(Type { bytes, signed: text.starts_with('s') })
}

fn number(text: &str) -> Option<u64> {
    let text = text.trim().trim_end_matches('U');
    match text.strip_prefix("0x") {
        Some(hex) => u64::from_str_radix(hex, 16).ok(),
        None => text.parse::<i128>().ok().map(|number| number as u64),
    }
}

/// An operation, and how many operands it takes.
fn operation(opcode: &[&str]) -> Option<(Operation, usize)> {
    Some(match opcode {
        ["mov"] | ["cvt", _] | ["cvta", "to", "global"] | ["cvta", "global"] => (|[a, ..]| a, 1),
        ["not"] => (|[a, ..]| !a, 1),
        ["add"] => (|[a, b, _]| a + b, 2),
        ["sub"] => (|[a, b, _]| a - b, 2),
        ["mul", "lo" | "wide"] => (|[a, b, _]| a.wrapping_mul(b), 2),
        ["mad", "lo" | "wide"] => (|[a, b, c]| a.wrapping_mul(b).wrapping_add(c), 3),
        ["and"] => (|[a, b, _]| a & b, 2),
        ["or"] => (|[a, b, _]| a | b, 2),
        ["xor"] => (|[a, b, _]| a ^ b, 2),
        ["shl"] => (|[a, b, _]| a << b.clamp(0, 64), 2),
        ["shr"] => (|[a, b, _]| a >> b.clamp(0, 64), 2),
        ["setp", "eq"] => (|[a, b, _]| (a == b).into(), 2),
        ["setp", "ne"] => (|[a, b, _]| (a != b).into(), 2),
        ["setp", "lt" | "lo"] => (|[a, b, _]| (a < b).into(), 2),
        ["setp", "le" | "ls"] => (|[a, b, _]| (a <= b).into(), 2),
        ["setp", "gt" | "hi"] => (|[a, b, _]| (a > b).into(), 2),
        ["setp", "ge" | "hs"] => (|[a, b, _]| (a >= b).into(), 2),
        _ => return None,
    })
}

#[derive(Default)]
struct Names<'a> {
    registers: Vec<&'a str>,
    labels: Vec<(&'a str, usize)>,
}

impl<'a> Names<'a> {
    fn register(&mut self, name: &'a str) -> usize {
        self.registers.iter().position(|&known| known == name).unwrap_or_else(|| {
            self.registers.push(name);
            self.registers.len() - 1
        })
    }

    fn operand(&mut self, text: &'a str) -> Option<Operand> {
        if let Some((name, axis)) = text.split_once('.') {
            let which = GEOMETRY.iter().position(|&known| known == name)?;
            return Some(Operand::Geometry(which, ["x", "y", "z"].iter().position(|&known| known == axis)?));
        }
        Some(match text {
            "%smid" => Operand::Multiprocessor,
            "%globaltimer" | "%clock64" => Operand::Clock,
            _ if text.starts_with(|c: char| c.is_ascii_digit() || c == '-') => Operand::Number(number(text)?),
            _ => Operand::Register(self.register(text)),
        })
    }

    fn address(&mut self, text: &'a str) -> Option<Address> {
        let inside = text.strip_prefix('[')?.strip_suffix(']')?;
        let (base, offset) = inside.split_once('+').unwrap_or((inside, "0"));
        Some((self.operand(base.trim())?, number(offset)?))
    }

    fn instruction(&mut self, text: &'a str) -> Option<Instruction> {
        let Some(guarded) = text.strip_prefix('@') else {
            return Some(Instruction { guard: None, action: self.action(text)? });
        };
        let (predicate, rest) = guarded.split_once(char::is_whitespace)?;
        let guard = (self.register(predicate.trim_start_matches('!')), !predicate.starts_with('!'));
        Some(Instruction { guard: Some(guard), action: self.action(rest.trim())? })
    }

    fn action(&mut self, text: &'a str) -> Option<Action> {
        let (opcode, operands) = text.split_once(char::is_whitespace).unwrap_or((text, ""));
        let opcode: Vec<_> = opcode.split('.').filter(|part| !["volatile", "uni"].contains(part)).collect();
        let operands: Vec<_> = list(operands).collect();
        Some(match (&opcode[..], &operands[..]) {
            (["ret" | "exit"], []) => Action::Return,
            (["trap"], []) => Action::Trap,
            (["bra"], [label]) => Action::Branch(self.labels.iter().find(|(name, _)| name == label)?.1),
            (["nanosleep", "u32"], [time]) => Action::Sleep(self.operand(time)?),
            (["ld", "param", kind], [to, from]) => {
                let (parameter, 0) = self.address(from)? else { return None };
                let (to, kind) = (self.register(to), parse_type(kind)?);
                Action::Compute { to, result: kind, operation: |[a, ..]| a, operands: kind, from: vec![parameter] }
            }
            (["ld", "global", kind], [to, from]) => {
                Action::Load { to: self.register(to), kind: parse_type(kind)?, address: self.address(from)? }
            }
            (["st", "global", kind], [to, from]) => {
                Action::Store { from: self.operand(from)?, kind: parse_type(kind)?, address: self.address(to)? }
            }
            ([name @ .., kind], [to, from @ ..]) => {
                let operands = parse_type(kind)?;
                let (operation, _) = operation(name).filter(|&(_, count)| count == from.len())?;
                let result = match name {
                    ["cvt", kind] => parse_type(kind)?,
                    ["setp", _] => PREDICATE,
                    [_, "wide"] if operands.bytes < 8 => Type { bytes: operands.bytes * 2, ..operands },
                    _ => operands,
                };
                let from = from.iter().map(|operand| self.operand(operand)).collect::<Option<_>>()?;
                Action::Compute { to: self.register(to), result, operation, operands, from }
            }
            _ => return None,
        })
    }
}
