//! A call's route and steps, as in `Links::route`, `pieces.cuh` and `two_shot.cuh`.

pub const MOST_MEMBERS: usize = 3;
pub const MOST_WARPS: usize = 2;
/// The places of one member, which is the greatest depth.
pub const PLACES_EACH: usize = 2;
pub const PLACES: usize = MOST_MEMBERS * PLACES_EACH;

/// Roots are positions in the group.
#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq)]
pub enum Pattern {
    /// One-shot, and every other collective in which all send to all.
    AllToAll,
    FromRoot(u8),
    ToRoot(u8),
    TwoShot,
}

/// It is its own signature, so calls that are alike cannot be told apart.
#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq)]
pub struct Call {
    pub pattern: Pattern,
    /// In a piece, or for two-shot in the tensor.
    pub lines: u8,
    pub depth: u8,
    pub warps: u8,
    /// Whether the group is in descending order.
    pub reversed: bool,
    /// Whether the last line ends before the lane that the model follows.
    pub is_short: bool,
    /// How many members further on each share of a two-shot span goes.
    pub turn: u8,
    /// `Route::writes_once`. It makes an all-to-all a gather, and `ToRoot` never has it.
    pub writes_once: bool,
}

/// A bit for each slot that has a line, and for each in which the model's lane has bytes.
#[derive(Clone, Copy)]
pub struct Lines {
    pub any_lane: u32,
    pub this_lane: u32,
    pub are_common: bool,
}

/// The arguments of `send` and `receive`.
#[derive(Clone, Copy)]
pub struct Step {
    pub sent: Lines,
    pub received: Lines,
}

/// A call as one member sees it.
#[derive(Clone, Copy)]
pub struct Route {
    pub call: Call,
    pub members: usize,
    pub index: usize,
}

impl Route {
    fn depth(self) -> usize {
        self.call.depth.into()
    }

    /// A member's position from its index, and the other way round.
    pub fn position(self, index: usize) -> usize {
        if self.call.reversed { self.members - 1 - index } else { index }
    }

    /// Each remote slot, its member's index, and which of that member's slots it is.
    pub fn remote_slots(self) -> impl Iterator<Item = (usize, usize, usize)> {
        let slots = 0..self.members * self.depth();
        slots
            .map(move |slot| (slot, self.position(slot / self.depth()), slot % self.depth()))
            .filter(move |&(_, member, _)| member != self.index)
    }

    /// A warp's `number`-th step, if it has that many.
    pub fn step(self, warp: usize, number: usize) -> Option<Step> {
        let Call { pattern, lines, warps, is_short, .. } = self.call;
        let depth = self.depth();
        let (span_lines, round) = match pattern {
            Pattern::TwoShot => (depth * self.members, number / 2),
            _ => (depth, number),
        };
        let line = (warp + round * usize::from(warps)) * span_lines;
        if warp >= warps.into() || (line > 0 && line >= lines.into()) {
            return None;
        }
        let left = usize::from(lines) - line;
        let [any, this] = [left, left - usize::from(is_short)]
            .map(|left| self.slots(low_bits(span_lines.min(left)), number));
        let is_scatter = pattern == Pattern::TwoShot && number.is_multiple_of(2);
        let are_common = self.call.writes_once && !is_scatter;
        Some(Step {
            sent: Lines { any_lane: any.0, this_lane: this.0, are_common },
            received: Lines { any_lane: any.1, this_lane: this.1, are_common },
        })
    }

    /// The slots that a lane with bytes in the lines `span` sends and receives in step `number`.
    fn slots(self, span: u32, number: usize) -> (u32, u32) {
        let (depth, position) = (self.depth(), self.position(self.index));
        let (slots, shift) = (self.members * depth, usize::from(self.call.turn) * depth);
        let span = (span << shift | span >> (slots - shift)) & low_bits(slots);
        let first_slots = low_bits(slots) / low_bits(depth);
        let rooted = |root: u8| match usize::from(root) {
            root if root == position => (span * first_slots, 0),
            root => (0, span << (root * depth)),
        };
        let swapped = |(first, second)| (second, first);
        let own_share = (span >> (position * depth) & low_bits(depth)) * first_slots;
        match self.call.pattern {
            Pattern::AllToAll => (span * first_slots, span * first_slots),
            Pattern::FromRoot(root) => rooted(root),
            Pattern::ToRoot(root) => swapped(rooted(root)),
            Pattern::TwoShot if number.is_multiple_of(2) => (span, own_share),
            Pattern::TwoShot => (own_share, span),
        }
    }
}

fn low_bits(count: usize) -> u32 {
    (1 << count) - 1
}
