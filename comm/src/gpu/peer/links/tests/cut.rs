//! What a group does when one of its links loses data. No switch of the library can cause that.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use cudarc::driver::sys;

use super::{each_process, gpu_count, key, settings};
use crate::gpu::cuda::Mapping;
use crate::gpu::peer::Links;
use crate::*;

const RANKS: u32 = 3;
static IS_CUTTING: AtomicBool = AtomicBool::new(false);

/// Member 2's trial never reaches member 0. Member 1 sees nothing wrong.
pub(in crate::gpu::peer) fn is_cut(links: &Links, to: &Mapping) -> bool {
    IS_CUTTING.load(Ordering::Relaxed) && links.index == 2 && std::ptr::eq(to, &links.buffers[0])
}

struct Warnings(Mutex<Vec<String>>);

impl log::Log for Warnings {
    fn enabled(&self, _: &log::Metadata) -> bool {
        true
    }

    fn log(&self, record: &log::Record) {
        lock(&self.0).push(record.args().to_string());
    }

    fn flush(&self) {}
}

fn take_part(rank: u32, venue: &str) {
    static WARNINGS: Warnings = Warnings(Mutex::new(Vec::new()));
    log::set_logger(&WARNINGS).unwrap();
    log::set_max_level(log::LevelFilter::Warn);
    IS_CUTTING.store(true, Ordering::Relaxed);
    let (mut address, mut value) = (0, rank as i32 + 1);
    // SAFETY: the driver writes one value per call, and the allocation holds two integers.
    let [input, output] = unsafe {
        sys::cuMemAlloc_v2(&mut address, 8).result().unwrap();
        sys::cuMemsetD32_v2(address, value as u32, 2).result().unwrap();
        [address, address + 4].map(|address| Buffer::new(address as *const _, 4))
    };
    let group = &Group::new((0..RANKS).collect()).unwrap();
    let meet = |transport: TransportChoice| {
        let config = WorldConfig {
            ranks: RankSource::Given { rank, size: RANKS },
            rendezvous: Some(format!("{venue}-{}", transport.name())),
            secret: Some("secret".into()),
            ..WorldConfig::default()
        };
        let world = World::with_settings(config, Settings { transport, ..settings() }).unwrap();
        world.channel(&key(rank, RANKS), Stream::DEFAULT).map(|channel| (world, channel))
    };

    let refusal = meet(TransportChoice::Peer).err().expect("an error").to_string();
    assert!(refusal.contains("rank 0: test data from rank 2's GPU did not arrive"), "{refusal}");

    lock(&WARNINGS.0).clear();
    let (world, channel) = meet(TransportChoice::Auto).unwrap();
    let count = |phrases: &[&str]| {
        let lines = lock(&WARNINGS.0);
        lines.iter().filter(|line| phrases.iter().all(|it| line.contains(it))).count()
    };
    assert_eq!(count(&["uses the nccl transport", "did not arrive"]), 1);
    assert_eq!(count(&["share rank"]), usize::from(rank == 0 && gpu_count() < RANKS));
    assert_eq!(world.transport(), Some("nccl"));
    let (collective, dtype) = (Collective::AllReduce(ReduceOp::Sum), DataType::Int32);
    let call = Call::plain(collective, dtype, group, [1, 1], input, output);
    channel.run(&call, Stream::DEFAULT).unwrap();
    // SAFETY: both sides hold one integer. The copy waits for the default stream.
    unsafe { sys::cuMemcpyDtoH_v2((&raw mut value).cast(), address + 4, 4) }.result().unwrap();
    assert_eq!((world.check(), value), (Ok(()), 6));
}

#[test]
fn one_cut_link_moves_every_rank_to_nccl() {
    each_process(RANKS, take_part);
}
