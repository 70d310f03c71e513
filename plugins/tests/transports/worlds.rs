//! Rebinding a world, and choosing one.

use std::sync::Barrier;
use std::thread;
use std::time::Duration;

use log::Level;
use mdtrt_comm::*;

use crate::channels::*;
use crate::logs::Log;

#[test]
fn replicas_can_be_rebound_to_other_parts_of_the_job() {
    let name = unique_name();
    each_rank(4, |me| {
        let world = world_at(&name, me, 4);
        let mut earlier: Option<Channel> = None;
        for replicas in [[[0, 1], [2, 3]], [[2, 0], [3, 1]], [[2, 0], [3, 1]]] {
            let members = replicas.into_iter().find(|members| members.contains(&me)).unwrap();
            let config = WorldConfig { members: Some(members.into()), ..config_at(&name, me, 4) };
            world.rebind(config).unwrap();
            let rank = world.rank(2, None).unwrap();
            assert_eq!(members[rank as usize], me);
            let channel = join(&world, rank, 2).unwrap();
            assert_eq!(sum(&channel, 2, me as f32), Ok((members[0] + members[1]) as f32));
            assert!(!channel.is_stale());
            if let Some(stale) = earlier.replace(channel) {
                assert!(stale.is_stale());
                assert_fails(sum(&stale, 2, 1.0), &["rebound"]);
            }
            assert_eq!(world.check(), Ok(()));
        }
        assert_fails(world.rebind(WorldConfig::default()), &["memory"]);
    });
}

/// Channels are revoked in turn, so with many, some callers hear their partner leave first.
#[test]
fn checking_does_not_wait_for_a_call_and_rebinding_ends_it() {
    const CHANNELS: u32 = 16;
    let (world, start) = (thread_world(settings()), Barrier::new(CHANNELS as usize + 1));
    thread::scope(|scope| {
        scope.spawn(|| {
            start.wait();
            thread::sleep(Duration::from_millis(50));
            assert_eq!(world.check(), Ok(()));
            world.rebind(config(RankSource::Engine)).unwrap();
        });
        each_rank(CHANNELS, |channel| {
            let key = |rank| ChannelKey { channel, ..key(rank, 2) };
            let ends = each_rank(2, |rank| world.channel(&key(rank), Stream::DEFAULT));
            start.wait();
            assert_fails(sum(ends[0].as_ref().unwrap(), 2, 1.0), &["rebound"]);
        });
    });
    each_rank(2, |rank| take_part(&world, rank, 2));
}

#[test]
fn a_rank_that_rebinds_has_left_which_its_partner_logs_once() {
    let (name, log) = (unique_name(), Log::start());
    let worlds = [0, 1].map(|rank| world_at(&name, rank, 2));
    let channels = each_rank(2, |rank| join(&worlds[rank as usize], rank, 2).unwrap());
    worlds[1].rebind(config_at(&name, 1, 2)).unwrap();
    for _ in 0..2 {
        // The length tells this failure from other tests' in the log.
        assert_fails(sum_many(&channels[0], vec![0, 1], 1.0, 4321), &["rank 1 has left"]);
    }
    assert_eq!(log.count(Level::Error, &["[4321]", "rank 1 has left"]), 1);
}

#[test]
fn the_current_world_belongs_to_one_thread() {
    let world = thread_world(settings());
    World::set_current(Some(world.clone()));
    assert!(World::current().is(&world));
    each_rank(1, |_| assert!(World::current().is(&World::launcher())));
    World::set_current(None);
    assert!(World::current().is(&World::launcher()));
}

/// With no peer to miss, only the channel's own memory can refuse the call.
#[test]
fn a_channel_that_has_ended_runs_nothing_more() {
    let world = thread_world(settings());
    let channel = join(&world, 0, 1).unwrap();
    assert_eq!(sum(&channel, 1, 2.0), Ok(2.0));
    world.rebind(config(RankSource::Engine)).unwrap();
    assert_fails(sum(&channel, 1, 2.0), &["rebound"]);
}

#[test]
fn a_world_has_a_limited_number_of_members() {
    let of = |count| {
        let members = Some((0..count).collect());
        World::with_settings(WorldConfig { members, ..config(RankSource::Engine) }, settings())
    };
    of(4096).unwrap();
    assert_fails(of(4097), &["members", "1 to 4096 ranks, not 4097"]);
}
