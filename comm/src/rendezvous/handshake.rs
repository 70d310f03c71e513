//! Mutual challenge and response. The secret itself never crosses a socket.
//!
//! The caller proves itself first, so anyone else who connects gets nothing to guess against.

use std::collections::VecDeque;
use std::io;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use hmac::{Hmac, Mac};
use rustix::event::PollFd;
use sha2::Sha256;

use super::connection::{Connection, Ready, readable};
use super::fork::CloseOnFork;
use super::message::{Frame, Message, Nonce};
use super::{random, socket};
use crate::Result;

/// Unproven connections that a listener holds. Beyond that it drops the oldest, and a member redials.
pub(super) const MAX_PENDING: usize = 256;
/// How long a listener holds an unproven connection.
const MAX_STAY: Duration = Duration::from_secs(5);

/// What one side shows in a handshake.
#[derive(Clone, Copy)]
pub(super) struct Credentials<'a> {
    pub secret: &'a str,
    pub introduction: &'a [u8],
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Side {
    Caller,
    Listener,
}

pub(super) struct Handshake {
    pub connection: Connection,
    side: Side,
    mine: Nonce,
    theirs: Option<Nonce>,
    start: Instant,
}

pub(super) enum Progress {
    Pending(Handshake),
    /// The frame's payload is the other side's introduction.
    Proven(Connection, Frame),
    /// The listener has another secret.
    Denied,
    Dropped,
}

impl Handshake {
    pub fn call(connection: Connection) -> Result<Self> {
        Self::start(connection, Side::Caller)
    }

    fn start(mut connection: Connection, side: Side) -> Result<Self> {
        let mine = random()?;
        connection.send(&Message::Challenge(mine), &[]);
        Ok(Self { connection, side, mine, theirs: None, start: Instant::now() })
    }

    pub fn advance(mut self, ready: &Ready, credentials: Credentials) -> Progress {
        if !ready.has(&self.connection) {
            return Progress::Pending(self);
        }
        let Credentials { secret, introduction } = credentials;
        let frame = match self.connection.receive() {
            Ok(Some(frame)) => frame,
            Ok(None) => return Progress::Pending(self),
            Err(_) => return Progress::Dropped,
        };
        let prove = |this: &mut Self, theirs: &Nonce| {
            let proof = sign(secret, this.side, [&this.mine, theirs], introduction).finalize();
            this.connection.send(&Message::Proof(proof.into_bytes().into()), introduction);
        };
        match (&frame.message, self.theirs, self.side) {
            (Message::Challenge(theirs), None, side) => {
                self.theirs = Some(*theirs);
                if side == Side::Caller {
                    prove(&mut self, theirs);
                }
                Progress::Pending(self)
            }
            (Message::Proof(proof), Some(theirs), side) => {
                let signer = if side == Side::Listener { Side::Caller } else { Side::Listener };
                let expected = sign(secret, signer, [&theirs, &self.mine], frame.payload());
                if expected.verify_slice(proof).is_err() {
                    self.connection.send(&Message::Denied, &[]);
                    return Progress::Dropped;
                }
                if side == Side::Listener {
                    prove(&mut self, &theirs);
                }
                self.connection.trust();
                Progress::Proven(self.connection, frame)
            }
            (Message::Denied, Some(_), Side::Caller) => Progress::Denied,
            _ => Progress::Dropped,
        }
    }
}

/// `nonces` has the signer's first.
fn sign(secret: &str, signer: Side, nonces: [&Nonce; 2], introduction: &[u8]) -> Hmac<Sha256> {
    let mac = Hmac::new_from_slice(secret.as_bytes()).expect("HMAC takes keys of any length");
    let parts: [&[u8]; 5] = [b"mdtrt", &[signer as u8], nonces[0], nonces[1], introduction];
    parts.into_iter().fold(mac, Mac::chain_update)
}

/// A listening socket with the handshakes in progress on it. None of them can hold up another.
pub(super) struct Listener {
    socket: CloseOnFork,
    pending: VecDeque<Handshake>,
}

impl Listener {
    pub fn new(socket: OwnedFd) -> Self {
        Self { socket: socket.into(), pending: VecDeque::new() }
    }

    pub fn address(&self) -> io::Result<std::net::SocketAddr> {
        socket::own_address(&self.socket)
    }

    pub fn interests(&self) -> impl Iterator<Item = PollFd<'_>> {
        let pending = self.pending.iter().map(|it| it.connection.interest());
        pending.chain([readable(&self.socket)])
    }

    /// Starts a handshake with new callers: a few at a time, so that a flood starves no one.
    pub fn accept(&mut self, ready: &Ready) -> Result<()> {
        let limit = if ready.has(&self.socket) { MAX_PENDING / 8 } else { 0 };
        for _ in 0..limit {
            match socket::accept(&self.socket) {
                Ok(Some(connection)) => {
                    self.pending.push_back(Handshake::start(connection, Side::Listener)?)
                }
                Ok(None) => break,
                // Pending connections must not use up the process's descriptors.
                Err(error) => drop(self.pending.pop_front().ok_or(socket::unavailable(error))?),
            }
        }
        self.pending.drain(..self.pending.len().saturating_sub(MAX_PENDING));
        Ok(())
    }

    /// Returns the callers that have now proved themselves, each with its introduction.
    pub fn admit(&mut self, ready: &Ready, credentials: Credentials) -> Vec<(Connection, Frame)> {
        let mut admitted = Vec::new();
        for handshake in std::mem::take(&mut self.pending) {
            match handshake.advance(ready, credentials) {
                Progress::Pending(handshake) if handshake.start.elapsed() < MAX_STAY => {
                    self.pending.push_back(handshake);
                }
                Progress::Proven(connection, introduction) => {
                    admitted.push((connection, introduction))
                }
                _ => log::debug!("dropped a stray connection"),
            }
        }
        admitted
    }
}
