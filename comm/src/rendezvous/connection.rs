//! A socket that carries frames and never blocks, and waiting on many at once.

use std::io::{IoSlice, IoSliceMut};
use std::mem::{self, MaybeUninit};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, Shutdown, recvmsg, sendmsg, shutdown,
};

use super::fork::CloseOnFork;
use super::message::{self, Frame, MAX_FRAME_BYTES, MAX_HANDSHAKE_BYTES, Message};
use crate::failure::Departure;

const CONTROL_BYTES: usize = rustix::cmsg_space!(ScmRights(1));

pub(super) struct Connection {
    socket: CloseOnFork,
    limit: usize,
    /// The start of one frame. Reads stop at its end, so a poll tells whether there is another.
    inbox: Vec<u8>,
    received: usize,
    outbox: Vec<u8>,
    /// The other end takes no more. What it sent before can still be read.
    pub is_broken: bool,
    /// Travels with the next byte sent.
    pub descriptor_out: Option<OwnedFd>,
    /// Came with the last frame.
    pub descriptor_in: Option<OwnedFd>,
}

impl Connection {
    pub fn new(socket: OwnedFd) -> Self {
        Self {
            socket: socket.into(),
            limit: MAX_HANDSHAKE_BYTES,
            inbox: Vec::new(),
            received: 0,
            outbox: Vec::new(),
            is_broken: false,
            descriptor_out: None,
            descriptor_in: None,
        }
    }

    /// The other end has proved itself, so it may send long frames.
    pub fn trust(&mut self) {
        self.limit = MAX_FRAME_BYTES;
    }

    /// Queues a frame, and sends as much as the socket takes.
    pub fn send(&mut self, message: &Message, payload: &[u8]) {
        message::append_frame(&mut self.outbox, message, payload);
        self.flush();
    }

    pub fn is_flushed(&self) -> bool {
        self.outbox.is_empty()
    }

    pub fn flush(&mut self) {
        while !self.is_flushed() {
            let mut space = [MaybeUninit::uninit(); CONTROL_BYTES];
            let mut control = SendAncillaryBuffer::new(&mut space);
            let descriptor = self.descriptor_out.as_ref().map(AsFd::as_fd);
            if descriptor.is_some() {
                control.push(SendAncillaryMessage::ScmRights(descriptor.as_slice()));
            }
            let data = [IoSlice::new(&self.outbox)];
            match sendmsg(&self.socket, &data, &mut control, SendFlags::NOSIGNAL) {
                Ok(sent) => {
                    self.outbox.drain(..sent);
                    self.descriptor_out = None;
                }
                Err(Errno::AGAIN | Errno::INTR) => return,
                Err(_) => {
                    self.outbox.clear();
                    self.is_broken = true;
                    self.close();
                }
            }
        }
    }

    /// Goes on sending, and returns the next frame if all of it has come.
    pub fn receive(&mut self) -> Result<Option<Frame>, Departure> {
        self.flush();
        let garbled = || Departure::Failed("it sent a malformed message".into());
        loop {
            let length = message::frame_length(&self.inbox[..self.received], self.limit);
            let length = length.ok_or_else(garbled)?;
            if self.received == length {
                self.received = 0;
                return match Frame::parse(mem::take(&mut self.inbox)).ok_or_else(garbled)? {
                    Frame { message: Message::Leaving(how), .. } => Err(how),
                    frame => Ok(Some(frame)),
                };
            }
            self.inbox.resize(length, 0);
            let mut space = [MaybeUninit::uninit(); CONTROL_BYTES];
            let mut control = RecvAncillaryBuffer::new(&mut space);
            let data = &mut [IoSliceMut::new(&mut self.inbox[self.received..])];
            match recvmsg(&self.socket, data, &mut control, RecvFlags::CMSG_CLOEXEC) {
                Ok(read) if read.bytes > 0 => self.received += read.bytes,
                Err(Errno::AGAIN | Errno::INTR) => return Ok(None),
                _ => return Err(Departure::Vanished),
            }
            if let Some(RecvAncillaryMessage::ScmRights(mut passed)) = control.drain().next() {
                self.descriptor_in = passed.next();
            }
        }
    }

    /// Ends the connection, even if a child that has yet to exec holds a copy of the socket.
    pub fn close(&self) {
        // It fails only if the connection has ended already.
        let _ = shutdown(&self.socket, Shutdown::Both);
    }

    /// Wakes a [`wait`] when there is more to read, or room for what is queued.
    pub fn interest(&self) -> PollFd<'_> {
        let out = if self.is_flushed() { PollFlags::empty() } else { PollFlags::OUT };
        PollFd::new(&self.socket, PollFlags::IN | out)
    }

    /// Wakes a [`wait`] when there is room to send.
    pub fn room(&self) -> PollFd<'_> {
        PollFd::new(&self.socket, PollFlags::OUT)
    }
}

impl AsFd for Connection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

/// The descriptors that ended a [`wait`].
#[derive(Default)]
pub(super) struct Ready(Vec<RawFd>);

impl Ready {
    pub fn has(&self, descriptor: &impl AsFd) -> bool {
        self.0.contains(&descriptor.as_fd().as_raw_fd())
    }
}

pub(super) fn readable(descriptor: &impl AsFd) -> PollFd<'_> {
    PollFd::new(descriptor, PollFlags::IN)
}

/// Waits for at most `timeout`. It may return early with nothing ready.
pub(super) fn wait<'a>(interests: impl Iterator<Item = PollFd<'a>>, timeout: Duration) -> Ready {
    let mut interests: Vec<_> = interests.collect();
    let timeout = Timespec::try_from(timeout).unwrap_or_default();
    // After a signal or a passing lack of memory nothing is ready, and the caller tries again.
    let _ = poll(&mut interests, Some(&timeout));
    let ready = interests.iter().filter(|interest| !interest.revents().is_empty());
    Ready(ready.map(|interest| interest.as_fd().as_raw_fd()).collect())
}
