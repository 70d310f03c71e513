//! Calls that are captured into CUDA graphs.

use std::thread;
use std::time::{Duration, Instant};

use log::Level;
use mdtrt_comm::Collective::AllToAll;
use mdtrt_plugins::Plugin;

use crate::case::Case;
use crate::channels::{LIMIT, assert_fails};
use crate::cuda::Graph;
use crate::job::{Job, Transport, tests};
use crate::logs::Log;
use crate::rank::{Rank, Staged};

/// A graph of two calls of one case.
pub struct Replay {
    pub graph: Graph,
    case: Case,
}

impl Replay {
    /// All ranks call this together. They meet now, if they have not yet.
    pub fn capture(rank: &mut Rank, case: &Case) -> (Self, Plugin) {
        let ((mut plugin, staged), stream) = (rank.prepare(case), rank.stream());
        rank.barrier();
        let queue = || (0..2).for_each(|_| staged.enqueue(&mut plugin, stream).unwrap());
        let graph = Graph::capture(stream, queue);
        rank.barrier();
        (Self { graph, case: case.clone() }, plugin)
    }

    /// Puts new inputs where the graph expects them, and launches it.
    pub fn start(&mut self, rank: &mut Rank) -> Staged {
        self.case.seed += 1;
        let (_, staged) = rank.prepare(&self.case);
        self.graph.launch();
        staged
    }

    /// All ranks call this together.
    pub fn check(&mut self, rank: &mut Rank) {
        let staged = self.start(rank);
        rank.finish().unwrap();
        let verdict = rank.verify(&staged);
        rank.report(format_args!("a replay of {}", self.case), verdict);
        rank.barrier();
    }
}

tests!(graphs_meet_while_captured_and_replay_among_other_calls: peer, shm, nccl);
fn graphs_meet_while_captured_and_replay_among_other_calls(transport: Transport) {
    const ALL: &[u32] = &[2, 0, 1];
    let exchange = Case { collective: AllToAll, dims: vec![5, 333], axis: 1, ..Case::sum(0, ALL) };
    let cases = [Case::norm(3, 8192, ALL), Case::sum(500_000, ALL), exchange];
    Job::new(transport, 3).run(|rank| {
        let mut replays = cases.each_ref().map(|case| Replay::capture(rank, case));
        for turn in [0, 0, 1, 2, 1, 0, 2, 2] {
            replays[turn].0.check(rank);
            rank.check(&Case::sum(1 + 7000 * turn, ALL));
        }
    });
}

tests!(graph_context_and_world_end_in_any_order: peer, shm, nccl);
fn graph_context_and_world_end_in_any_order(transport: Transport) {
    let orders = ["wcg", "gcw", "cwg", "cgw", "wgc", "gwc"];
    let case = Case::norm(2, 576, &[0, 1]);
    Job::new(transport, 2).run(|rank| {
        for order in &orders[..if transport.has_kernels() { 6 } else { 2 }] {
            rank.renew();
            let (replay, plugin) = Replay::capture(rank, &case);
            let (mut replay, mut plugin) = (Some(replay), Some(plugin));
            for part in order.chars() {
                match part {
                    'g' => replay = None,
                    'c' => plugin = None,
                    _ => rank.forget_world(),
                }
                rank.barrier();
                replay.iter_mut().for_each(|replay| replay.check(rank));
                if let Some(plugin) = &mut plugin {
                    let (_, staged) = rank.prepare(&case);
                    staged.enqueue(plugin, rank.stream()).and(rank.finish()).unwrap();
                    rank.verify(&staged).unwrap();
                    rank.barrier();
                }
            }
        }
    });
}

tests!(rebinding_fails_graphs_but_not_contexts: peer, shm, nccl);
fn rebinding_fails_graphs_but_not_contexts(transport: Transport) {
    let case = Case::sum(3000, &[0, 1]);
    Job::new(transport, 2).run(|rank| {
        let (mut replay, mut plugin) = Replay::capture(rank, &case);
        replay.check(rank);
        let config = rank.next_config();
        rank.world.rebind(config).unwrap();
        rank.barrier();
        let staged = replay.start(rank);
        assert_fails(rank.finish(), &["rebound"]);
        rank.verify_poisoned(&staged).unwrap();
        rank.barrier();

        // Only another rebinding makes the world forget that failure.
        let config = rank.next_config();
        rank.world.rebind(config).unwrap();
        rank.meet(&case.group);
        let (_, staged) = rank.prepare(&case);
        staged.enqueue(&mut plugin, rank.stream()).and(rank.finish()).unwrap();
        rank.verify(&staged).unwrap();
        rank.barrier();
    });
}

tests!(a_program_that_only_replays_sees_a_timeout_in_the_log: peer, shm, nccl);
fn a_program_that_only_replays_sees_a_timeout_in_the_log(transport: Transport) {
    let log = Log::start();
    let phrases = ["rank 0, call 5", "AllReduceRmsNorm", "tag 4321", "for rank 1"];
    let is_logged = || log.count(Level::Error, &phrases) > 0;
    let mut job = Job::new(transport, 2);
    job.settings.timeout = Duration::from_millis(700);
    job.run(|rank| {
        let case = Case { tag: 4321, ..Case::norm(40, 8192, &[0, 1]) };
        let (mut replay, _plugin) = Replay::capture(rank, &case);
        (0..2).for_each(|_| replay.check(rank));
        if rank.rank == 0 {
            let (staged, start) = (replay.start(rank), Instant::now());
            while !is_logged() && start.elapsed() < LIMIT / 5 {
                thread::sleep(Duration::from_millis(10));
            }
            let was_logged = is_logged();
            assert_fails(rank.finish(), &phrases);
            assert!(was_logged, "the timeout was not logged before the world was checked");
            rank.verify_poisoned(&staged).unwrap();
        }
        rank.barrier();
    });
}

tests!(a_replay_after_an_abort_does_not_pass_for_the_awaited_call: peer, shm, nccl);
fn a_replay_after_an_abort_does_not_pass_for_the_awaited_call(transport: Transport) {
    let case = Case::sum(1000, &[0, 1]);
    Job::new(transport, 2).run(|rank| {
        let (mut replay, _plugin) = Replay::capture(rank, &case);
        replay.check(rank);
        if rank.rank == 1 {
            return assert_fails(rank.attempt(&case), &["rank 0 has failed: enough"]);
        }
        thread::sleep(Duration::from_millis(200));
        rank.world.abort(&mdtrt_comm::Error::group_failed("enough"));
        let staged = replay.start(rank);
        assert_fails(rank.finish(), &["enough"]);
        rank.verify_poisoned(&staged).unwrap();
    });
}

// NCCL's aborted kernel goes on sending, so a call that the other rank begins later could end.
tests!(rebinding_during_a_call_fails_the_other_ranks: nccl);
fn rebinding_during_a_call_fails_the_other_ranks(transport: Transport) {
    let case = Case::sum(1000, &[0, 1]);
    Job::new(transport, 2).run(|rank| {
        let (mut replay, _plugin) = Replay::capture(rank, &case);
        replay.check(rank);
        let config = rank.next_config();
        if rank.rank == 0 {
            replay.start(rank);
            thread::sleep(Duration::from_millis(200));
            rank.world.rebind(config).unwrap();
            assert_fails(rank.finish(), &["rebound"]);
        }
        rank.barrier();
        if rank.rank == 1 {
            assert_fails(rank.world.check(), &["rank 0 has failed", "rebound"]);
        }
    });
}
