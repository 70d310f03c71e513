//! Which transport a group takes, and that the choice changes no result.
//!
//! With a test link, processes on one GPU seem to have one each. Only then do several ranks get the
//! probe, whole grids and the plan for PCIe.

use log::Level;
use mdtrt_comm::DataType::{Bf16, Fp32};
use mdtrt_comm::settings::TestLink;
use mdtrt_comm::{ChannelKey, TransportChoice};

use crate::case::Case;
use crate::channels::{LIMIT, assert_fails, key};
use crate::collectives::{self, ALGORITHMS, sample};
use crate::gemm::Gemm;
use crate::graphs::Replay;
use crate::job::{Job, Transport, tests};
use crate::logs::Log;
use crate::norm;
use crate::numbers::compare_bits;

tests!(the_link_decides_and_the_log_says_why: peer);
fn the_link_decides_and_the_log_says_why(transport: Transport) {
    const ALL: &[u32] = &[0, 1, 2];
    let table: [(_, &[_]); 4] = [
        (TestLink::NvLink, &["the peer transport over NVLink", "reach each other's memory"]),
        (TestLink::None, &["the shm transport", "192 warps", "cannot reach rank 1's memory"]),
        (TestLink::Pcie, &["the fastest", "the plan for PCIe", "us on shm"]),
        (TestLink::Unknown, &["the fastest", "for NVLink", "the plan for PCIe", "us on shm"]),
    ];
    Job::new(transport, 3).in_processes().run(|rank| {
        let log = Log::start_verbose();
        for (link, phrases) in table {
            let before = log.count(Level::Info, phrases);
            rank.job.settings.transport = TransportChoice::Auto;
            rank.job.settings.test_link = Some(link);
            rank.renew();
            rank.world.channel(&key(rank.rank, 3), rank.stream()).unwrap();
            assert_eq!(log.count(Level::Info, phrases), before + 1, "{link:?}");
            let chosen = Transport::named(rank.world.transport().unwrap()) as u64;
            assert_eq!(rank.gather(chosen), [chosen; 3]);

            // The probe's calls do not count, and its deadline does not stay.
            let case = Case::norm(3, 4096, ALL);
            if link == TestLink::None && rank.rank == 1 {
                std::thread::sleep(rank.job.settings.timeout.mul_f32(0.8));
            }
            rank.attempt(&case).unwrap();
            assert_fails(rank.attempt(&Case { tag: 1 + rank.rank, ..case }), &["call 2,"]);
        }
        assert_eq!(log.count(Level::Warn, &[]), 0);

        rank.job.settings.transport = TransportChoice::Peer;
        rank.job.settings.test_link = Some(TestLink::None);
        rank.renew();
        let refusal = rank.world.channel(&key(rank.rank, 3), rank.stream());
        assert_fails(refusal, &["cannot use the peer transport", "cannot reach", "unset"]);
    });
}

tests!(a_group_probes_under_capture_and_while_another_channel_waits: peer);
fn a_group_probes_under_capture_and_while_another_channel_waits(transport: Transport) {
    let case = |channel| Case { channel, ..Case::norm(300, 8192, &[0, 1]) };
    let mut job = Job::new(transport, 2).in_processes();
    job.settings.transport = TransportChoice::Auto;
    job.settings.test_link = Some(TestLink::Unknown);
    job.settings.timeout = LIMIT;
    job.run(|rank| {
        let log = Log::start_verbose();
        let (mut replay, _plugin) = Replay::capture(rank, &case(0));
        // Rank 0's grid waits for rank 1, which first meets it on another channel.
        let early = (rank.rank == 0).then(|| replay.start(rank));
        let second = ChannelKey { channel: 1, ..key(rank.rank, 2) };
        rank.world.channel(&second, rank.arena.streams[1]).unwrap();
        let staged = early.unwrap_or_else(|| replay.start(rank));
        rank.finish().unwrap();
        rank.verify(&staged).unwrap();
        rank.check(&case(1));
        assert_eq!(log.count(Level::Info, &["for NVLink", "for PCIe", "us on shm"]), 2);
    });
}

tests!(ranks_that_seem_to_have_a_gpu_each: peer, shm);
fn ranks_that_seem_to_have_a_gpu_each(transport: Transport) {
    let links: &[_] = match transport {
        Transport::Peer => &[TestLink::NvLink, TestLink::Pcie],
        _ => &[TestLink::None],
    };
    Job::new(transport, 4).in_processes().run(|rank| {
        for &link in links {
            for (group, round) in [[0, 1, 2, 3], [2, 0, 3, 1]].iter().zip(0..) {
                rank.job.settings.test_link = Some(link);
                rank.renew();
                collectives::check_table(rank, group, 20, round);
                norm::check_table(rank, group, 20, round);
                // These fill the grid, and the last follows its GEMM with no arrival barrier.
                rank.check(&Case::sum(3_000_000, group));
                rank.check(&Case::norm(300, 8192, group));
                Gemm::new(true, (Bf16, Fp32), [300, 16, 4096], group).check(rank, true);
            }
        }
    });
}

tests!(the_bits_are_those_of_peer: shm);
fn the_bits_are_those_of_peer(transport: Transport) {
    for size in [2, 3, 4, 8] {
        Job::new(transport, size).run(|rank| {
            let group = rank.everyone();
            let tables = [collectives::table(transport, &group), norm::table(transport, &group)];
            let mut cases = sample(transport, tables.concat(), 4, size.into());
            cases.extend([1, 8, 300].map(|rows| Case::norm(rows, 4096, &group)));
            let mut run = |transport, oneshot_bytes| {
                rank.job = Job::new(transport, size);
                rank.job.settings.oneshot_bytes = oneshot_bytes;
                rank.renew();
                rank.meet(&group);
                Vec::from_iter(cases.iter().map(|case| rank.check(case).unwrap()))
            };
            let on_peer = run(Transport::Peer, None);
            for on_shm in ALGORITHMS.map(|limit| run(transport, limit)) {
                for ((case, got), expected) in cases.iter().zip(on_shm).zip(&on_peer) {
                    for (got, expected) in got.iter().zip(expected) {
                        rank.report(case, compare_bits("an output", case.dtype, (got, expected)));
                    }
                }
            }
        });
    }
}
