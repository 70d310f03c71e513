//! Runs every member's steps on the CPU, against a model of NCCL and of the copy kernel.

use std::collections::{HashMap, VecDeque};

use super::*;
use crate::{Buffer, CallLayout, Group};

const INPUT: u64 = 0x1000;
const OUTPUT: u64 = 0x2000;
const STAGING: Range<u64> = 0x3000..0x3140;
const UNTOUCHED: u8 = 0xee;

#[derive(Clone, Debug)]
struct Case {
    collective: Collective,
    group: Group,
    outer: usize,
    inner: usize,
    /// The member whose tensors start on an odd address.
    askew: Option<usize>,
}

struct Member {
    memory: Vec<u8>,
    allowed: [Range<u64>; 3],
    steps: VecDeque<Step>,
}

impl Case {
    fn bytes(&self, is_full: bool) -> usize {
        4 * self.outer * self.inner * if is_full { self.group.size() } else { 1 }
    }

    fn input(&self, rank: u32) -> Vec<u8> {
        let hash = |at: u32| ((at + 4099 * (rank + 1)).wrapping_mul(0x9e37_79b9) >> 13) as u8;
        (0..self.bytes(self.collective.splits_input()) as u32).map(hash).collect()
    }

    fn member(&self, index: usize) -> Member {
        let Self { collective, ref group, outer, inner, askew } = *self;
        let range = |start: u64, is_full| {
            let start = start + u64::from(askew == Some(index));
            start..start + self.bytes(is_full) as u64
        };
        let tensors = [(INPUT, collective.splits_input()), (OUTPUT, collective.joins_output())];
        let [from, to] = tensors.map(|(start, is_full)| range(start, is_full));
        // SAFETY: the scheduler reads only addresses and lengths.
        let [input, output] = [&from, &to]
            .map(|at| unsafe { Buffer::new(at.start as *const _, (at.end - at.start) as usize) });
        let length = inner * if collective.splits_input() { group.size() } else { 1 };
        let layout = CallLayout::plain(collective, DataType::Int32, &[outer, length], group);
        let call = layout.call(&[input, output]);
        let mut steps = VecDeque::new();
        let scheduler = Scheduler { index, members: group.size(), staging: STAGING };
        let mut sink = |step| {
            steps.push_back(step);
            Ok(())
        };
        scheduler.call(&call, &mut sink).unwrap();
        let allowed = [from.clone(), to, STAGING];
        let mut member = Member { memory: vec![UNTOUCHED; 0x4000], allowed, steps };
        member.write(from.start, &self.input(group.members()[index]));
        member
    }

    /// From the definition of the collectives.
    fn expected(&self, rank: u32) -> Vec<u8> {
        let (collective, ranks, run) = (self.collective, self.group.ranks(), 4 * self.inner);
        if collective.sole_receiver().is_some_and(|root| root != rank) {
            return vec![0; self.bytes(collective.joins_output())];
        }
        let position = self.group.position(rank).unwrap();
        let senders = collective.sole_sender().map_or(ranks.to_vec(), |root| vec![root]);
        let inputs: Vec<_> = senders.into_iter().map(|sender| self.input(sender)).collect();
        let row = |row| {
            let at = if collective.splits_input() { row * ranks.len() + position } else { row };
            let runs: Vec<_> = inputs.iter().map(|all| all[at * run..][..run].to_vec()).collect();
            if collective.joins_output() { runs.concat() } else { sum(runs) }
        };
        (0..self.outer).flat_map(row).collect()
    }
}

fn sum(terms: Vec<Vec<u8>>) -> Vec<u8> {
    let value = |term: &[u8], at: usize| u32::from_le_bytes(term[at..at + 4].try_into().unwrap());
    let total = |at| terms.iter().map(|term| value(term, at)).fold(0, u32::wrapping_add);
    (0..terms[0].len()).step_by(4).flat_map(|at| total(at).to_le_bytes()).collect()
}

impl Member {
    fn span(&self, address: u64, bytes: usize) -> Range<usize> {
        let holds = |at: &Range<u64>| at.start <= address && address + bytes as u64 <= at.end;
        assert!(self.allowed.iter().any(holds), "{bytes} bytes at {address:#x} are out of bounds");
        address as usize..address as usize + bytes
    }

    fn read(&self, address: u64, bytes: usize) -> Vec<u8> {
        self.memory[self.span(address, bytes)].to_vec()
    }

    fn write(&mut self, address: u64, data: &[u8]) {
        let span = self.span(address, data.len());
        self.memory[span].copy_from_slice(data);
    }

    /// Runs local steps, and returns the next operation of NCCL.
    fn advance(&mut self) -> Option<Step> {
        let locate = |region: Region, piece: u64, byte: u64| {
            let (byte, Region { run, run_stride, .. }) = (region.first + byte, region);
            let within = byte.checked_div(run).map_or(byte, |runs| runs * run_stride + byte % run);
            region.address + piece * region.piece_stride + within
        };
        loop {
            match self.steps.pop_front()? {
                Step::Zero { address, bytes } => self.write(address, &vec![0; bytes]),
                Step::Copy { params: CopyParams { input, output, bytes }, pieces } => {
                    for (byte, piece) in (0..bytes * pieces as u64).map(|i| (i % bytes, i / bytes))
                    {
                        let value = self.read(locate(input, piece, byte), 1);
                        self.write(locate(output, piece, byte), &value);
                    }
                }
                step => return Some(step),
            }
        }
    }
}

/// An operation's buffers, and what every member must pass alike: its kind, length and root.
fn terms(step: Step) -> (Transfer, (&'static str, usize, usize)) {
    let (kind, transfer, root) = match step {
        Step::AllReduce(transfer, _) => ("all-reduce", transfer, 0),
        Step::ReduceScatter(transfer, _) => ("reduce-scatter", transfer, 0),
        Step::Reduce { transfer, root, .. } => ("reduce", transfer, root),
        Step::AllGather(transfer) => ("all-gather", transfer, 0),
        Step::Broadcast { transfer, root } => ("broadcast", transfer, root),
        _ => panic!("{step:?} is no collective"),
    };
    assert!(!kind.contains("reduce") || (transfer.from | transfer.to) % 4 == 0, "{step:?}");
    (transfer, (kind, transfer.bytes, root))
}

fn collective(members: &mut [Member], steps: Vec<Step>) {
    let (transfers, shared): (Vec<_>, Vec<_>) = steps.into_iter().map(terms).unzip();
    assert!(shared.iter().all(|terms| *terms == shared[0]), "members disagree: {shared:?}");
    let (kind, bytes, root) = shared[0];
    let sent = |offset: usize| -> Vec<_> {
        let read = |(member, at): (&Member, &Transfer)| member.read(at.from + offset as u64, bytes);
        members.iter().zip(&transfers).map(read).collect()
    };
    let result = |index| match kind {
        "reduce" if index != root => Vec::new(),
        "reduce" | "all-reduce" => sum(sent(0)),
        "reduce-scatter" => sum(sent(index * bytes)),
        "all-gather" => sent(0).concat(),
        _ => sent(0).swap_remove(root),
    };
    let results: Vec<_> = (0..members.len()).map(result).collect();
    for ((member, transfer), result) in members.iter_mut().zip(transfers).zip(results) {
        member.write(transfer.to, &result);
    }
}

fn sends_and_receives(members: &mut [Member]) {
    let (mut under_way, mut receives) = (HashMap::new(), Vec::new());
    for (index, member) in members.iter_mut().enumerate() {
        loop {
            match member.steps.pop_front().unwrap() {
                Step::Send { from, bytes, peer } => {
                    assert!(under_way.insert((index, peer), member.read(from, bytes)).is_none());
                }
                Step::Receive { to, bytes, peer } => receives.push((peer, index, to, bytes)),
                Step::GroupEnd => break,
                step => panic!("{step:?} within a group"),
            }
        }
    }
    for (sender, receiver, to, bytes) in receives {
        let data = under_way.remove(&(sender, receiver)).expect("a receive has its send");
        assert_eq!(data.len(), bytes);
        members[receiver].write(to, &data);
    }
    assert!(under_way.is_empty(), "a send has no receive");
}

fn cases() -> impl Iterator<Item = Case> {
    let orders =
        [vec![4], vec![0, 4], vec![4, 0], vec![1, 4, 6], vec![6, 1, 4], vec![2, 4, 0, 9, 3]];
    let shapes = [(0, 3), (3, 0), (1, 1), (1, 4), (1, 93), (2, 1), (3, 7), (29, 1), (2, 47)];
    let collectives = [
        Collective::AllReduce(ReduceOp::Sum),
        Collective::AllGather,
        Collective::ReduceScatter(ReduceOp::Sum),
        Collective::AllToAll,
        Collective::Broadcast(4),
        Collective::ReduceToRoot(ReduceOp::Sum, 4),
        Collective::GatherToRoot(4),
        Collective::ScatterFromRoot(4),
    ];
    let mut cases = Vec::new();
    for group in orders.map(|ranks| Group::new(ranks).unwrap()) {
        for (collective, (outer, inner)) in collectives.iter().flat_map(|&c| shapes.map(|s| (c, s)))
        {
            let case = |askew| Case { collective, group: group.clone(), outer, inner, askew };
            cases.extend([None, Some(0), Some(1)].map(case));
        }
    }
    cases.into_iter()
}

#[test]
fn every_layout_gives_the_defined_result() {
    for case in cases() {
        let mut members: Vec<_> = (0..case.group.size()).map(|index| case.member(index)).collect();
        loop {
            let steps: Vec<_> = members.iter_mut().filter_map(Member::advance).collect();
            if steps.is_empty() {
                break;
            }
            assert_eq!(steps.len(), members.len(), "{case:?}: a member has finished early");
            match steps.iter().all(|step| matches!(step, Step::GroupStart)) {
                true => sends_and_receives(&mut members),
                false => collective(&mut members, steps),
            }
        }
        for (member, &rank) in members.iter().zip(case.group.members()) {
            let read = |at: &Range<u64>| member.read(at.start, (at.end - at.start) as usize);
            assert_eq!(read(&member.allowed[1]), case.expected(rank), "{case:?}, rank {rank}");
            assert_eq!(read(&member.allowed[0]), case.input(rank), "{case:?}, rank {rank}");
        }
    }
}

#[test]
fn layouts_that_nccl_takes_are_not_copied() {
    let is_plain = |case: &Case| case.outer == 1 && case.askew.is_none();
    for case in cases().filter(is_plain) {
        let copies = case.member(0).steps.iter().any(|step| matches!(step, Step::Copy { .. }));
        let is_permuted = !case.group.ranks().is_sorted() && case.inner > 0;
        let must = match case.collective {
            Collective::AllGather => is_permuted,
            Collective::ReduceScatter(_) => is_permuted || case.inner == 93,
            _ => false,
        };
        assert_eq!(copies, must, "{case:?}");
    }
}
