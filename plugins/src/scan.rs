//! Finds saved states in an engine file, which holds each several times, unaligned and unordered.

use std::io::{self, Read};

use mdtrt_comm::Error;
use memchr::memmem::Finder;

use crate::{LayerSpec, state};

const READ_BYTES: usize = 1 << 20;
const MAX_FAULTS: usize = 16;

/// What a file holds.
#[derive(Debug, Default)]
pub struct Scan {
    /// The distinct layers, ordered by name.
    pub layers: Vec<LayerSpec>,
    /// The first few states that could not be read, each with its offset in the message.
    pub faults: Vec<Error>,
}

/// Reads `file` to its end, a piece at a time.
pub fn scan(mut file: impl Read) -> io::Result<Scan> {
    let magic = state::magic();
    let finder = Finder::new(&magic);
    let mut found = Scan::default();
    let (mut window, mut window_offset) = (Vec::new(), 0);
    loop {
        let ended = file.by_ref().take(READ_BYTES as u64).read_to_end(&mut window)? < READ_BYTES;
        // A state that starts later may reach beyond the window, so it waits for the next one.
        let limit = window.len() - if ended { 0 } else { state::MAX_BYTES };
        let mut next = 0;
        while let Some(at) = finder.find(&window[next..]).map(|n| next + n).filter(|&n| n < limit) {
            next = at + found.read(&window[at..], window_offset + at).unwrap_or(magic.len());
        }
        if ended {
            return Ok(found);
        }
        window_offset += window.drain(..limit.max(next)).len();
    }
}

impl Scan {
    /// Notes the state that `bytes` start with, and gives its length if it is sound.
    fn read(&mut self, bytes: &[u8], offset: usize) -> Option<usize> {
        let read = state::length(bytes)
            .and_then(|length| Ok((LayerSpec::restore(&bytes[..length])?, length)));
        match read {
            Ok((layer, length)) => {
                let key = (layer.name(), layer.state());
                let place = self.layers.binary_search_by(|it| (it.name(), it.state()).cmp(&key));
                if let Err(place) = place {
                    self.layers.insert(place, layer);
                }
                return Some(length);
            }
            Err(error) if self.faults.len() < MAX_FAULTS => {
                self.faults.push(error.within(format_args!("at byte {offset}")));
            }
            Err(_) => {}
        }
        None
    }
}
