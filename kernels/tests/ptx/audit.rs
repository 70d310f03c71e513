//! Finds where each address comes from, and holds every access to the rules for that memory.

use std::collections::{BTreeSet, HashMap};
use std::mem::offset_of;

use mdtrt_kernels::{GuardParams, NormParams, PiecesParams, Route, SLOTS, variants};

use crate::parse::{Instruction, functions, without_comments};

const _: () = assert!(offset_of!(NormParams, route) == 0 && offset_of!(PiecesParams, route) == 0);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Memory {
    /// Another member's buffer.
    Theirs,
    /// Another member's common lines, which are in host memory.
    Common,
    /// Written by other members or the host.
    Shared,
    /// Only this GPU's.
    Counters,
}

/// What the pointer at an offset in a kernel's parameters points to, unless it is private.
type MemoryAt = fn(i64) -> Option<Memory>;

fn in_guard(offset: i64) -> Option<Memory> {
    (offset == offset_of!(GuardParams, status) as i64).then_some(Memory::Shared)
}

fn in_route(offset: i64) -> Option<Memory> {
    let fields = [
        (offset_of!(Route, line_out), SLOTS, Memory::Theirs),
        (offset_of!(Route, common_in), SLOTS, Memory::Common),
        (offset_of!(Route, mailboxes), 1, Memory::Shared),
        (offset_of!(Route, status), 1, Memory::Shared),
        (offset_of!(Route, counters), 1, Memory::Counters),
    ];
    let holds = |start: usize, count| (0..8 * i64::from(count)).contains(&(offset - start as i64));
    fields.into_iter().find(|&(start, count, _)| holds(start, count)).map(|field| field.2)
}

/// The rules that `ptx` breaks, each with a function that does.
pub fn audit(ptx: &str) -> BTreeSet<(&'static str, String)> {
    let code = without_comments(ptx);
    let mut functions = Vec::from_iter(functions(&code));
    // Callers first, since they say what their callees' parameters are.
    functions.sort_by_key(|(_, function)| !function.is_entry);
    let mut arguments = HashMap::new();
    let mut broken = BTreeSet::new();
    let entry_points = Vec::from_iter(variants().into_iter().map(|it| it.entry_point()));
    for (name, function) in functions {
        let params = entry_points.iter().find(|it| it.symbol == name).map(|it| it.params);
        let talks = matches!(params, Some("NormParams" | "PiecesParams"));
        // Functions have their parameters' types in their names.
        let guards = params.unwrap_or(name).contains("GuardParams");
        let is_traced = talks || (guards && function.is_entry);
        let own = format!("{name}_param_0");
        let offsets = parameter_offsets(&function.body, is_traced.then_some(&own), &mut arguments);
        let pointers = pointers(&function.body, &offsets, if guards { in_guard } else { in_route });
        let target = |it: &Instruction| pointers.get(it.address()?.0).copied();
        let mut rules = Vec::new();
        for instruction in &function.body {
            let stores_pointer = instruction.name() == "st"
                && instruction.operands.iter().any(|it| pointers.contains_key(it));
            rules.extend(stores_pointer.then_some("a shared address leaves the registers"));
            rules.extend(broken_rule(instruction, target(instruction)));
        }
        let uses = |memory| function.body.iter().any(|it| target(it) == Some(memory));
        if talks && !(uses(Memory::Theirs) && uses(Memory::Shared)) {
            rules.push("a kernel does not use its route");
        }
        broken.extend(rules.into_iter().map(|rule| (rule, name.to_owned())));
    }
    broken
}

fn broken_rule(it: &Instruction, memory: Option<Memory>) -> Option<&'static str> {
    let is_system = it.has("sys") && it.has("relaxed");
    let is_cluster_setup = it.has("mbarrier_init");
    Some(match (it.name(), memory) {
        ("trap" | "brkpt", _) => "a trap",
        (name, _) if name == "ldu" || it.has("nc") => "a load through the read-only cache",
        _ if it.has("volatile") => "a volatile access",
        ("fence" | "membar", _) if !it.has("sys") && !is_cluster_setup => "a narrow fence",
        // This proves that the tracing misses nothing.
        (_, None) if is_system => "a system access to an unknown address",
        (_, None | Some(Memory::Counters)) => return None,
        ("atom" | "red", _) => "an atomic on shared memory",
        _ if !is_system => "a weak or narrow access to shared memory",
        ("ld", Some(Memory::Theirs)) => "a read of another member's memory",
        ("st", Some(Memory::Common)) => "a write to another member's common lines",
        _ => return None,
    })
}

/// The registers that point into the kernel's parameters, and how far. An index that varies counts
/// as 0, which stays within its array. `arguments` holds the same for functions' parameters.
fn parameter_offsets<'a>(
    body: &[Instruction<'a>],
    kernel_parameter: Option<&'a String>,
    arguments: &mut HashMap<String, i64>,
) -> HashMap<&'a str, i64> {
    let mut offsets = HashMap::from_iter(kernel_parameter.map(|name| (name.as_str(), 0)));
    let mut passed = Vec::new();
    for it in body {
        let known = |operands: &[&str]| operands.iter().find_map(|it| offsets.get(it).copied());
        let offset = match (it.name(), it.address()) {
            ("mov" | "cvta", _) => known(&it.operands[1..]),
            ("add", _) => {
                known(&it.operands[1..]).map(|at| at + it.operands[2].parse().unwrap_or(0))
            }
            ("ld", Some((base, 0))) => arguments.get(base).copied(),
            ("st", Some((base, 0))) if it.has("param") => {
                passed.extend(known(&it.operands[1..]).map(|offset| (base, offset)));
                None
            }
            ("call", _) => {
                let mut operands = it.operands.iter().skip_while(|it| it.starts_with("retval"));
                let callee = operands.next().unwrap();
                for (number, name) in operands.enumerate() {
                    let given = passed.iter().filter(|it| it.0 == *name);
                    arguments.extend(given.map(|it| (format!("{callee}_param_{number}"), it.1)));
                }
                passed.clear();
                None
            }
            _ => None,
        };
        if let Some(offset) = offset {
            offsets.entry(it.operands[0]).or_insert(offset);
        }
    }
    offsets
}

/// The registers that may, on any path, hold something computed from one of the route's pointers.
fn pointers<'a>(
    body: &[Instruction<'a>],
    offsets: &HashMap<&str, i64>,
    memory_at: MemoryAt,
) -> HashMap<&'a str, Memory> {
    let mut pointers = HashMap::new();
    for it in body.iter().filter(|it| it.name() == "ld" && (it.has("u64") || it.has("b64"))) {
        let (base, offset) = it.address().unwrap();
        let Some(start) = offsets.get(base) else { continue };
        for (at, &register) in (start + offset..).step_by(8).zip(&it.operands) {
            pointers.extend(
                memory_at(at).filter(|_| register.starts_with('%')).map(|it| (register, it)),
            );
        }
    }
    loop {
        let before = pointers.clone();
        for it in body.iter().filter(|it| it.address().is_none() && it.name() != "setp") {
            // The strictest memory wins.
            if let Some(&memory) = it.operands.iter().filter_map(|it| pointers.get(it)).min() {
                pointers.insert(it.operands[0], memory);
            }
        }
        if pointers == before {
            return pointers;
        }
    }
}
