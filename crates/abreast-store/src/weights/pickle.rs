//! Reads a pickle as data. Nothing is imported and nothing is called: a call stays a record of
//! its callee and arguments.
//!
//! Objects live in one list and refer to each other by index, so that neither cycles nor depth
//! cost any stack, and the work is bounded by the number of instructions.

use std::collections::HashMap;

use super::Refusal;

/// The most instructions in one pickle. A tensor takes about 30.
pub const MAX_INSTRUCTIONS: usize = 5_000_000;

/// An object's place in its [`Pickle`].
pub type Id = usize;

#[derive(Debug)]
pub enum Node<'a> {
    None,
    Int(i64),
    Bool(bool),
    Float(f64),
    /// Bytes, or a huge integer.
    Bytes(&'a [u8]),
    /// An old-style instance of Python 2.
    Other,
    Str(&'a [u8]),
    /// A list, a tuple or a set.
    Items(Vec<Id>),
    Dict(Vec<(Id, Id)>),
    Global {
        module: &'a [u8],
        name: &'a [u8],
    },
    Call(Box<Call>),
    /// A reference to something outside the pickle: torch's storages.
    Persistent(Id),
}

#[derive(Debug, Default)]
pub struct Call {
    pub callee: Id,
    pub arguments: Id,
    /// What would be given to `__setstate__`.
    pub state: Option<Id>,
    /// What would be put into the result, as into an `OrderedDict`.
    pub entries: Vec<(Id, Id)>,
}

#[derive(Debug)]
pub struct Pickle<'a> {
    pub nodes: Vec<Node<'a>>,
    pub root: Id,
}

impl<'a> Pickle<'a> {
    /// Reads one pickle from the front of `input`, and leaves `input` at its end.
    pub fn read(input: &mut &'a [u8]) -> Result<Self, Refusal> {
        let mut machine = Machine { input, ..Machine::default() };
        for _ in 0..MAX_INSTRUCTIONS {
            match machine.take(1)?[0] {
                b'.' => {
                    let root = machine.pop()?;
                    *input = machine.input;
                    return Ok(Self { nodes: machine.nodes, root });
                }
                opcode => machine.run(opcode)?,
            }
        }
        Err(Refusal::Limit { what: "pickle instructions", limit: MAX_INSTRUCTIONS as u64 })
    }

    pub fn text(&self, id: Id) -> Option<&'a [u8]> {
        if let Node::Str(text) = self.nodes[id] { Some(text) } else { None }
    }

    pub fn size(&self, id: Id) -> Option<usize> {
        if let Node::Int(number) = self.nodes[id] { number.try_into().ok() } else { None }
    }

    pub fn items(&self, id: Id) -> Option<&[Id]> {
        if let Node::Items(items) = &self.nodes[id] { Some(items) } else { None }
    }

    /// The module and name of a class or a function.
    pub fn global(&self, id: Id) -> Option<(&'a [u8], &'a [u8])> {
        // Old versions of torch save a model's class as ("module", class, file, source).
        let id = match self.nodes[id] {
            Node::Persistent(reference) => *self.items(reference)?.get(1)?,
            _ => id,
        };
        if let Node::Global { module, name } = self.nodes[id] { Some((module, name)) } else { None }
    }

    pub fn call(&self, id: Id) -> Option<&Call> {
        if let Node::Call(call) = &self.nodes[id] { Some(call) } else { None }
    }

    /// The entries of a dict of any class, or else the attributes of an object.
    pub fn entries(&self, id: Id) -> &[(Id, Id)] {
        match &self.nodes[id] {
            Node::Dict(entries) => entries,
            Node::Call(call) if !call.entries.is_empty() => &call.entries,
            Node::Call(call) => match call.state.map(|state| &self.nodes[state]) {
                Some(Node::Dict(attributes)) => attributes,
                _ => &[],
            },
            _ => &[],
        }
    }
}

#[derive(Default)]
struct Machine<'a> {
    input: &'a [u8],
    nodes: Vec<Node<'a>>,
    stack: Vec<Id>,
    marks: Vec<usize>,
    memo: HashMap<u64, Id>,
    /// How many entries have been copied out of the arguments of `OrderedDict(…)`.
    copied: usize,
}

fn malformed(why: &str) -> Refusal {
    Refusal::Malformed(format!("its pickle {why}"))
}

impl<'a> Machine<'a> {
    /// Runs one instruction of the binary protocols, 2 to 5. `pickletools` describes them.
    fn run(&mut self, opcode: u8) -> Result<(), Refusal> {
        let node = match opcode {
            b'N' => Node::None,
            0x88 | 0x89 => Node::Bool(opcode == 0x88),
            b'K' => Node::Int(self.unsigned(1)? as i64),
            b'M' => Node::Int(self.unsigned(2)? as i64),
            b'J' => integer(self.take(4)?),
            0x8a => integer(self.counted(1)?),
            0x8b => integer(self.counted(4)?),
            b'G' => Node::Float(f64::from_bits(self.unsigned(8)?.swap_bytes())),
            b'U' | 0x8c => Node::Str(self.counted(1)?),
            b'T' | b'X' => Node::Str(self.counted(4)?),
            0x8d => Node::Str(self.counted(8)?),
            b'C' => Node::Bytes(self.counted(1)?),
            b'B' => Node::Bytes(self.counted(4)?),
            0x8e | 0x96 => Node::Bytes(self.counted(8)?),

            b')' | b']' | 0x8f => Node::Items(Vec::new()),
            0x85..=0x87 => Node::Items(self.pop_last(usize::from(opcode - 0x84))?),
            b't' | b'l' | 0x91 => Node::Items(self.pop_marked()?),
            b'}' => Node::Dict(Vec::new()),
            b'd' => Node::Dict(pairs(&self.pop_marked()?)?),

            b'c' => Node::Global { module: self.line()?, name: self.line()? },
            0x93 => match self.pop_array()?.map(|id| &self.nodes[id]) {
                [&Node::Str(module), &Node::Str(name)] => Node::Global { module, name },
                _ => return Err(malformed("names a class by something that is no text")),
            },
            b'R' | 0x81 => self.pop_array().and_then(|[callee, with]| self.call(callee, with))?,
            0x92 => self.pop_array().and_then(|[callee, with, _]| self.call(callee, with))?,
            b'o' => self.pop_marked().map(|_| Node::Other)?,
            b'Q' => Node::Persistent(self.pop()?),
            _ => return self.rearrange(opcode),
        };
        self.stack.push(self.nodes.len());
        self.nodes.push(node);
        Ok(())
    }

    /// The instructions that make no new object.
    fn rearrange(&mut self, opcode: u8) -> Result<(), Refusal> {
        match opcode {
            0x80 => self.take(1).map(drop)?,
            0x95 => self.take(8).map(drop)?,
            b'(' => self.marks.push(self.stack.len()),
            b'0' => self.pop().map(drop)?,
            b'1' => self.pop_marked().map(drop)?,
            b'2' => self.stack.push(self.top()?),
            b'q' | b'r' | 0x94 => {
                let key = match opcode {
                    b'q' => self.unsigned(1)?,
                    b'r' => self.unsigned(4)?,
                    _ => self.memo.len() as u64,
                };
                self.memo.insert(key, self.top()?);
            }
            b'h' | b'j' => {
                let key = self.unsigned(if opcode == b'h' { 1 } else { 4 })?;
                let id =
                    self.memo.get(&key).ok_or_else(|| malformed("recalls an unknown object"))?;
                self.stack.push(*id);
            }
            b'a' | b'e' | 0x90 => {
                let added = if opcode == b'a' { self.pop_last(1)? } else { self.pop_marked()? };
                if let Node::Items(items) = self.top_node()? {
                    items.extend(added);
                }
            }
            b's' | b'u' => {
                let added = if opcode == b's' { self.pop_last(2)? } else { self.pop_marked()? };
                match self.top_node()? {
                    Node::Dict(entries) => entries.extend(pairs(&added)?),
                    Node::Call(call) => call.entries.extend(pairs(&added)?),
                    _ => {}
                }
            }
            b'b' => {
                let state = self.pop()?;
                if let Node::Call(call) = self.top_node()? {
                    call.state = Some(state);
                }
            }
            _ => return Err(malformed(&format!("has the unknown instruction {opcode:#04x}"))),
        }
        Ok(())
    }

    fn call(&mut self, callee: Id, arguments: Id) -> Result<Node<'a>, Refusal> {
        let mut call = Call { callee, arguments, ..Call::default() };
        let items =
            |id: Id| if let Node::Items(items) = &self.nodes[id] { &items[..] } else { &[] };
        // Python 2 writes `OrderedDict([[key, value], …])`.
        if let (Node::Global { name: b"OrderedDict", .. }, &[list]) =
            (&self.nodes[callee], items(arguments))
        {
            self.copied += items(list).len();
            if self.copied > MAX_INSTRUCTIONS {
                return Err(Refusal::Limit {
                    what: "dict entries",
                    limit: MAX_INSTRUCTIONS as u64,
                });
            }
            let pair =
                |&id: &Id| if let &[key, value] = items(id) { Some((key, value)) } else { None };
            call.entries = items(list).iter().filter_map(pair).collect();
        }
        Ok(Node::Call(Box::new(call)))
    }

    fn take(&mut self, count: usize) -> Result<&'a [u8], Refusal> {
        self.input.split_off(..count).ok_or_else(|| malformed("is cut short"))
    }

    fn unsigned(&mut self, width: usize) -> Result<u64, Refusal> {
        Ok(self.take(width)?.iter().rfold(0, |sum, &byte| sum << 8 | u64::from(byte)))
    }

    /// Bytes that follow their own length.
    fn counted(&mut self, width: usize) -> Result<&'a [u8], Refusal> {
        let count = self.unsigned(width)?;
        self.take(count.try_into().unwrap_or(usize::MAX))
    }

    fn line(&mut self) -> Result<&'a [u8], Refusal> {
        let length = self.input.iter().position(|&byte| byte == b'\n').unwrap_or(usize::MAX);
        let line = self.take(length)?;
        self.take(1).map(|_| line)
    }

    fn top(&self) -> Result<Id, Refusal> {
        self.stack.last().copied().ok_or_else(|| malformed("uses an object that it lacks"))
    }

    fn top_node(&mut self) -> Result<&mut Node<'a>, Refusal> {
        self.top().map(|id| &mut self.nodes[id])
    }

    fn pop(&mut self) -> Result<Id, Refusal> {
        self.pop_array().map(|[id]| id)
    }

    fn pop_array<const N: usize>(&mut self) -> Result<[Id; N], Refusal> {
        self.pop_last(N).map(|ids| std::array::from_fn(|index| ids[index]))
    }

    fn pop_last(&mut self, count: usize) -> Result<Vec<Id>, Refusal> {
        let start = self.stack.len().checked_sub(count);
        Ok(self
            .stack
            .drain(start.ok_or_else(|| malformed("uses an object that it lacks"))?..)
            .collect())
    }

    fn pop_marked(&mut self) -> Result<Vec<Id>, Refusal> {
        let count = self.marks.pop().and_then(|mark| self.stack.len().checked_sub(mark));
        self.pop_last(count.ok_or_else(|| malformed("closes a list that it has not opened"))?)
    }
}

/// From two's complement, little-endian.
fn integer(bytes: &[u8]) -> Node<'_> {
    match bytes.split_last() {
        None => Node::Int(0),
        Some((&high, low)) if low.len() < 8 => {
            Node::Int(low.iter().rfold(i64::from(high as i8), |n, &byte| n << 8 | i64::from(byte)))
        }
        Some(_) => Node::Bytes(bytes),
    }
}

fn pairs(ids: &[Id]) -> Result<Vec<(Id, Id)>, Refusal> {
    match ids.as_chunks() {
        (pairs, []) => Ok(pairs.iter().map(|&[key, value]| (key, value)).collect()),
        _ => Err(malformed("has a key without a value")),
    }
}
