//! Relaxed memory. Each 64-bit word is a location of its own, and only coherence holds: a load
//! returns the store that the last load did, or any later one. So stores arrive as late as they
//! like, in any order between words.

use crate::call::{Call, MAILBOX_SLOTS};

/// Which step of which call a word was sent for, and by whom. The protocol never looks at it.
#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq)]
pub struct Origin {
    pub sender: u8,
    pub call: u8,
    pub step: u8,
}

#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq)]
pub struct Word {
    pub phase: bool,
    /// `None` in a line.
    pub header_hash: Option<Call>,
    /// `None` once it has been read: no later step may take it.
    pub origin: Option<Origin>,
}

/// The 16 bytes of a line header, or of one lane's part of a line.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Part {
    Line,
    LineHeader,
    /// A common line. Each reader has its own view of it, so each mailbox holds one.
    Common,
}

/// The addresses in a mailbox of a part's two words.
pub fn addresses(half: bool, mailbox_slot: usize, part: Part) -> [u8; 2] {
    let vector = (usize::from(half) * MAILBOX_SLOTS + mailbox_slot) * 3 + part as usize;
    [0, 1].map(|word| 2 * vector as u8 + word)
}

/// One warp's mailbox on one member.
#[derive(Clone, Debug, Default, Hash, PartialEq, Eq)]
pub struct Mailbox {
    /// For each address, the phase bit of the store that was read last.
    read_phases: u128,
    /// The later stores, by address and then oldest first.
    unread: Vec<(u8, Word)>,
}

impl Mailbox {
    pub fn store(&mut self, address: u8, word: Word) {
        let at = self.unread.partition_point(|&(other, _)| other <= address);
        self.unread.insert(at, (address, word));
    }

    /// All that a load may return, oldest first. The last is what it returns in the end.
    pub fn visible(&self, address: u8) -> impl Iterator<Item = Word> {
        let read =
            Word { phase: self.read_phases >> address & 1 != 0, header_hash: None, origin: None };
        let unread = self.unread.iter().filter(move |&&(other, _)| other == address);
        std::iter::once(read).chain(unread.map(|&(_, word)| word))
    }

    /// Loads the `choice`-th of what is visible.
    pub fn load(&mut self, address: u8, choice: usize) -> Word {
        let word = self.visible(address).nth(choice).expect("the choice is visible");
        let first = self.unread.partition_point(|&(other, _)| other < address);
        self.unread.drain(first..first + choice);
        self.read_phases = self.read_phases & !(1 << address) | u128::from(word.phase) << address;
        word
    }
}
