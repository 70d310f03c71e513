//! Keeps sockets from children that are forked and never exec, such as Python's workers. A child's
//! copy would hold the connection open, and so hide its parent's death from the other ranks.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::{Mutex, MutexGuard, Once};

use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};

use crate::lock;

type Held = MutexGuard<'static, BTreeSet<RawFd>>;

static SOCKETS: Mutex<BTreeSet<RawFd>> = Mutex::new(BTreeSet::new());

thread_local! {
    /// Held across a fork, so that the child gets the set whole. Usable while the thread ends.
    static FORKING: Cell<Option<ManuallyDrop<Held>>> = const { Cell::new(None) };
}

/// A socket that a forked child finds unconnected.
pub(super) struct CloseOnFork(OwnedFd);

impl From<OwnedFd> for CloseOnFork {
    fn from(socket: OwnedFd) -> Self {
        static HANDLERS: Once = Once::new();
        // SAFETY: the child's handler makes only system calls, and the library is never unloaded.
        HANDLERS.call_once(|| unsafe {
            libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child));
        });
        lock(&SOCKETS).insert(socket.as_raw_fd());
        Self(socket)
    }
}

impl AsFd for CloseOnFork {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Drop for CloseOnFork {
    fn drop(&mut self) {
        lock(&SOCKETS).remove(&self.0.as_raw_fd());
    }
}

extern "C" fn before_fork() {
    FORKING.set(Some(ManuallyDrop::new(lock(&SOCKETS))));
}

extern "C" fn in_parent() {
    drop(FORKING.take().map(ManuallyDrop::into_inner));
}

extern "C" fn in_child() {
    let sockets = FORKING.take().map(ManuallyDrop::into_inner);
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    if let Ok(blank) = socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None) {
        for &socket in sockets.iter().flat_map(|sockets| sockets.iter()) {
            // SAFETY: the descriptor is ours. It is replaced, not closed, as its owner will close it.
            unsafe { libc::dup3(blank.as_raw_fd(), socket, libc::O_CLOEXEC) };
        }
    }
}
