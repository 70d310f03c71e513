//! Connects one member to every other. Each calls the lower ranks and is called by the higher.

use std::io::ErrorKind;
use std::time::{Duration, Instant};

use super::connection::{Connection, Ready, wait};
use super::handshake::{Credentials, Handshake, Listener, Progress};
use super::lookup::Lookup;
use super::mesh::Mesh;
use super::message::{BootstrapId, Frame, Greeting, decode, encode};
use super::socket::{self, unavailable};
use super::{BootstrapConfig, TICK, denied, taken};
use crate::failure::Departure;
use crate::{Error, Result, settings};

/// When to log whom we wait for.
const LOG_DELAY: Duration = Duration::from_secs(10);
/// How long a conflict is given to clear up, or to reach the other members.
const DISAGREEMENT_TIMEOUT: Duration = Duration::from_secs(1);

pub(super) struct Bootstrap<'a> {
    config: &'a BootstrapConfig<'a>,
    id: BootstrapId,
    secret: &'a str,
    /// Present if members meet over TCP.
    lookup: Option<Lookup<'a>>,
    listener: Option<Listener>,
    /// By member index, for the lower ranks.
    calls: Vec<Option<Handshake>>,
    mesh: Mesh,
    deadline: Instant,
    disagreement: Option<Error>,
}

impl<'a> Bootstrap<'a> {
    pub fn new(
        config: &'a BootstrapConfig<'a>,
        id: BootstrapId,
        secret: &'a str,
        lookup: Option<Lookup<'a>>,
    ) -> Result<Self> {
        let listener = lookup.is_none().then(|| claim(&id, config.key.rank)).transpose()?;
        let mesh = Mesh::unconnected(config, lookup.is_none());
        let calls = (0..mesh.index()).map(|_| None).collect();
        let deadline = Instant::now() + config.timeout;
        Ok(Self { config, id, secret, lookup, listener, calls, mesh, deadline, disagreement: None })
    }

    /// Returns once every member has all its connections. A member that leaves `earlier`, a mesh of the
    /// same members, has left this meeting too.
    pub fn hold(mut self, earlier: Option<&mut Mesh>) -> Result<Mesh> {
        let linked = self.connection_all(earlier);
        let Self { mut mesh, disagreement, listener, lookup, .. } = self;
        // Give up the rank before anyone can go on to another meeting of the same name.
        drop((listener, lookup));
        disagreement
            .map_or(linked, Err)
            .and_then(|()| mesh.all_gather(&()))
            .inspect_err(|error| mesh.leave(&Departure::Failed(error.to_string())))?;
        Ok(mesh)
    }

    fn connection_all(&mut self, mut earlier: Option<&mut Mesh>) -> Result<()> {
        let BootstrapConfig { key, config_checks, timeout, health, .. } = *self.config;
        let greeting = encode(&Greeting {
            meeting: self.id,
            rank: key.rank,
            config_checks: config_checks.into(),
        })?;
        let credentials = Credentials { secret: self.secret, introduction: &greeting };
        let start = Instant::now();
        let (mut next_call, mut has_logged) = (start, false);
        while self.mesh.unconnected_ranks().next().is_some() {
            health.check()?;
            let now = Instant::now();
            if now >= self.deadline {
                return Err(Error::group_failed(format!(
                    "{}, and timed out after {:.1} s; check that every rank was started with the \
                     same {} and {}, or raise {} if one is still building",
                    self.waiting(),
                    timeout.as_secs_f64(),
                    settings::RENDEZVOUS,
                    settings::SECRET,
                    settings::CONNECT_TIMEOUT
                )));
            }
            if !has_logged && now - start >= LOG_DELAY {
                log::warn!("{}", self.waiting());
                has_logged = true;
            }
            if now >= next_call {
                self.call()?;
                next_call = now + ((now - start) / 8).clamp(Duration::from_millis(1), TICK);
            }
            let interests = (self.listener.iter().flat_map(Listener::interests))
                .chain(self.lookup.iter().filter_map(Lookup::interest))
                .chain(self.calls.iter().flatten().map(|call| call.connection.interest()))
                .chain(self.mesh.interests())
                .chain(earlier.iter().flat_map(|mesh| mesh.interests()));
            let ready = wait(interests, next_call - now);
            for mesh in earlier.as_deref_mut().into_iter().chain([&mut self.mesh]) {
                mesh.check_presence(&ready)?;
            }
            self.advance(&ready, credentials)?;
        }
        Ok(())
    }

    /// Calls each lower rank that is neither linked nor being called.
    fn call(&mut self) -> Result<()> {
        if let Some(lookup) = &mut self.lookup {
            lookup.call(&mut self.listener)?;
        }
        for (index, call) in self.calls.iter_mut().enumerate() {
            if call.is_some() || self.mesh.is_connected(index) {
                continue;
            }
            let rank = self.mesh.members()[index];
            let address = match &self.lookup {
                Some(lookup) => lookup.address(rank).map(Into::into),
                None => Some(socket::local_address(&self.id, rank).map_err(unavailable)?),
            };
            let connection =
                address.as_ref().map_or(Ok(None), socket::dial).map_err(unavailable)?;
            *call = connection.map(Handshake::call).transpose()?;
        }
        Ok(())
    }

    fn advance(&mut self, ready: &Ready, credentials: Credentials) -> Result<()> {
        if let Some(lookup) = &mut self.lookup {
            lookup.advance(ready, self.listener.as_ref())?;
        }
        let mut proven = Vec::new();
        for (call, rank) in self.calls.iter_mut().zip(self.mesh.members()) {
            match call.take().map(|call| call.advance(ready, credentials)) {
                Some(Progress::Pending(pending)) => *call = Some(pending),
                Some(Progress::Proven(connection, greeting)) => proven.push((connection, greeting)),
                Some(Progress::Denied) => return Err(denied(format!("rank {rank}"))),
                Some(Progress::Dropped) | None => {}
            }
        }
        if let Some(listener) = &mut self.listener {
            proven.extend(listener.admit(ready, credentials));
            listener.accept(ready)?;
        }
        proven
            .into_iter()
            .try_for_each(|(connection, greeting)| self.welcome(connection, &greeting))
    }

    fn welcome(&mut self, connection: Connection, greeting: &Frame) -> Result<()> {
        // An address from the directory may since have passed to another meeting of the job.
        let greeting = decode::<Greeting>(greeting.payload()).filter(|g| g.meeting == self.id);
        let Some(Greeting { rank, config_checks, .. }) = greeting else { return Ok(()) };
        let mut pairs = self.config.config_checks.iter().zip(&config_checks);
        if let Some(((name, mine), (_, theirs))) = pairs.find(|(mine, theirs)| mine != theirs) {
            self.deadline = self.deadline.min(Instant::now() + DISAGREEMENT_TIMEOUT);
            self.disagreement.get_or_insert(Error::group_failed(format!(
                "rank {} has {name} {mine}, but rank {rank} has {theirs}; make it the same on \
                 every rank",
                self.config.key.rank
            )));
        }
        match self.mesh.members().binary_search(&rank) {
            Ok(index) if self.mesh.is_connected(index) => return Err(taken(rank)),
            Ok(index) => self.mesh.add(index, connection),
            // It has another world_size, which is reported above.
            Err(_) => {}
        }
        Ok(())
    }

    fn waiting(&self) -> String {
        let key = self.config.key;
        let missing: Vec<_> = self.mesh.unconnected_ranks().map(|rank| rank.to_string()).collect();
        let trouble = self.lookup.as_ref().and_then(Lookup::trouble);
        format!(
            "rank {} is waiting for rank{} {} to join channel {}, context {}{}",
            key.rank,
            if missing.len() == 1 { "" } else { "s" },
            missing.join(", "),
            key.channel,
            key.context_index,
            trouble.map(|trouble| format!(" ({trouble})")).unwrap_or_default()
        )
    }
}

/// Opens the listener of `rank` on this machine. Only one process can.
fn claim(id: &BootstrapId, rank: u32) -> Result<Listener> {
    let address = socket::local_address(id, rank).map_err(unavailable)?;
    let start = Instant::now();
    loop {
        match socket::listen(&address) {
            // An earlier listener lives on briefly in a dying process, or in a child before its exec.
            Err(error)
                if error.kind() == ErrorKind::AddrInUse
                    && start.elapsed() < DISAGREEMENT_TIMEOUT =>
            {
                std::thread::sleep(TICK / 10);
            }
            Err(error) if error.kind() == ErrorKind::AddrInUse => return Err(taken(rank)),
            listener => return listener.map(Listener::new).map_err(unavailable),
        }
    }
}
