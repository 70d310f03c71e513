//! Opens Unix and TCP sockets, all non-blocking and closed on exec.

use std::fmt;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, ToSocketAddrs};
use std::os::fd::{AsFd, OwnedFd};

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketAddrAny, SocketAddrUnix, SocketFlags, sockopt};

use super::connection::Connection;
use super::message::BootstrapId;
use crate::{Error, Group, Result, settings};

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

/// The address of `rank` on this machine. It is abstract: no port, and no file to leave behind.
pub(super) fn local_address(meeting: &BootstrapId, rank: u32) -> io::Result<SocketAddrAny> {
    let name = format!("mdtrt/{:032x}/{rank}", u128::from_le_bytes(*meeting));
    Ok(SocketAddrUnix::new_abstract_name(name.as_bytes())?.into())
}

pub(super) fn listen(address: &SocketAddrAny) -> io::Result<OwnedFd> {
    let socket = open(address)?;
    if address.address_family() != AddressFamily::UNIX {
        sockopt::set_socket_reuseaddr(&socket, true)?;
    }
    net::bind(&socket, address)?;
    net::listen(&socket, Group::MAX_RANKS as i32)?;
    Ok(socket)
}

/// Starts to connect. `None` if no one of ours listens there yet.
pub(super) fn dial(address: &SocketAddrAny) -> io::Result<Option<Connection>> {
    let socket = open(address)?;
    let started = matches!(net::connect(&socket, address), Ok(()) | Err(Errno::INPROGRESS));
    Ok(if started { vet(socket) } else { None })
}

/// The next connection that waits, unless there is none or it is another user's.
pub(super) fn accept(listener: impl AsFd) -> io::Result<Option<Connection>> {
    match net::accept_with(listener, FLAGS) {
        Ok(socket) => Ok(vet(socket)),
        Err(error @ (Errno::MFILE | Errno::NFILE)) => Err(error.into()),
        Err(_) => Ok(None),
    }
}

fn open(address: &SocketAddrAny) -> io::Result<OwnedFd> {
    Ok(net::socket_with(address.address_family(), net::SocketType::STREAM, FLAGS, None)?)
}

fn vet(socket: OwnedFd) -> Option<Connection> {
    let is_fit = if sockopt::socket_domain(&socket).ok()? == AddressFamily::UNIX {
        // The peer's process number is 0 from another container, which rustix's type cannot hold.
        let peer =
            nix::sys::socket::getsockopt(&socket, nix::sys::socket::sockopt::PeerCredentials);
        peer.ok()?.uid() == rustix::process::geteuid().as_raw()
    } else {
        sockopt::set_tcp_nodelay(&socket, true).is_ok()
    };
    is_fit.then(|| Connection::new(socket))
}

pub(super) fn own_address(socket: impl AsFd) -> io::Result<SocketAddr> {
    Ok(net::getsockname(socket)?.try_into()?)
}

pub(super) fn peer_address(socket: impl AsFd) -> io::Result<SocketAddr> {
    Ok(net::getpeername(socket)?.ok_or(Errno::NOTCONN)?.try_into()?)
}

/// The error for a socket that could not be made at all.
pub(super) fn unavailable(error: io::Error) -> Error {
    Error::environment(format!(
        "cannot open a socket to meet the other ranks: {error}; each channel needs a descriptor \
         for every member (see `ulimit -n`)"
    ))
}

/// A `host:port` as the user wrote it.
#[derive(Clone, Debug)]
pub(crate) struct Endpoint {
    host: String,
    port: u16,
}

impl Endpoint {
    pub fn parse(text: &str) -> Result<Self> {
        let parts = text.rsplit_once(':').and_then(|(host, port)| {
            let host = host.trim_start_matches('[').trim_end_matches(']').to_owned();
            Some(Self { host, port: port.parse().ok()? }).filter(|parts| !parts.host.is_empty())
        });
        parts.ok_or_else(|| {
            Error::environment(format!(
                "the rendezvous ({}) is {text:?}; use host:port, or on one machine a name with no \
                 colon",
                settings::RENDEZVOUS
            ))
        })
    }

    pub fn port(&self) -> u16 {
        self.port
    }

    /// The host's addresses, IPv4 first, in an order that all processes of a machine share.
    pub(super) fn resolve(&self) -> io::Result<Vec<SocketAddr>> {
        let mut addresses: Vec<_> = (self.host.as_str(), self.port).to_socket_addrs()?.collect();
        addresses.sort();
        Ok(addresses)
    }

    /// Where to listen so as to be reached at this machine's `address`.
    ///
    /// Many systems resolve their own name to a loopback address, which other machines resolve to
    /// a real one. Only then is every interface used.
    pub(super) fn listening_address(&self, address: IpAddr, port: u16) -> SocketAddrAny {
        let is_alias = self.host != "localhost" && self.host.parse::<IpAddr>().is_err();
        let address = match address {
            _ if !(is_alias && address.is_loopback()) => address,
            IpAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
            IpAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
        };
        SocketAddr::new(address, port).into()
    }

    /// Listens here, if the host is this machine and the port is free.
    pub(super) fn listen(&self) -> io::Result<OwnedFd> {
        let is_ours = |address: &SocketAddr| TcpListener::bind((address.ip(), 0)).is_ok();
        let address = self.resolve()?.into_iter().find(is_ours).ok_or(Errno::ADDRNOTAVAIL)?;
        listen(&self.listening_address(address.ip(), self.port))
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port } = self;
        if host.contains(':') { write!(f, "[{host}]:{port}") } else { write!(f, "{host}:{port}") }
    }
}
