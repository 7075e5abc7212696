//! Reads a pickle as data. Nothing is imported or called: a call is only recorded, with its arguments.

use std::collections::HashMap;

/// Far more than a dump's few thousand tensors take, and a bound on the memory that parsing needs.
const MOST_BYTES: usize = 8 << 20;

/// An index into [`Pickle::nodes`]. Objects refer to each other by it, so sharing and cycles cost nothing.
pub(super) type Id = usize;

#[derive(Debug, Clone)]
pub(super) enum Node<'a> {
    Integer(i64),
    Text(&'a str),
    /// A list or a tuple.
    Sequence(Vec<Id>),
    /// Keys and values in turn.
    Dict(Vec<Id>),
    Global {
        module: &'a str,
        name: &'a str,
    },
    Call {
        callee: Id,
        arguments: Id,
    },
    /// A reference to data outside the pickle.
    Persistent(Id),
    Other,
}

pub(super) struct Pickle<'a> {
    pub nodes: Vec<Node<'a>>,
    pub root: Id,
}

#[derive(Default)]
struct Machine<'a> {
    input: &'a [u8],
    nodes: Vec<Node<'a>>,
    stack: Vec<Id>,
    marks: Vec<usize>,
    memo: HashMap<usize, Id>,
}

/// None if the pickle is damaged, too large, or uses the text opcodes of protocol 0.
pub(super) fn parse(input: &[u8]) -> Option<Pickle<'_>> {
    let mut machine = Machine { input: Some(input).filter(|input| input.len() <= MOST_BYTES)?, ..Machine::default() };
    loop {
        match machine.take(1)?[0] {
            b'.' => return Some(Pickle { root: machine.stack.pop()?, nodes: machine.nodes }),
            opcode => machine.step(opcode)?,
        }
    }
}

impl<'a> Machine<'a> {
    fn step(&mut self, opcode: u8) -> Option<()> {
        match opcode {
            0x80 => drop(self.take(1)?), // PROTO
            0x95 => drop(self.take(8)?), // FRAME
            b'(' => self.marks.push(self.stack.len()),
            b'b' | b'0' => drop(self.stack.pop()?), // BUILD, whose state is not needed, and POP
            b'1' | 0x90 => drop(self.pop_to_mark()?), // POP_MARK, ADDITEMS
            b'q' | b'r' | 0x94 => {
                // BINPUT, LONG_BINPUT, MEMOIZE
                let key =
                    if opcode == 0x94 { self.memo.len() } else { self.number(if opcode == b'q' { 1 } else { 4 })? };
                self.memo.insert(key, *self.stack.last()?);
            }
            b'h' | b'j' => {
                // BINGET, LONG_BINGET
                let key = self.number(if opcode == b'h' { 1 } else { 4 })?;
                self.stack.push(*self.memo.get(&key)?);
            }
            b'a' | b's' => {
                // APPEND, SETITEM
                let items = self.pop(if opcode == b'a' { 1 } else { 2 })?;
                self.extend(items, opcode == b's')?;
            }
            b'e' | b'u' => {
                // APPENDS, SETITEMS
                let items = self.pop_to_mark()?;
                self.extend(items, opcode == b'u')?;
            }
            _ => {
                let node = self.new_node(opcode)?;
                self.stack.push(self.nodes.len());
                self.nodes.push(node);
            }
        }
        Some(())
    }

    fn new_node(&mut self, opcode: u8) -> Option<Node<'a>> {
        Some(match opcode {
            b'K' => Node::Integer(self.number(1)? as i64),
            b'M' => Node::Integer(self.number(2)? as i64),
            b'J' => Node::Integer((self.number(4)? as i32).into()),
            0x8a => self.counted(1).map(long)?,
            0x8c | b'U' => self.counted(1).map(text)?,
            b'X' | b'T' => self.counted(4).map(text)?,
            b'C' => self.counted(1).map(|_| Node::Other)?,
            b'B' => self.counted(4).map(|_| Node::Other)?,
            0x8e | 0x96 => self.counted(8).map(|_| Node::Other)?,
            b'G' => self.take(8).map(|_| Node::Other)?,
            b'N' | 0x88 | 0x89 | 0x8f => Node::Other, // None, True, False, an empty set
            b'}' => Node::Dict(Vec::new()),
            b']' | b')' => Node::Sequence(Vec::new()),
            b't' | b'l' | 0x91 => Node::Sequence(self.pop_to_mark()?),
            0x85..=0x87 => Node::Sequence(self.pop(usize::from(opcode - 0x84))?), // TUPLE1 to TUPLE3
            b'c' => Node::Global { module: self.line()?, name: self.line()? },
            0x93 => match self.pop(2)?.iter().map(|&id| &self.nodes[id]).collect::<Vec<_>>()[..] {
                [&Node::Text(module), &Node::Text(name)] => Node::Global { module, name },
                _ => return None,
            },
            b'R' | 0x81 => self.pop(2).map(|two| Node::Call { callee: two[0], arguments: two[1] })?, // REDUCE, NEWOBJ
            b'Q' => Node::Persistent(self.stack.pop()?),
            _ => return None,
        })
    }

    /// An object that is given items, such as an `OrderedDict`, becomes a plain container of them.
    fn extend(&mut self, items: Vec<Id>, is_dict: bool) -> Option<()> {
        match &mut self.nodes[*self.stack.last()?] {
            Node::Sequence(own) | Node::Dict(own) => own.extend(items),
            object => *object = if is_dict { Node::Dict(items) } else { Node::Sequence(items) },
        }
        Some(())
    }

    fn pop(&mut self, count: usize) -> Option<Vec<Id>> {
        Some(self.stack.split_off(self.stack.len().checked_sub(count)?))
    }

    fn pop_to_mark(&mut self) -> Option<Vec<Id>> {
        let count = self.stack.len().checked_sub(self.marks.pop()?)?;
        self.pop(count)
    }

    fn take(&mut self, count: usize) -> Option<&'a [u8]> {
        self.input.split_off(..count)
    }

    fn number(&mut self, bytes: usize) -> Option<usize> {
        Some(self.take(bytes)?.iter().rev().fold(0, |number, &byte| number << 8 | usize::from(byte)))
    }

    /// Bytes that follow their own count.
    fn counted(&mut self, count_bytes: usize) -> Option<&'a [u8]> {
        let count = self.number(count_bytes)?;
        self.take(count)
    }

    fn line(&mut self) -> Option<&'a str> {
        let line = self.take(self.input.iter().position(|&byte| byte == b'\n')? + 1)?;
        Some(std::str::from_utf8(line).ok()?.trim_end())
    }
}

fn text(bytes: &[u8]) -> Node<'_> {
    std::str::from_utf8(bytes).map_or(Node::Other, Node::Text)
}

/// A little-endian two's complement integer of any length.
fn long(bytes: &[u8]) -> Node<'_> {
    let sign = if bytes.last().is_some_and(|byte| byte & 0x80 != 0) { -1 } else { 0 };
    if bytes.len() > 8 {
        Node::Other
    } else {
        Node::Integer(bytes.iter().rev().fold(sign, |n, &byte| n << 8 | i64::from(byte)))
    }
}
