//! Authenticated sockets from one member of a channel to every other.

use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::PollFd;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::connection::{Connection, Ready, readable, wait};
use super::message::{Frame, Message, Waiting, decode, encode};
use super::worker::Worker;
use super::{BootstrapConfig, TICK};
use crate::failure::{Departure, Fault, REBOUND};
use crate::health::Health;
use crate::{Error, ErrorKind, Result, settings};

/// Dropping it says goodbye.
pub(crate) struct Mesh {
    members: Vec<u32>,
    index: usize,
    is_local: bool,
    connect_timeout: Duration,
    /// The process that met. A forked child's copy must not speak for it.
    owner: u32,
    /// By member index. `None` for this member, and for one that has yet to come or has left.
    peers: Vec<Option<Peer>>,
}

struct Peer {
    connection: Connection,
    /// Its frame for the exchange that this member is in, or has yet to begin.
    frame: Option<Frame>,
}

/// Hears from the thread that watches a mesh.
pub(crate) trait Observer: Send + Sync {
    /// Called once for a member, by its index.
    fn member_left(&self, index: usize, how: Departure);
    /// Called about every 100 ms.
    fn tick(&self);
    /// Asked after each tick. The other members hear of every change.
    fn waiting(&self) -> Option<Waiting> {
        None
    }
    /// Called when that has changed on another member.
    fn member_waits(&self, _index: usize, _waiting: Option<Waiting>) {}
    /// Whether ending the channel now would cut short a call, whose data the others must not trust.
    fn is_in_call(&self) -> bool {
        false
    }
}

/// Dropping it says goodbye and ends the watching.
pub(crate) struct Watch {
    _worker: Option<Worker>,
}

impl Mesh {
    pub(super) fn unconnected(config: &BootstrapConfig, is_local: bool) -> Self {
        let members = config.key.members.clone();
        Self {
            index: members.partition_point(|&member| member < config.key.rank),
            peers: members.iter().map(|_| None).collect(),
            members,
            is_local,
            connect_timeout: config.timeout,
            owner: std::process::id(),
        }
    }

    pub(super) fn add(&mut self, index: usize, connection: Connection) {
        self.peers[index] = Some(Peer { connection, frame: None });
    }

    pub(super) fn is_connected(&self, index: usize) -> bool {
        index == self.index || self.peers[index].is_some()
    }

    pub(super) fn unconnected_ranks(&self) -> impl Iterator<Item = u32> {
        (0..self.members.len()).filter(|&i| !self.is_connected(i)).map(|i| self.members[i])
    }

    pub(super) fn interests(&self) -> impl Iterator<Item = PollFd<'_>> {
        self.peers.iter().flatten().map(|peer| peer.connection.interest())
    }

    /// Fails if a member has left. Until this member begins an exchange, none can have finished it.
    pub(super) fn check_presence(&mut self, ready: &Ready) -> Result<()> {
        for index in 0..self.peers.len() {
            let Some(peer) = &mut self.peers[index] else { continue };
            match ready.has(&peer.connection).then(|| peer.connection.receive()) {
                Some(Ok(Some(frame))) => peer.frame = Some(frame),
                Some(Err(how)) => {
                    return Err(self.setup_error(Fault::Left { missing: self.members[index], how }));
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// The members' ranks, ascending.
    pub fn members(&self) -> &[u32] {
        &self.members
    }

    /// This member's index in [`Self::members`].
    pub fn index(&self) -> usize {
        self.index
    }

    /// Whether all members are on one machine, so that descriptors can be passed.
    pub fn is_local(&self) -> bool {
        self.is_local
    }

    /// Every member's value, by member index.
    pub fn all_gather<T: Serialize + DeserializeOwned>(&mut self, mine: &T) -> Result<Vec<T>> {
        let mine = encode(mine)?;
        let frames = self.setup_step(&mine)?;
        let value = |(frame, &other): (&Option<Frame>, _)| {
            decode(frame.as_ref().map_or(&mine[..], Frame::payload))
                .ok_or_else(|| self.setup_error(Fault::Mismatch { other, theirs: None }))
        };
        frames.iter().zip(&self.members).map(value).collect()
    }

    /// Every other member's descriptor, by member index.
    pub fn share_descriptor(&mut self, descriptor: BorrowedFd) -> Result<Vec<Option<OwnedFd>>> {
        if !self.is_local {
            return Err(Error::new(ErrorKind::Internal, "descriptors cannot cross machines"));
        }
        let lost = || Error::environment("cannot pass a buffer's descriptor; raise `ulimit -n`");
        for peer in self.peers.iter_mut().flatten() {
            peer.connection.descriptor_out =
                Some(descriptor.try_clone_to_owned().map_err(|_| lost())?);
        }
        self.setup_step(&[])?;
        let take = |peer: &mut Peer| peer.connection.descriptor_in.take().ok_or_else(lost);
        self.peers.iter_mut().map(|peer| peer.as_mut().map(take).transpose()).collect()
    }

    fn setup_step(&mut self, payload: &[u8]) -> Result<Vec<Option<Frame>>> {
        (0..self.members.len()).for_each(|index| self.send(index, &Message::Setup, payload));
        self.collect(&Message::Setup, self.connect_timeout, || false)
            .map_err(|fault| self.setup_error(fault))
            .inspect_err(|error| self.leave(&Departure::Failed(error.to_string())))
    }

    fn setup_error(&self, fault: Fault) -> Error {
        let cause = match fault {
            Fault::Left { missing, how } => format!("rank {missing} {how}"),
            Fault::Timeout { missing, waited } => format!(
                "timed out after {:.1} s ({}) waiting for rank {missing}",
                waited.as_secs_f64(),
                settings::CONNECT_TIMEOUT
            ),
            _ => "the ranks are out of step; use one build of mdtrt on all of them".into(),
        };
        Error::group_failed(format!("rank {} could not meet its group: {cause}", self.rank()))
    }

    /// This member's rank.
    pub fn rank(&self) -> u32 {
        self.members[self.index]
    }

    /// Begins an exchange, in which each member sends one frame to every other.
    pub fn send(&mut self, index: usize, message: &Message, payload: &[u8]) {
        if let Some(peer) = &mut self.peers[index] {
            peer.connection.send(message, payload);
        }
    }

    /// Ends an exchange: returns the others' frames by member index, once ours have been sent.
    /// Gives up with [`Fault::Rebound`] when `is_cancelled`.
    pub fn collect(
        &mut self,
        expected: &Message,
        timeout: Duration,
        is_cancelled: impl Fn() -> bool,
    ) -> std::result::Result<Vec<Option<Frame>>, Fault> {
        if let Some(missing) = self.unconnected_ranks().next() {
            return Err(Fault::Left { missing, how: Departure::Vanished });
        }
        let start = Instant::now();
        let mut ready: Option<Ready> = None;
        loop {
            let (mut laggard, mut interests) = (None, Vec::new());
            for (peer, &rank) in self.peers.iter_mut().zip(&self.members) {
                let Some(peer) = peer else { continue };
                if ready.as_ref().is_none_or(|ready| ready.has(&peer.connection)) {
                    peer.advance(rank, expected)?;
                }
                if let Some(interest) = peer.outstanding() {
                    laggard.get_or_insert(rank);
                    interests.push(interest);
                }
            }
            let Some(missing) = laggard else { break };
            let waited = start.elapsed();
            if is_cancelled() {
                return Err(Fault::Rebound);
            } else if waited >= timeout {
                return Err(Fault::Timeout { missing, waited });
            }
            ready = Some(wait(interests.into_iter(), (timeout - waited).min(TICK)));
        }
        Ok(self.peers.iter_mut().map(|peer| peer.as_mut()?.frame.take()).collect())
    }

    /// Tells the others `how`, and closes the connections. Hardly waits for one that is not reading.
    pub fn leave(&mut self, how: &Departure) {
        let mut connections: Vec<_> =
            self.peers.iter_mut().filter_map(|peer| Some(peer.take()?.connection)).collect();
        connections
            .iter_mut()
            .for_each(|connection| connection.send(&Message::Leaving(how.clone()), &[]));
        let start = Instant::now();
        while start.elapsed() < TICK && !connections.iter().all(Connection::is_flushed) {
            wait(
                connections
                    .iter()
                    .filter(|connection| !connection.is_flushed())
                    .map(Connection::room),
                TICK,
            );
            connections.iter_mut().for_each(Connection::flush);
        }
        connections.iter().for_each(Connection::close);
    }

    /// Reports what the others say to `observer` from a thread, and tells the others when `health` fails.
    pub fn watch(mut self, observer: Arc<dyn Observer>, health: Arc<Health>) -> Result<Watch> {
        let is_alone = self.members.len() == 1;
        let work = move |stop: &OwnedFd| {
            let mut told = None;
            loop {
                let ready = wait(self.interests().chain([readable(stop)]), TICK);
                if !ready.has(stop) {
                    self.report_news(&*observer);
                    observer.tick();
                    let waiting = observer.waiting();
                    if waiting != told {
                        let message = Message::Waiting(waiting.clone());
                        (0..self.members.len()).for_each(|index| self.send(index, &message, &[]));
                        told = waiting;
                    }
                }
                match health.departure() {
                    Some(Departure::Finished) if observer.is_in_call() => {
                        self.leave(&Departure::Failed(REBOUND.into()));
                    }
                    Some(how) => self.leave(how),
                    None => {}
                }
                if ready.has(stop) {
                    return;
                }
            }
        };
        Ok(Watch { _worker: (!is_alone).then(|| Worker::spawn("mdtrt-watch", work)).transpose()? })
    }

    fn report_news(&mut self, observer: &dyn Observer) {
        for (index, peer) in self.peers.iter_mut().enumerate() {
            match peer.as_mut().map(|peer| peer.connection.receive()) {
                Some(Ok(Some(Frame { message: Message::Waiting(waiting), .. }))) => {
                    observer.member_waits(index, waiting);
                }
                Some(Err(how)) => {
                    *peer = None;
                    observer.member_left(index, how);
                }
                _ => {}
            }
        }
    }
}

impl Drop for Mesh {
    fn drop(&mut self) {
        if self.owner == std::process::id() {
            self.leave(&Departure::Finished);
        }
    }
}

impl Peer {
    fn advance(&mut self, rank: u32, expected: &Message) -> std::result::Result<(), Fault> {
        let left = |how| Fault::Left { missing: rank, how };
        self.connection.flush();
        if self.frame.is_none() {
            self.frame = self.connection.receive().map_err(left)?;
        }
        match self.frame.as_ref().map(|frame| &frame.message) {
            Some(sent) if sent != expected => {
                let theirs = if let Message::Data(header) = sent { Some(header) } else { None };
                Err(Fault::Mismatch { other: rank, theirs: theirs.cloned().map(Box::new) })
            }
            // It cannot have finished without our frame, so it gave up; its next message says why.
            _ if self.connection.is_broken => {
                Err(left(self.connection.receive().err().unwrap_or(Departure::Vanished)))
            }
            _ => Ok(()),
        }
    }

    /// What the exchange still needs from this connection.
    fn outstanding(&self) -> Option<PollFd<'_>> {
        match self.frame {
            None => Some(self.connection.interest()),
            Some(_) => (!self.connection.is_flushed()).then(|| self.connection.room()),
        }
    }
}
