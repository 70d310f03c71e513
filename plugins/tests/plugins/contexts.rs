use std::num::NonZeroUsize;
use std::sync::Barrier;
use std::thread;

use mdtrt_comm::{RankSource, Stream, World};
use mdtrt_plugins::{Plugin, connect};

use crate::support::{
    assert_fails, enqueue, enter_world, host_config, on_ranks, plugin, restore, run,
};

fn gather(rank: u32) -> Plugin {
    plugin(&format!("AllGather world_size=2 rank={rank}"))
}

/// Passes only if the other rank's partner of `context` sends `value` too.
fn assert_paired(context: &mut Plugin, value: f32) {
    assert_eq!(run(context, "fp32:1", &[value]), [value; 2]);
}

#[test]
fn contexts_pair_up_in_order_of_creation_whichever_runs_first() {
    on_ranks(2, |rank| {
        let layer = gather(rank);
        assert_apart(rank, &mut [(); 3].map(|()| layer.duplicate().attach()));
    });
}

/// Runs all `contexts` at once, the last first on rank 1, each with its index as its value.
fn assert_apart(rank: u32, contexts: &mut [Plugin]) {
    let mut contexts = Vec::from_iter(contexts.iter_mut().enumerate());
    contexts.rotate_right(rank as usize);
    thread::scope(|scope| {
        for (index, context) in contexts {
            scope.spawn(move || assert_paired(context, index as f32));
            thread::sleep(std::time::Duration::from_millis(20));
        }
    });
}

fn deserialised(rank: u32) -> Plugin {
    restore("AllGather", gather(rank).state()).unwrap()
}

#[test]
fn a_plan_that_is_deserialised_twice_gets_two_channels() {
    on_ranks(2, |rank| assert_apart(rank, &mut [(); 2].map(|()| deserialised(rank).attach())));
}

#[test]
fn a_contexts_profiles_share_its_channel_and_its_world_however_late_they_come() {
    on_ranks(2, |rank| {
        let profiles = [(); 2].map(|()| deserialised(rank));
        let handles = [1, 2].map(|it| NonZeroUsize::new(0x7000 + 16 * rank as usize + it));
        let _early = handles.map(|context| profiles[0].attach_to(context));
        World::set_current(None);
        // The second context switches first, and on rank 0 the first one does not switch.
        let second = profiles[1].attach_to(handles[1]);
        let first = profiles[rank as usize].attach_to(handles[0]);
        assert_apart(rank, &mut [first, second]);
    });
}

#[test]
fn a_context_recreated_on_one_rank_carries_on() {
    on_ranks(2, |rank| {
        let layer = gather(rank);
        let mut contexts = [layer.attach(), layer.attach(), layer.attach()];
        for recreated in [0, 1, 2, 0, 0] {
            for (index, context) in contexts.iter_mut().enumerate() {
                assert_paired(context, index as f32);
            }
            if rank == 0 {
                contexts[recreated] = layer.attach();
            }
        }
    });
}

#[test]
fn a_context_keeps_its_world_and_is_numbered_within_it() {
    let layers = [gather(0), gather(1)];
    enter_world(host_config(RankSource::Engine));
    let _elsewhere = layers[0].attach();
    enter_world(host_config(RankSource::Engine));
    let contexts = layers.each_ref().map(Plugin::attach);
    World::set_current(None);
    thread::scope(|scope| {
        for mut context in contexts {
            scope.spawn(move || assert_paired(&mut context, 5.0));
        }
    });
}

#[test]
fn layers_share_a_channel_so_a_wrong_order_is_caught_until_a_rebind() {
    let barrier = Barrier::new(2);
    on_ranks(2, |rank| {
        let text = |tag| format!("AllGather world_size=2 rank={rank} tag={tag}");
        let mut layers = [plugin(&text(70)).attach(), plugin(&text(71)).attach()];
        assert_paired(&mut layers[0], 1.0);
        let (status, _) = enqueue(&mut layers[rank as usize], "fp32:1", &[&[1.0]]);
        assert_fails(status.clone(), "AllGather \"layer\": ");
        assert_fails(status, "tag 71");
        if barrier.wait().is_leader() {
            World::current().rebind(host_config(RankSource::Engine)).unwrap();
        }
        barrier.wait();
        layers.iter_mut().for_each(|layer| assert_paired(layer, 2.0));
    });
}

#[test]
fn connect_meets_overlapping_groups_in_one_order() {
    on_ranks(3, |rank| {
        // In order of creation, each rank would wait for the next.
        let _contexts = [1, 2].map(|step| {
            let other = (rank + step) % 3;
            plugin(&format!("AllGather world_size=3 rank={rank} group={rank},{other}")).attach()
        });
        connect(&World::current(), Some(rank), Stream::DEFAULT).unwrap();
        assert_eq!(World::current().transport(), Some("host"));
    });
}

#[test]
fn connect_refuses_to_wait_for_its_own_thread() {
    let world = enter_world(host_config(RankSource::Engine));
    let contexts = [gather(0).attach(), gather(1).attach()];
    assert_fails(connect(&world, None, Stream::DEFAULT), "contexts of ranks 0 and 1");
    drop(contexts);
    connect(&world, None, Stream::DEFAULT).unwrap();
    assert_eq!(world.transport(), None);
}
