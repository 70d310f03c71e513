//! Processes that are killed at random moments.

use std::collections::VecDeque;
use std::thread;
use std::time::{Duration, Instant};

use mdtrt_comm::settings::TestLink;
use mdtrt_comm::{Error, Result};

use crate::case::Case;
use crate::channels::{LIMIT, assert_fails, each_rank, key, unique_name};
use crate::graphs::Replay;
use crate::job::{Job, Transport, note, tests};
use crate::numbers::{compare, mix};
use crate::process::{Process, die, role};
use crate::rank::Rank;
use crate::reference::expected;
use crate::resources::{alone, assert_no_leak};

/// The calls that all ranks make before a victim leaves.
const LAST_CALL: u64 = 3;
/// The victims that start together on a GPU. Each waits for the deaths before its own.
const AHEAD: u32 = 4;

#[derive(Clone, Copy, PartialEq)]
enum Moment {
    Calling,
    Replaying,
    Meeting,
    Leaving,
}

/// One numbered death, which the victim and the survivors work out alike.
struct Kill {
    job: Job,
    number: usize,
    moment: Moment,
    victim: u32,
}

impl Kill {
    fn new(transport: Transport, number: usize) -> Self {
        use Moment::*;
        let (moments, size) = match transport {
            Transport::Host => ([Calling, Meeting, Leaving, Calling], 3),
            Transport::Peer | Transport::Shm => ([Calling, Meeting, Leaving, Replaying], 3),
            Transport::Nccl => ([Calling, Meeting, Leaving, Replaying], 2),
        };
        let mut job = Job::new(transport, size);
        // Death must be noticed whatever the timeout.
        job.settings.timeout = 2 * LIMIT;
        // These meetings have a probe.
        job.settings.test_link =
            (transport.has_kernels() && number % 8 == 5).then_some(TestLink::Pcie);
        Self { job, number, moment: moments[number % moments.len()], victim: number as u32 % size }
    }

    /// On the victim, starts the clock: it dies at a random time within `span`, if this is `moment`.
    fn arm(&self, rank: &Rank, moment: Moment, span: Duration) {
        if (rank.rank, moment) == (self.victim, self.moment) {
            let delay = span.mul_f64((mix(5, self.number as u64) % 1000) as f64 / 1000.0);
            thread::spawn(move || {
                thread::sleep(delay);
                println!("dying");
                die();
            });
        }
    }

    /// Every rank's part, up to its first error. A victim that leaves has none.
    fn take_part(&self, rank: &mut Rank) -> Result<()> {
        let (group, start) = (rank.everyone(), Instant::now());
        rank.meet(&group);
        if self.moment == Moment::Meeting {
            // A rank that dies before it turns up looks like one that is late.
            let patience = rank.transport().pick([100, 500, 5000]);
            rank.job.settings.connect_timeout = Duration::from_millis(patience);
            let key = key(rank.rank, self.job.size);
            rank.renew();
            let start = Instant::now();
            let rehearsal = rank.world.channel(&key, rank.stream()).map(drop);
            let span = if rehearsal.is_ok() { start.elapsed() } else { Duration::ZERO };
            rank.renew();
            self.arm(rank, Moment::Meeting, span);
            rank.world.channel(&key, rank.stream())?;
        }
        let (meeting, calls) =
            (start.elapsed(), Duration::from_millis(rank.transport().pick([5, 60, 60])));
        if self.moment == Moment::Replaying {
            let (replay, _plugin) = Replay::capture(rank, &Case::norm(4, 4096, &group));
            self.arm(rank, Moment::Replaying, calls);
            loop {
                (0..4).for_each(|_| replay.graph.launch());
                rank.finish()?;
            }
        }
        self.arm(rank, Moment::Calling, calls);
        for (seed, length) in (0..).zip([1, 576, 40_000].into_iter().cycle()) {
            if (self.moment, rank.rank, seed) == (Moment::Leaving, self.victim, LAST_CALL) {
                self.arm(rank, Moment::Leaving, meeting / 20);
                break;
            }
            call(rank, &Case { seed, ..Case::sum(length, &group) })?;
        }
        Ok(())
    }

    fn be_victim(&self, rendezvous: &str) -> ! {
        let mut rank = Rank::waiting(&self.job, rendezvous, self.victim, AHEAD * LIMIT);
        let _ = self.take_part(&mut rank);
        rank.forget_world();
        thread::sleep(LIMIT);
        panic!("the victim has survived");
    }

    /// How long the survivors took to notice.
    fn survive(&self, rendezvous: &str, mut victim: Process) -> Duration {
        let survivor = |index| {
            let mut rank =
                Rank::new(&self.job, rendezvous, index + u32::from(index >= self.victim));
            let end = (self.take_part(&mut rank).unwrap_err(), Instant::now());
            rank.forget_world();
            end
        };
        let (death, ends) = thread::scope(|scope| {
            let survivors = scope.spawn(|| each_rank(self.job.size - 1, survivor));
            victim.wait_for("dying");
            (Instant::now(), survivors.join().unwrap())
        });
        let missing = format!("rank {} has", self.victim);
        let delay = |(error, when): (Error, Instant)| {
            match self.moment {
                Moment::Meeting => {}
                Moment::Leaving => {
                    assert_fails::<()>(Err(error), &[&format!("call {}", LAST_CALL + 1), &missing])
                }
                _ => assert_fails::<()>(Err(error), &[&format!("{missing} exited")]),
            }
            when.saturating_duration_since(death)
        };
        ends.into_iter().map(delay).max().unwrap()
    }
}

/// A call that is cut short may have finished some elements. None may be wrong.
fn call(rank: &mut Rank, case: &Case) -> Result<()> {
    let (mut plugin, staged) = rank.prepare(case);
    let status = staged.enqueue(&mut plugin, rank.stream()).and(rank.finish());
    let is_undefined = status.is_err() && rank.transport() == Transport::Nccl;
    let (got, expected) = (rank.outputs(&staged).unwrap(), expected(case, rank.rank));
    let is_excused = |got: f32, _| is_undefined || (status.is_err() && got.is_nan());
    compare("y", case.dtype, (&got[0], &expected), is_excused).unwrap();
    status
}

tests!(no_hang_no_wrong_sum_and_no_leftover: host, peer, shm, nccl);
fn no_hang_no_wrong_sum_and_no_leftover(transport: Transport) {
    if let ["victim", number, rendezvous] =
        role().unwrap_or_default().split(' ').collect::<Vec<_>>()[..]
    {
        Kill::new(transport, number.parse().unwrap()).be_victim(rendezvous);
    }
    let count = transport.pick([200, 20, 4]);
    let start = |number| {
        let (kill, rendezvous) = (Kill::new(transport, number), unique_name());
        // The survivor is the host `rank-0` to NCCL.
        (Job::start(&format!("victim {number} {rendezvous}"), 1), kill, rendezvous)
    };
    alone(|| {
        let (mut waiting, mut slowest) = (VecDeque::new(), Duration::ZERO);
        let cycle = |number: usize| {
            // A process takes a while to open the GPU, so victims start early. None is waiting
            // when resources are counted.
            let end = if number < count / 10 { count / 10 } else { count };
            let ahead = if transport == Transport::Host { 1 } else { AHEAD as usize };
            waiting.extend((number + waiting.len()..end.min(number + ahead)).map(start));
            let (victim, kill, rendezvous) = waiting.pop_front().unwrap();
            slowest = slowest.max(kill.survive(&rendezvous, victim));
        };
        match transport {
            Transport::Nccl => (0..count).for_each(cycle),
            _ => assert_no_leak(transport, count, cycle),
        }
        note(format_args!("each of {count} deaths was noticed within {slowest:.2?}"));
        assert!(slowest < LIMIT);
    });
}
