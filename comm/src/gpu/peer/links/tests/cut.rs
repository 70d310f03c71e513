//! What a group does when one of its links loses data. No switch of the library can cause that.

use std::sync::Mutex;

use cudarc::driver::sys;

use super::{each_process, key, settings};
use crate::gpu::cuda::{CudaContext, Mapping};
use crate::gpu::peer::mappings::Mappings;
use crate::gpu::plan::Fabric;
use crate::settings::TestLink;
use crate::*;

const RANKS: u32 = 3;
static CUT: Mutex<&[Fabric]> = Mutex::new(&[]);

/// On a fabric that is cut, what member 2 sends to member 0 goes elsewhere.
pub(in crate::gpu::peer) fn apply(
    mut mappings: Mappings,
    index: usize,
    fabric: Fabric,
) -> Mappings {
    if lock(&CUT).contains(&fabric) && index == 2 {
        let device = CudaContext::of(Stream::DEFAULT).unwrap().device().unwrap();
        let elsewhere = Box::leak(Box::new(Mapping::private(device, 64 << 20).unwrap()));
        mappings.shared[0] = elsewhere.address();
    }
    mappings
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

fn take_part(rank: u32, rendezvous: &str) {
    static WARNINGS: Warnings = Warnings(Mutex::new(Vec::new()));
    log::set_logger(&WARNINGS).unwrap();
    log::set_max_level(log::LevelFilter::Warn);
    let (mut address, mut value) = (0, rank as i32 + 1);
    // SAFETY: the driver writes one value per call, and the allocation holds two integers.
    let [input, output] = unsafe {
        sys::cuMemAlloc_v2(&mut address, 8).result().unwrap();
        sys::cuMemsetD32_v2(address, value as u32, 2).result().unwrap();
        [address, address + 4].map(|address| Buffer::new(address as *const _, 4))
    };
    let group = &Group::new((0..RANKS).collect()).unwrap();
    let meet = |transport: TransportChoice, cut: &'static [Fabric]| {
        *lock(&CUT) = cut;
        lock(&WARNINGS.0).clear();
        let config = WorldConfig {
            ranks: RankSource::Given { rank, size: RANKS },
            rendezvous: Some(format!("{rendezvous}-{}-{}", transport.name(), cut.len())),
            secret: Some("secret".into()),
            ..WorldConfig::default()
        };
        let settings = Settings { transport, test_link: Some(TestLink::NvLink), ..settings() };
        let world = World::with_settings(config, settings).unwrap();
        world.channel(&key(rank, RANKS), Stream::DEFAULT).map(|channel| (world, channel))
    };

    let loss = "rank 0: test data from rank 2's GPU did not arrive";
    let both = &[Fabric::NvLink, Fabric::Host];
    for transport in [TransportChoice::Peer, TransportChoice::Shm] {
        let refusal = meet(transport, both).err().expect("an error").to_string();
        assert!(refusal.contains(loss), "{refusal}");
    }
    for (cut, transport) in [(&both[..1], "shm"), (both, "nccl")] {
        let (world, channel) = meet(TransportChoice::Auto, cut).unwrap();
        let warnings = lock(&WARNINGS.0).clone();
        let phrases = [&format!("uses the {transport} transport"), loss, "IOMMU"];
        let is_it = |line: &String| phrases.iter().all(|it| line.contains(it));
        assert!(matches!(&warnings[..], [line] if is_it(line)), "{warnings:?}");
        assert_eq!(world.transport(), Some(transport));
        let layout = CallLayout::plain(Collective::SUM, DataType::Int32, &[1], group);
        let call = layout.call(&[input, output]);
        // SAFETY: the output holds one integer. These and the call use the default stream.
        unsafe {
            sys::cuMemsetD32_v2(address + 4, 0, 1).result().unwrap();
            channel.run(&call, Stream::DEFAULT).unwrap();
            sys::cuMemcpyDtoH_v2((&raw mut value).cast(), address + 4, 4).result().unwrap();
        }
        assert_eq!((world.check(), value), (Ok(()), 6));
    }
}

#[test]
#[ignore = "needs a GPU"]
fn one_cut_link_moves_every_rank_to_the_next_transport() {
    each_process(RANKS, take_part);
}
