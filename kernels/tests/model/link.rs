//! `link.cuh` for one warp, with one lane standing for all. A short line may end before it.

use crate::call::{Call, Lines, PLACES, PLACES_EACH, Route};
use crate::memory::{Mailbox, Origin, Part, Word, addresses};

/// A needed part of the protocol, to take away.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flaw {
    OneHalf,
    NoLabelWithoutLine,
    NoWaitForLabels,
    LineTagInOneWord,
    LabelTagInOneWord,
    LinesTrustTheirLabel,
    TagsFlipForUnsentLines,
    LanesShareTags,
    IdleSlotsStayInTheirHalf,
    TagsAreNotSaved,
    PlacesFollowPositions,
    NoSignature,
    DepartureCountsAtOnce,
    DepartureIsIgnored,
    FailureIsForgotten,
    CommonLinesShareTags,
    CommonTagsIgnoreTheHalf,
}

// A place's tags, for the lane and the label: four for each half, the one in use first, and a flag.
const LINE_OUT: u16 = 1;
const LABEL_OUT: u16 = 2;
const LINE_IN: u16 = 4;
const LABEL_IN: u16 = 8;
const SECOND_HALF: u16 = 0x100;
/// The tag of a common line in the first half. The next bit is that of the second.
const COMMON: u16 = 0x200;

/// A warp's tags words, by place.
pub type Tags = [u16; PLACES];

/// A word that `poll` waits for.
pub struct Awaited {
    pub member: usize,
    pub address: u8,
    /// `None` only through a flaw.
    tag: Option<bool>,
    signature: Option<Call>,
}

impl Awaited {
    pub fn is_new(&self, word: Word) -> bool {
        self.tag.is_none_or(|tag| tag == word.tag)
    }

    pub fn is_foreign(&self, word: Word) -> bool {
        self.signature.zip(word.signature).is_some_and(|(mine, theirs)| mine != theirs)
    }
}

pub struct Link {
    pub route: Route,
    pub tags: Tags,
    pub flaw: Option<Flaw>,
}

impl Link {
    /// `Link::send`. `mailboxes` are this warp's on each member.
    pub fn send(&mut self, lines: Lines, origin: Origin, mailboxes: &mut [Mailbox]) {
        let half = self.current_half();
        let (part, line_tag) = self.line(lines, half, LINE_OUT);
        let (index, depth) = (self.route.index, usize::from(self.route.call.depth));
        for nth in (0..depth).filter(|_| lines.are_common) {
            if has(lines.this_lane, self.route.position(index) * depth + nth) {
                self.tags[self.place(index, nth)] ^= line_tag;
            }
        }
        for (slot, member, nth) in self.route.remote_slots() {
            let (has_line, place) = (has(lines.this_lane, slot), self.place(member, nth));
            let (line_place, flipped) =
                if lines.are_common { (self.place(index, nth), 0) } else { (place, line_tag) };
            let labelled = self.flip(lines, slot, place, flipped, LABEL_OUT);
            let mut store = |part, place: usize, tag: u16, signature| {
                let tag = self.tags[place] & tag != 0;
                for address in addresses(half, self.place(index, nth), part) {
                    mailboxes[member].store(address, Word { tag, signature, origin: Some(origin) });
                }
            };
            if has_line {
                store(part, line_place, line_tag, None);
            }
            if labelled {
                store(Part::Label, place, LABEL_OUT, Some(self.route.call));
            }
        }
    }

    /// `Link::poll`: what its loop waits for, a vector's two words at a time. Leaves the tags as
    /// they are after the loop.
    pub fn poll(&mut self, lines: Lines) -> Vec<Awaited> {
        let half = self.current_half();
        let (part, line_tag) = self.line(lines, half, LINE_IN);
        let mut awaited = Vec::new();
        for (slot, member, nth) in self.route.remote_slots() {
            let (has_line, place) = (has(lines.this_lane, slot), self.place(member, nth));
            let labelled = self.flip(lines, slot, place, line_tag, LABEL_IN);
            let mut wait = |part, tag: u16, signature| {
                for (word, address) in addresses(half, place, part).into_iter().enumerate() {
                    let tag = self.checks_tag(part, word).then_some(self.tags[place] & tag != 0);
                    awaited.push(Awaited { member, address, tag, signature });
                }
            };
            if has_line {
                wait(part, line_tag, None);
            }
            if labelled && (has_line || !self.has(Flaw::NoWaitForLabels)) {
                let signature = (!self.has(Flaw::NoSignature)).then_some(self.route.call);
                wait(Part::Label, LABEL_IN, signature);
            }
        }
        for place in 0..PLACES {
            let is_idle = place % PLACES_EACH >= self.route.call.depth.into();
            let stays =
                self.has(Flaw::OneHalf) || (is_idle && self.has(Flaw::IdleSlotsStayInTheirHalf));
            let tags = self.tags[place];
            if !stays {
                self.tags[place] =
                    (tags & 0x0f) << 4 | (tags & 0xf0) >> 4 | (tags ^ SECOND_HALF) & !0xff;
            }
        }
        awaited
    }

    /// Where a step's lines lie, and their tag, which is `usual` unless they are common.
    fn line(&self, lines: Lines, half: bool, usual: u16) -> (Part, u16) {
        match self.flaw {
            _ if !lines.are_common => (Part::Line, usual),
            Some(Flaw::CommonLinesShareTags) => (Part::Common, usual),
            Some(Flaw::CommonTagsIgnoreTheHalf) => (Part::Common, COMMON),
            _ => (Part::Common, COMMON << u16::from(half)),
        }
    }

    /// `Link::flip_lines` and `Link::flip_label` for one slot. Returns whether a label travels.
    fn flip(&mut self, lines: Lines, slot: usize, place: usize, line: u16, label: u16) -> bool {
        let is_first = place.is_multiple_of(PLACES_EACH);
        let labelled =
            has(lines.any_lane, slot) || (is_first && !self.has(Flaw::NoLabelWithoutLine));
        let flipped = if self.has(Flaw::LanesShareTags) { lines.any_lane } else { lines.this_lane };
        if has(flipped, slot) || self.has(Flaw::TagsFlipForUnsentLines) {
            self.tags[place] ^= line;
        }
        if labelled {
            self.tags[place] ^= label;
        }
        labelled
    }

    fn current_half(&self) -> bool {
        self.tags[self.place(self.route.position(0), 0)] & SECOND_HALF != 0
    }

    fn place(&self, member: usize, nth: usize) -> usize {
        let by_position = self.has(Flaw::PlacesFollowPositions);
        PLACES_EACH * if by_position { self.route.position(member) } else { member } + nth
    }

    fn checks_tag(&self, part: Part, word: usize) -> bool {
        !matches!(
            (self.flaw, part, word),
            (Some(Flaw::LinesTrustTheirLabel), Part::Line, _)
                | (Some(Flaw::LineTagInOneWord), Part::Line, 1)
                | (Some(Flaw::LabelTagInOneWord), Part::Label, 1)
        )
    }

    fn has(&self, flaw: Flaw) -> bool {
        self.flaw == Some(flaw)
    }
}

fn has(slots: u32, slot: usize) -> bool {
    slots >> slot & 1 != 0
}
