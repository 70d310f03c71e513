//! Tells the members of a meeting each other's TCP addresses.
//!
//! It knows only who is connected now, so any process can take over when its host leaves.

use std::net::SocketAddr;
use std::os::fd::OwnedFd;

use super::TICK;
use super::connection::{Connection, readable, wait};
use super::handshake::{Credentials, Listener};
use super::message::{Message, Registration, decode};
use super::socket::{self, Endpoint};
use super::worker::Worker;
use crate::{Error, Result};

/// Serves the ranks that meet at one `host:port`, until it is dropped.
pub struct Directory {
    address: SocketAddr,
    _worker: Worker,
}

impl Directory {
    /// Listens at `address`, a `host:port` of this machine. Port 0 takes a free one.
    pub fn host(address: &str, secret: &str) -> Result<Self> {
        if secret.is_empty() {
            return Err(Error::invalid("a rendezvous across machines needs a secret"));
        }
        Self::host_at(&Endpoint::parse(address)?, secret)
    }

    pub(super) fn host_at(endpoint: &Endpoint, secret: &str) -> Result<Self> {
        let refuse = |error| {
            Error::environment(format!(
                "cannot listen at {endpoint}: {error}; use an address of this machine and a free port"
            ))
        };
        let listener = Listener::new(endpoint.listen().map_err(refuse)?);
        let (address, secret) = (listener.address().map_err(refuse)?, secret.to_owned());
        let worker = Worker::spawn("mdtrt-directory", move |stop| serve(listener, &secret, stop))?;
        Ok(Self { address, _worker: worker })
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.address
    }
}

struct Entry {
    connection: Connection,
    registration: Registration,
    address: SocketAddr,
}

fn serve(mut listener: Listener, secret: &str, stop: &OwnedFd) {
    let mut entries: Vec<Entry> = Vec::new();
    loop {
        let connections = entries.iter().map(|entry| entry.connection.interest());
        let ready =
            wait(connections.chain(listener.interests()).chain([readable(stop)]), 10 * TICK);
        if ready.has(stop) {
            return;
        }
        entries.retain_mut(|entry| {
            !ready.has(&entry.connection) || entry.connection.receive().is_ok()
        });
        for (connection, frame) in listener.admit(&ready, Credentials { secret, introduction: &[] })
        {
            if let (Some(registration), Ok(from)) =
                (decode::<Registration>(frame.payload()), socket::peer_address(&connection))
            {
                let address = SocketAddr::new(from.ip().to_canonical(), registration.port);
                enter(&mut entries, Entry { connection, registration, address });
            }
        }
        if let Err(error) = listener.accept(&ready) {
            log::debug!("{error}");
            wait([readable(stop)].into_iter(), TICK);
        }
    }
}

fn enter(entries: &mut Vec<Entry>, mut new: Entry) {
    let Registration { meeting, rank, .. } = new.registration;
    let is_fellow = |entry: &&mut Entry| entry.registration.meeting == meeting;
    if entries.iter_mut().filter(is_fellow).any(|entry| entry.registration.rank == rank) {
        return new.connection.send(&Message::Taken, &[]);
    }
    for old in entries.iter_mut().filter(is_fellow) {
        // The higher rank calls the lower.
        if old.registration.rank > rank {
            old.connection.send(&Message::Address(rank, new.address), &[]);
        } else {
            new.connection.send(&Message::Address(old.registration.rank, old.address), &[]);
        }
    }
    entries.push(new);
}
