//! Calls that are much like earlier ones, whose checks and launches the channel has kept.

use mdtrt_comm::Collective::AllGather;
use mdtrt_comm::DataType::{Fp4, Fp8};

use crate::case::{Case, Norm};
use crate::channels::assert_fails;
use crate::job::{Job, Transport, tests};

const PAIR: &[u32] = &[0, 1];

tests!(a_context_follows_its_tensors_as_they_move_and_change_shape: host, peer, shm, nccl);
fn a_context_follows_its_tensors_as_they_move_and_change_shape(transport: Transport) {
    let norm = |quant| Case {
        norm: Norm { has_bias: true, quant, ..Norm::default() },
        ..Case::norm(1, 1, PAIR)
    };
    let gather = Case { collective: AllGather, axis: 1, ..Case::sum(1, PAIR) };
    let layers =
        [Case::sum(1, PAIR), gather, norm(None), norm(Some((Fp8, 0.5))), norm(Some((Fp4, 0.5)))];
    // The first two shapes are of one size. Each gains and loses its alignment.
    let calls = [[4, 512], [2, 1024], [1, 4096], [4, 512]]
        .map(|dims| [false, false, true, true, false].map(|is_skewed| (dims, is_skewed)));
    for oneshot_bytes in [u64::MAX, 0] {
        let mut job = Job::new(transport, 2);
        job.settings.oneshot_bytes = Some(oneshot_bytes);
        job.run(|rank| {
            rank.meet(PAIR);
            for layer in &layers {
                rank.arena.clear();
                let mut plugin = rank.plugin(layer);
                let stage = |(&(dims, is_skewed), seed): (&([usize; 2], _), _)| {
                    rank.stage(
                        Case { dims: dims.into(), is_skewed, seed, ..layer.clone() },
                        &plugin,
                    )
                };
                let all: Vec<_> = calls.as_flattened().iter().zip(0..).map(stage).collect();
                rank.arena.upload();
                all.iter().for_each(|staged| staged.enqueue(&mut plugin, rank.stream()).unwrap());
                rank.finish().unwrap();
                for staged in &all {
                    let verdict = rank.verify(staged);
                    rank.report(&staged.case, verdict);
                }
            }
        });
    }
}

tests!(a_kept_arrival_barrier_carries_the_new_tag: peer, shm);
fn a_kept_arrival_barrier_carries_the_new_tag(transport: Transport) {
    // Between processes, a large grid on a second channel has an arrival barrier.
    let case = |rows, tag| Case { channel: 1, tag, ..Case::norm(rows, 8192, PAIR) };
    Job::new(transport, 2).in_processes().run(|rank| {
        rank.check(&case(300, 11));
        let (rows, tag) = [(300, 22), (301, 33)][rank.rank as usize];
        assert_fails(rank.attempt(&case(rows, tag)), &["tag 22", "tag 33"]);
    });
}
