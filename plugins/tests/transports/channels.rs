//! Channels in host memory, driven without plugins.

use std::hash::{BuildHasher, RandomState};
use std::thread;
use std::time::Duration;

use mdtrt_comm::*;

use crate::case::SUM;
use crate::numbers::decode;

/// Ten times what noticing a failure may take. No test should ever wait this long.
pub const LIMIT: Duration = Duration::from_secs(20);

pub fn settings() -> Settings {
    Settings { timeout: LIMIT, connect_timeout: LIMIT, ..Settings::default() }
}

pub fn config(ranks: RankSource) -> WorldConfig {
    WorldConfig { memory: MemoryKind::Host, ranks, ..WorldConfig::default() }
}

pub fn thread_world(settings: Settings) -> World {
    World::with_settings(config(RankSource::Engine), settings).unwrap()
}

/// A rank that has a world of its own, as a process would.
pub fn config_at(rendezvous: &str, rank: u32, size: u32) -> WorldConfig {
    let (rendezvous, secret) = (Some(rendezvous.into()), Some("secret".into()));
    WorldConfig { rendezvous, secret, ..config(RankSource::Given { rank, size }) }
}

pub fn world_at(rendezvous: &str, rank: u32, size: u32) -> World {
    World::with_settings(config_at(rendezvous, rank, size), settings()).unwrap()
}

pub fn unique_name() -> String {
    format!("test-{:x}", RandomState::new().hash_one(0))
}

pub fn key(rank: u32, size: u32) -> ChannelKey {
    ChannelKey {
        world_size: size,
        rank,
        members: (0..size).collect(),
        channel: 0,
        context_index: 0,
    }
}

pub fn join(world: &World, rank: u32, size: u32) -> Result<Channel> {
    world.channel(&key(rank, size), Stream::DEFAULT)
}

pub fn each_rank<T: Send>(size: u32, work: impl Fn(u32) -> T + Sync) -> Vec<T> {
    thread::scope(|scope| {
        let work = &work;
        let threads: Vec<_> = (0..size).map(|rank| scope.spawn(move || work(rank))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

#[track_caller]
pub fn assert_fails<T>(result: Result<T>, phrases: &[&str]) {
    let error = result.err().expect("an error").to_string();
    assert!(phrases.iter().all(|phrase| error.contains(phrase)), "{phrases:?} not in: {error}");
}

/// Bytes at an odd address, between guard bytes.
pub struct Tensor(Vec<std::cell::Cell<u8>>);

impl Tensor {
    const GUARD: u8 = 0xa5;

    pub fn new(bytes: &[u8]) -> Self {
        Self([&[Self::GUARD], bytes, &[Self::GUARD]].concat().into_iter().map(Into::into).collect())
    }

    pub fn unwritten(length: usize) -> Self {
        Self::new(&vec![0x5a; length])
    }

    pub fn buffer(&self) -> Buffer<'_> {
        // SAFETY: the cells are writable host memory, borrowed for as long as the buffer lives.
        unsafe { Buffer::new(self.0[1..].as_ptr().cast(), self.0.len() - 2) }
    }

    pub fn bytes(&self) -> Vec<u8> {
        let all: Vec<_> = self.0.iter().map(|cell| cell.get()).collect();
        assert_eq!([all[0], all[all.len() - 1]], [Self::GUARD; 2], "a write out of bounds");
        all[1..all.len() - 1].to_vec()
    }
}

/// A call on one row of `length` values.
pub fn row(collective: Collective, dtype: DataType, length: usize, ranks: &[u32]) -> CallLayout {
    let desc = CallDesc::plain(collective, dtype, Shape::new(&[length as i64]).unwrap());
    CallLayout::new(&desc, &Group::new(ranks.into()).unwrap()).unwrap()
}

pub fn run(channel: &Channel, layout: &CallLayout, x: &Tensor, y: &Tensor) -> Result<()> {
    let call = Call::new(layout, CallId::default(), &[x.buffer()], &[y.buffer()])?;
    channel.run(&call, Stream::DEFAULT)
}

/// Sums `count` copies of `value` over `ranks`. A failed call must leave nothing but NaN.
pub fn sum_many(channel: &Channel, ranks: Vec<u32>, value: f32, count: usize) -> Result<f32> {
    let input = Tensor::new(&value.to_le_bytes().repeat(count));
    let output = Tensor::unwritten(4 * count);
    let result = run(channel, &row(SUM, DataType::Fp32, count, &ranks), &input, &output);
    let sums = decode(DataType::Fp32, &output.bytes());
    assert!(sums.iter().all(|&sum| if result.is_ok() { sum == sums[0] } else { sum.is_nan() }));
    result.map(|()| sums[0])
}

pub fn sum(channel: &Channel, size: u32, value: f32) -> Result<f32> {
    sum_many(channel, (0..size).collect(), value, 1)
}

/// Meets, and checks one sum.
pub fn take_part(world: &World, rank: u32, size: u32) {
    let channel = join(world, rank, size).unwrap();
    assert_eq!(sum(&channel, size, rank as f32 + 1.0), Ok((1..=size).sum::<u32>() as f32));
}
