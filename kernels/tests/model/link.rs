//! `link.cuh` for one warp, with one lane standing for all. A short line may end before it.

use crate::call::{Call, Lines, MAILBOX_SLOTS, MAILBOX_SLOTS_EACH, Route};
use crate::memory::{Mailbox, Origin, Part, Word, addresses};

/// A needed part of the protocol, to take away.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flaw {
    OneHalf,
    NoLineHeaderWithoutLine,
    NoWaitForLineHeaders,
    LinePhaseInOneWord,
    LineHeaderPhaseInOneWord,
    LinesTrustTheirLineHeader,
    PhasesFlipForUnsentLines,
    LanesSharePhases,
    IdleSlotsStayInTheirHalf,
    PhasesAreNotSaved,
    MailboxSlotsFollowPositions,
    NoHeaderHash,
    DepartureCountsAtOnce,
    DepartureIsIgnored,
    FailureIsForgotten,
    CommonLinesSharePhases,
    CommonPhasesIgnoreTheHalf,
}

// A mailbox slot's phase bits, for the lane and the line header: four for each half, the one in use first, and a flag.
const LINE_OUT: u16 = 1;
const LINE_HEADER_OUT: u16 = 2;
const LINE_IN: u16 = 4;
const LINE_HEADER_IN: u16 = 8;
const SECOND_HALF: u16 = 0x100;
/// The phase bit of a common line in the first half. The next bit is that of the second.
const COMMON: u16 = 0x200;

/// A warp's phase words, by mailbox slot.
pub type Phases = [u16; MAILBOX_SLOTS];

/// A word that `poll` waits for.
pub struct Awaited {
    pub member: usize,
    pub address: u8,
    /// `None` only through a flaw.
    phase: Option<bool>,
    header_hash: Option<Call>,
}

impl Awaited {
    pub fn is_new(&self, word: Word) -> bool {
        self.phase.is_none_or(|phase| phase == word.phase)
    }

    pub fn is_foreign(&self, word: Word) -> bool {
        self.header_hash.zip(word.header_hash).is_some_and(|(mine, theirs)| mine != theirs)
    }
}

pub struct Link {
    pub route: Route,
    pub phases: Phases,
    pub flaw: Option<Flaw>,
}

impl Link {
    /// `Link::send`. `mailboxes` are this warp's on each member.
    pub fn send(&mut self, lines: Lines, origin: Origin, mailboxes: &mut [Mailbox]) {
        let half = self.current_half();
        let (part, line_phase) = self.line(lines, half, LINE_OUT);
        let (index, lines_per_rank) =
            (self.route.index, usize::from(self.route.call.lines_per_rank));
        for nth in (0..lines_per_rank).filter(|_| lines.are_common) {
            if has(lines.this_lane, self.route.position(index) * lines_per_rank + nth) {
                self.phases[self.mailbox_slot(index, nth)] ^= line_phase;
            }
        }
        for (slot, member, nth) in self.route.remote_slots() {
            let (has_line, mailbox_slot) =
                (has(lines.this_lane, slot), self.mailbox_slot(member, nth));
            let (line_mailbox_slot, flipped) = if lines.are_common {
                (self.mailbox_slot(index, nth), 0)
            } else {
                (mailbox_slot, line_phase)
            };
            let labelled = self.flip(lines, slot, mailbox_slot, flipped, LINE_HEADER_OUT);
            let mut store = |part, mailbox_slot: usize, phase: u16, header_hash| {
                let phase = self.phases[mailbox_slot] & phase != 0;
                for address in addresses(half, self.mailbox_slot(index, nth), part) {
                    mailboxes[member]
                        .store(address, Word { phase, header_hash, origin: Some(origin) });
                }
            };
            if has_line {
                store(part, line_mailbox_slot, line_phase, None);
            }
            if labelled {
                store(Part::LineHeader, mailbox_slot, LINE_HEADER_OUT, Some(self.route.call));
            }
        }
    }

    /// `Link::poll`: what its loop waits for, a vector's two words at a time. Leaves the phase bits as
    /// they are after the loop.
    pub fn poll(&mut self, lines: Lines) -> Vec<Awaited> {
        let half = self.current_half();
        let (part, line_phase) = self.line(lines, half, LINE_IN);
        let mut awaited = Vec::new();
        for (slot, member, nth) in self.route.remote_slots() {
            let (has_line, mailbox_slot) =
                (has(lines.this_lane, slot), self.mailbox_slot(member, nth));
            let labelled = self.flip(lines, slot, mailbox_slot, line_phase, LINE_HEADER_IN);
            let mut wait = |part, phase: u16, header_hash| {
                for (word, address) in addresses(half, mailbox_slot, part).into_iter().enumerate() {
                    let phase = self
                        .checks_phase(part, word)
                        .then_some(self.phases[mailbox_slot] & phase != 0);
                    awaited.push(Awaited { member, address, phase, header_hash });
                }
            };
            if has_line {
                wait(part, line_phase, None);
            }
            if labelled && (has_line || !self.has(Flaw::NoWaitForLineHeaders)) {
                let header_hash = (!self.has(Flaw::NoHeaderHash)).then_some(self.route.call);
                wait(Part::LineHeader, LINE_HEADER_IN, header_hash);
            }
        }
        for mailbox_slot in 0..MAILBOX_SLOTS {
            let is_idle =
                mailbox_slot % MAILBOX_SLOTS_EACH >= self.route.call.lines_per_rank.into();
            let stays =
                self.has(Flaw::OneHalf) || (is_idle && self.has(Flaw::IdleSlotsStayInTheirHalf));
            let phases = self.phases[mailbox_slot];
            if !stays {
                self.phases[mailbox_slot] =
                    (phases & 0x0f) << 4 | (phases & 0xf0) >> 4 | (phases ^ SECOND_HALF) & !0xff;
            }
        }
        awaited
    }

    /// Where a step's lines lie, and their phase bit, which is `usual` unless they are common.
    fn line(&self, lines: Lines, half: bool, usual: u16) -> (Part, u16) {
        match self.flaw {
            _ if !lines.are_common => (Part::Line, usual),
            Some(Flaw::CommonLinesSharePhases) => (Part::Common, usual),
            Some(Flaw::CommonPhasesIgnoreTheHalf) => (Part::Common, COMMON),
            _ => (Part::Common, COMMON << u16::from(half)),
        }
    }

    /// `Link::flip_lines` and `Link::flip_line_header` for one slot. Returns whether a line header travels.
    fn flip(
        &mut self,
        lines: Lines,
        slot: usize,
        mailbox_slot: usize,
        line: u16,
        line_header: u16,
    ) -> bool {
        let is_first = mailbox_slot.is_multiple_of(MAILBOX_SLOTS_EACH);
        let labelled =
            has(lines.any_lane, slot) || (is_first && !self.has(Flaw::NoLineHeaderWithoutLine));
        let flipped =
            if self.has(Flaw::LanesSharePhases) { lines.any_lane } else { lines.this_lane };
        if has(flipped, slot) || self.has(Flaw::PhasesFlipForUnsentLines) {
            self.phases[mailbox_slot] ^= line;
        }
        if labelled {
            self.phases[mailbox_slot] ^= line_header;
        }
        labelled
    }

    fn current_half(&self) -> bool {
        self.phases[self.mailbox_slot(self.route.position(0), 0)] & SECOND_HALF != 0
    }

    fn mailbox_slot(&self, member: usize, nth: usize) -> usize {
        let by_position = self.has(Flaw::MailboxSlotsFollowPositions);
        MAILBOX_SLOTS_EACH * if by_position { self.route.position(member) } else { member } + nth
    }

    fn checks_phase(&self, part: Part, word: usize) -> bool {
        !matches!(
            (self.flaw, part, word),
            (Some(Flaw::LinesTrustTheirLineHeader), Part::Line, _)
                | (Some(Flaw::LinePhaseInOneWord), Part::Line, 1)
                | (Some(Flaw::LineHeaderPhaseInOneWord), Part::LineHeader, 1)
        )
    }

    fn has(&self, flaw: Flaw) -> bool {
        self.flaw == Some(flaw)
    }
}

fn has(slots: u32, slot: usize) -> bool {
    slots >> slot & 1 != 0
}
