//! A member's side of the directory.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Mutex;

use rustix::event::PollFd;

use super::connection::{Connection, Ready};
use super::directory::Directory;
use super::handshake::{Credentials, Handshake, Listener, Progress};
use super::message::{BootstrapId, Message, Registration, encode};
use super::socket::{self, Endpoint, unavailable};
use super::{denied, taken};
use crate::{Result, lock};

/// Registers one member and collects the others' addresses, through any changes of host.
pub(super) struct Lookup<'a> {
    endpoint: &'a Endpoint,
    /// The directory, if this process came to host it.
    hosted: &'a Mutex<Option<Directory>>,
    secret: &'a str,
    registration: Registration,
    state: State,
    attempts: usize,
    /// Why the directory has not answered, for the user.
    trouble: String,
    addresses: HashMap<u32, SocketAddr>,
}

enum State {
    Apart,
    Calling(Handshake),
    Registered(Connection),
}

impl<'a> Lookup<'a> {
    pub fn new(
        endpoint: &'a Endpoint,
        hosted: &'a Mutex<Option<Directory>>,
        secret: &'a str,
        meeting: BootstrapId,
        rank: u32,
    ) -> Self {
        Self {
            endpoint,
            hosted,
            secret,
            registration: Registration { meeting, rank, port: 0 },
            state: State::Apart,
            attempts: 0,
            trouble: String::new(),
            addresses: HashMap::new(),
        }
    }

    pub fn address(&self, rank: u32) -> Option<SocketAddr> {
        self.addresses.get(&rank).copied()
    }

    /// What stands in the way, if the directory cannot be reached.
    pub fn trouble(&self) -> Option<&str> {
        (!matches!(self.state, State::Registered(_))).then_some(&self.trouble)
    }

    pub fn interest(&self) -> Option<PollFd<'_>> {
        match &self.state {
            State::Apart => None,
            State::Calling(Handshake { connection, .. }) | State::Registered(connection) => {
                Some(connection.interest())
            }
        }
    }

    /// Calls the directory unless connected, hosting it first if no one does. Opens `listener` on the
    /// interface that leads there.
    pub fn call(&mut self, listener: &mut Option<Listener>) -> Result<()> {
        let (State::Apart, endpoint) = (&self.state, self.endpoint) else { return Ok(()) };
        if let hosted @ None = &mut *lock(self.hosted) {
            *hosted = Directory::host_at(endpoint, self.secret).ok();
        }
        self.trouble = format!("no rank answers at {endpoint}");
        // A name may begin to resolve only once its machine is up.
        let choices = endpoint.resolve().unwrap_or_else(|error| {
            self.trouble = format!("cannot resolve {endpoint}: {error}");
            Vec::new()
        });
        let choice = choices.get(self.attempts % choices.len().max(1));
        self.attempts += 1;
        // This machine may lack the address's family, so that even making the socket fails.
        let Some(Ok(Some(connection))) = choice.map(|&address| socket::dial(&address.into()))
        else {
            return Ok(());
        };
        let Ok(own) = socket::own_address(&connection) else { return Ok(()) };
        // Until it has been announced, the listener may move to another family or interface.
        if self.registration.port == 0 {
            let socket = socket::listen(&endpoint.listening_address(own.ip(), 0));
            *listener = Some(Listener::new(socket.map_err(unavailable)?));
        }
        self.state = State::Calling(Handshake::call(connection)?);
        Ok(())
    }

    pub fn advance(&mut self, ready: &Ready, listener: Option<&Listener>) -> Result<()> {
        self.state = match (std::mem::replace(&mut self.state, State::Apart), listener) {
            (State::Calling(handshake), Some(listener)) => {
                let port = listener.address().map_err(unavailable)?.port();
                let introduction = &encode(&Registration { port, ..self.registration })?;
                match handshake.advance(ready, Credentials { secret: self.secret, introduction }) {
                    Progress::Pending(handshake) => State::Calling(handshake),
                    Progress::Proven(connection, _) => {
                        self.registration.port = port;
                        // After a change of host, try first the address that worked.
                        self.attempts -= 1;
                        State::Registered(connection)
                    }
                    Progress::Denied => {
                        return Err(denied(format!("the job at {}", self.endpoint)));
                    }
                    Progress::Dropped => State::Apart,
                }
            }
            (State::Registered(connection), _) if ready.has(&connection) => {
                self.read(connection)?
            }
            (state, _) => state,
        };
        Ok(())
    }

    fn read(&mut self, mut connection: Connection) -> Result<State> {
        loop {
            match connection.receive().map(|frame| frame.map(|frame| frame.message)) {
                Ok(None) => return Ok(State::Registered(connection)),
                Ok(Some(Message::Address(rank, mut address))) => {
                    // A rank that the directory sees on loopback is on the directory's machine.
                    match socket::peer_address(&connection) {
                        Ok(host) if address.ip().is_loopback() && !host.ip().is_loopback() => {
                            address.set_ip(host.ip());
                        }
                        _ => {}
                    }
                    self.addresses.insert(rank, address);
                }
                Ok(Some(Message::Taken)) => return Err(taken(self.registration.rank)),
                _ => return Ok(State::Apart),
            }
        }
    }
}

impl Drop for Lookup<'_> {
    fn drop(&mut self) {
        if let State::Registered(connection) = &self.state {
            connection.close();
        }
    }
}
