//! What only the inside of a group's buffers can show. Ranks are copies of this program.

pub(super) mod cut;
mod in_use;
mod traffic;
mod wrap;

use std::process::Command;
use std::ptr::null_mut;
use std::time::Duration;
use std::{env, thread};

use cudarc::driver::sys;

use super::PeerBuffers;
use crate::gpu::cuda::{CudaContext, Module};
use crate::gpu::peer::Launches;
use crate::gpu::plan::Fabric;
use crate::gpu::{agree, describe};
use crate::health::Health;
use crate::rendezvous::{BootstrapConfig, Mesh, Rendezvous, meet};
use crate::{Call, ChannelKey, Result, Settings, Stream};

/// Set in a copy of this program, to its rank.
const RANK: &str = "MDTRT_TEST_LINKS_RANK";
const RENDEZVOUS_NAME: &str = "MDTRT_TEST_LINKS_RENDEZVOUS";
/// One for each place where mailboxes can lie.
const FABRICS: [Fabric; 2] = [Fabric::NvLink, Fabric::Host];

fn gpu_count() -> u32 {
    let mut count = 0;
    // SAFETY: the driver is called only if it is there, and writes one integer.
    unsafe {
        if sys::is_culib_present() && sys::cuInit(0).result().is_ok() {
            sys::cuDeviceGetCount(&mut count).result().unwrap();
        }
    }
    count as u32
}

fn settings() -> Settings {
    let limit = Duration::from_secs(20);
    Settings { timeout: limit, connect_timeout: limit, ..Settings::from_env().unwrap() }
}

fn key(rank: u32, size: u32) -> ChannelKey {
    ChannelKey {
        world_size: size,
        rank,
        members: (0..size).collect(),
        channel: 0,
        context_index: 0,
    }
}

fn join(rank: u32, size: u32, rendezvous: &str) -> Mesh {
    let rendezvous = Rendezvous::local(format!("{rendezvous}-{size}"), None);
    let (key, health, timeout) = (&key(rank, size), &Health::default(), settings().timeout);
    let config = BootstrapConfig { key, job_members: &[], config_checks: &[], timeout, health };
    meet(&config, || Ok(&rendezvous)).unwrap()
}

fn new_buffers(mesh: &mut Mesh, fabric: Fabric, settings: &Settings) -> PeerBuffers {
    let module = Module::of(CudaContext::of(Stream::DEFAULT).unwrap()).unwrap();
    let gpus = agree(mesh, describe(&module, settings)).unwrap().unwrap();
    let key = key(mesh.rank(), gpus.len() as u32);
    PeerBuffers::new(mesh, &key, &module, &gpus, fabric, settings).unwrap().unwrap()
}

/// # Safety
/// `call` must be valid, and the buffers must outlive its kernel.
unsafe fn queue(buffers: &PeerBuffers, call: &Call, stream: Stream) -> Result<()> {
    // SAFETY: the caller's promise, and the test's context is current.
    unsafe { Launches::waiting_with(buffers, call, u32::MAX)?.queue(buffers, call, stream) }
}

/// Runs the current test in `size` processes. `take_part` gets a rank, whose GPU is current, and
/// the name under which they meet.
fn each_process(size: u32, take_part: fn(u32, &str)) {
    let test = thread::current().name().unwrap().to_owned();
    if let Ok(rank) = env::var(RANK) {
        let (rank, mut context) = (rank.parse().unwrap(), null_mut());
        let device = (rank % gpu_count()) as i32;
        // SAFETY: the driver is open, and writes one handle.
        unsafe {
            sys::cuDevicePrimaryCtxRetain(&mut context, device).result().unwrap();
            sys::cuCtxSetCurrent(context).result().unwrap();
        }
        return take_part(rank, &env::var(RENDEZVOUS_NAME).unwrap());
    }
    assert!(gpu_count() > 0, "this test needs a GPU");
    let rendezvous = format!("links-{:x}", u128::from_ne_bytes(crate::random().unwrap()));
    let start = |rank: u32| {
        let mut copy = Command::new(env::current_exe().unwrap());
        copy.args([&test, "--exact", "--include-ignored", "--nocapture"]);
        copy.env(RANK, rank.to_string()).env(RENDEZVOUS_NAME, &rendezvous);
        // NCCL refuses ranks of one machine that share a GPU.
        copy.env("NCCL_HOSTID", format!("rank-{rank}")).env("NCCL_SOCKET_IFNAME", "lo");
        copy.env("NCCL_IB_DISABLE", "1").spawn().unwrap()
    };
    let copies: Vec<_> = (0..size).map(start).collect();
    let passed: Vec<_> = copies.into_iter().map(|mut it| it.wait().unwrap().success()).collect();
    assert_eq!(passed, vec![true; size as usize]);
}
