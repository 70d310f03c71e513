//! `mdtrt run`: decides each rank's command line and environment.

use std::env;
use std::ffi::OsString;
use std::io::ErrorKind;
use std::net::{Ipv4Addr, TcpListener};
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, ensure};
use clap::{Args, value_parser};
use mdtrt_comm::{Directory, Group, settings};

use crate::placeholders::Place;
use crate::{gpus, job, report};

const MAX_RANKS: i64 = Group::MAX_RANKS as i64;

/// Start a command once for each rank
#[derive(Args)]
pub struct Run {
    #[command(flatten)]
    launch: Launch,
    /// List each rank's GPU first in CUDA_VISIBLE_DEVICES, for programs that never choose one
    #[arg(long)]
    own_gpu: bool,
    /// The command. {rank} and {local_rank} in it are replaced; {{rank}} gives {rank}, and ${rank} stays
    #[arg(value_name = "CMD", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

impl Run {
    pub fn execute(self) -> Result<ExitCode> {
        let gpus = if self.own_gpu { gpus::visible() } else { Vec::new() };
        ensure!(
            !self.own_gpu || !gpus.is_empty(),
            "--own-gpu found no GPU; check `nvidia-smi -L`, or list them in {}",
            gpus::VISIBLE_DEVICES
        );
        let adjust = |command: &mut Command, place: Place| {
            if self.own_gpu {
                let (before, after) = gpus.split_at(place.local_rank as usize % gpus.len());
                command.env(gpus::VISIBLE_DEVICES, [after, before].concat().join(","));
            }
        };
        // A program may recover from a failed collective, so its own status is all that counts.
        self.launch.start(&self.command, adjust, |_| Ok(()))
    }
}

/// The options of every command that starts ranks.
#[derive(Args)]
pub struct Launch {
    /// How many ranks to start on this machine
    #[arg(short = 'n', value_name = "N", value_parser = value_parser!(u32).range(1..=MAX_RANKS))]
    local_size: u32,
    /// Pass the ranks' output through at once, with no labels
    #[arg(long)]
    raw: bool,
    /// How many machines the job has; run this command on each
    #[arg(long, value_name = "M", default_value_t = 1)]
    #[arg(value_parser = value_parser!(u32).range(1..=MAX_RANKS))]
    nnodes: u32,
    /// This machine's number, from 0
    #[arg(long, value_name = "I")]
    node_rank: Option<u32>,
    /// Where machine 0 listens for the others. Needs the same MDTRT_SECRET on each
    #[arg(long, value_name = "HOST:PORT", value_parser = Address::parse)]
    rendezvous: Option<Address>,
}

impl Launch {
    /// Runs `words` as each local rank, whose command `adjust` may change, until the job ends.
    /// `conclude` is as for [`job::run`].
    pub fn start(
        &self,
        words: &[OsString],
        adjust: impl Fn(&mut Command, Place),
        conclude: impl FnOnce(&[u32]) -> Result<()>,
    ) -> Result<ExitCode> {
        let places = self.places()?;
        let meeting = match &self.rendezvous {
            Some(address) => Meeting::at(address)?,
            None => Meeting::private().context("cannot choose where the ranks meet")?,
        };
        let ranks = places.iter().map(|&place| {
            let mut words = words.iter().map(|word| place.fill_in(word));
            let mut command = Command::new(words.next().unwrap_or_default());
            command.args(words);
            self.set_environment(&mut command, &meeting, place.rank);
            adjust(&mut command, place);
            (place.rank, command)
        });
        let hosts = places[0].rank == 0 && self.rendezvous.is_some();
        let prepare = || if hosts { meeting.host() } else { Ok(None) };
        job::run(ranks.collect(), self.raw, prepare, conclude)
    }

    /// This machine's ranks. There is at least one.
    pub fn places(&self) -> Result<Vec<Place>> {
        let first = self.checked_node()? * self.local_size;
        let place = |local_rank| Place { rank: first + local_rank, local_rank };
        Ok((0..self.local_size).map(place).collect())
    }

    fn world_size(&self) -> u32 {
        self.local_size * self.nnodes
    }

    fn checked_node(&self) -> Result<u32> {
        let (nnodes, node, size) = (self.nnodes, self.node_rank.unwrap_or(0), self.world_size());
        ensure!(
            nnodes == 1 || (self.node_rank.is_some() && self.rendezvous.is_some()),
            "--nnodes {nnodes} needs --node-rank, which numbers this machine from 0, and \
             --rendezvous HOST:PORT, which names machine 0"
        );
        ensure!(
            node < nnodes,
            "--node-rank is {node}; make it less than --nnodes, which is {nnodes}"
        );
        ensure!(
            i64::from(size) <= MAX_RANKS,
            "the job would have {size} ranks; keep -n times --nnodes within {MAX_RANKS}"
        );
        Ok(node)
    }

    fn set_environment(&self, command: &mut Command, meeting: &Meeting, rank: u32) {
        let numbers = [
            (settings::RANK, rank),
            (settings::WORLD_SIZE, self.world_size()),
            ("RANK", rank),
            ("WORLD_SIZE", self.world_size()),
            ("ROLE_RANK", rank),
            ("ROLE_WORLD_SIZE", self.world_size()),
            ("LOCAL_RANK", rank % self.local_size),
            ("LOCAL_WORLD_SIZE", self.local_size),
            ("GROUP_RANK", rank / self.local_size),
            ("GROUP_WORLD_SIZE", self.nnodes),
            ("MASTER_PORT", meeting.torch.port.into()),
        ];
        command
            .envs(numbers.map(|(name, number)| (name, number.to_string())))
            .env("MASTER_ADDR", &meeting.torch.host)
            .env(settings::RENDEZVOUS, &meeting.rendezvous)
            .env(settings::SECRET, &meeting.secret)
            // Left by an outer torchrun, this would stop rank 0 from hosting torch's store.
            .env_remove("TORCHELASTIC_USE_AGENT_STORE");
        // Python holds back what it writes to a pipe, and loses it if the rank is stopped.
        if env::var_os("PYTHONUNBUFFERED").is_none() {
            command.env("PYTHONUNBUFFERED", "1");
        }
    }
}

/// Where the ranks find each other.
struct Meeting {
    rendezvous: String,
    secret: String,
    torch: Address,
}

impl Meeting {
    /// Takes nothing from the environment, which may be that of an outer job.
    fn private() -> Result<Self> {
        let port = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?.port();
        let torch = Address { host: Ipv4Addr::LOCALHOST.to_string(), port };
        Ok(Self { rendezvous: format!("run-{}", random_hex()?), secret: random_hex()?, torch })
    }

    fn at(Address { host, port }: &Address) -> Result<Self> {
        let secret = env::var(settings::SECRET).unwrap_or_default();
        ensure!(
            !secret.is_empty(),
            "--rendezvous needs {}; set it to the same value on every machine, such as the output \
             of `openssl rand -hex 16`",
            settings::SECRET
        );
        let torch = Address { host: host.trim_matches(['[', ']']).into(), port: port + 1 };
        Ok(Self { rendezvous: format!("{host}:{port}"), secret, torch })
    }

    /// A port that is in use is no error: ranks that started earlier on this machine serve it.
    fn host(&self) -> Result<Option<Directory>> {
        let error = match Directory::host(&self.rendezvous, &self.secret) {
            Ok(directory) => return Ok(Some(directory)),
            Err(error) => error,
        };
        if TcpListener::bind(&self.rendezvous).is_err_and(|it| it.kind() != ErrorKind::AddrInUse) {
            return Err(error.into());
        }
        report(format_args!(
            "warning: {} is in use; unless that is by this job's own ranks, choose another port",
            self.rendezvous
        ));
        Ok(None)
    }
}

#[derive(Clone)]
struct Address {
    host: String,
    port: u16,
}

impl Address {
    fn parse(text: &str) -> Result<Self> {
        let address = text.rsplit_once(':').and_then(|(host, port)| {
            let port = port.parse().ok().filter(|port| (1..u16::MAX).contains(port))?;
            (!host.is_empty()).then(|| Self { host: host.into(), port })
        });
        address.context("give machine 0's name and a port from 1 to 65534, such as node0:29400")
    }
}

fn random_hex() -> Result<String> {
    Ok(format!("{:032x}", u128::from_le_bytes(mdtrt_comm::random()?)))
}
