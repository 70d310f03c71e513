//! A long run of random calls, whose data differs for every rank and call.
//!
//! The kernels' protocol has no counter to start just below its wrap-around: its tags have one bit,
//! so each wraps every other time that its place is written.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use mdtrt_comm::{Collective, DataType};

use crate::case::{Case, SUM, collectives};
use crate::job::{Job, Transport, tests};
use crate::numbers::{mix, pick};

const GROUPS: [[u32; 3]; 3] = [[0, 1, 2], [2, 0, 1], [1, 0, 2]];
/// Few enough that a launch never waits for room in the driver's queue.
const BATCH: u64 = 200;

fn random_case(kinds: &[(Collective, bool)], number: u64) -> Case {
    let roll = |die: u64| mix(number, die);
    let (collective, has_norm) = pick(kinds, roll(0));
    let types = if collective.reduce_op().is_some() { 3 } else { 7 };
    let types = if collective == SUM && !has_norm { 6 } else { types };
    let dtype = pick(&DataType::ALL[..types], roll(1));
    // Checking takes the time, so most calls are small.
    let most_bits = match roll(2) % 10_000 {
        0 => 18,
        1..100 => 15,
        _ => 9,
    };
    let length = (roll(3) % (2 << (roll(4) % most_bits))) as usize;
    let is_skewed = roll(5) % 4 == 0;
    let dims =
        [1 + roll(6) as usize % 2, if is_skewed { length } else { length.next_multiple_of(8) }];
    let case = Case::new(collective, dtype, &dims, &pick(&GROUPS, roll(7)));
    Case { axis: 1, is_skewed, seed: number, has_norm, ..case }
}

tests!(random_calls_with_random_delays: host, peer, shm);
fn random_calls_with_random_delays(transport: Transport) {
    let calls = if transport == Transport::Host { 5000 } else { 1_000_000 };
    let mut kinds = [(SUM, false), (SUM, true)].repeat(8);
    kinds.extend([0, 2].into_iter().flat_map(collectives).map(|it| (it, false)));
    let mut job = Job::new(transport, 3);
    job.settings.oneshot_bytes = Some(512);
    job.run(|rank| {
        rank.meet(&GROUPS[0]);
        let mut plugins = HashMap::new();
        let layer = |case: &Case| (case.collective, case.has_norm, case.group[0]);
        for first in (0..calls).step_by(BATCH as usize) {
            rank.arena.clear();
            let stage = |number| {
                let case = random_case(&kinds, number);
                let plugin = plugins.entry(layer(&case)).or_insert_with(|| rank.plugin(&case));
                rank.stage(case, plugin)
            };
            let batch: Vec<_> = (first..first + BATCH).map(stage).collect();
            rank.arena.upload();
            for staged in &batch {
                // While one rank pauses, the others' calls queue up and then run back to back.
                let (start, bits) = (Instant::now(), mix(!staged.case.seed, rank.rank.into()));
                let pause = if bits % 128 == 0 { bits >> 56 } else { 0 };
                while start.elapsed() < Duration::from_micros(pause) {}
                let plugin = plugins.get_mut(&layer(&staged.case)).unwrap();
                staged.enqueue(plugin, rank.stream()).unwrap();
            }
            rank.finish().unwrap();
            for staged in &batch {
                let verdict = rank.verify(staged);
                rank.report(
                    format_args!("call {}, {}", staged.case.seed + 1, staged.case),
                    verdict,
                );
            }
        }
    });
}
