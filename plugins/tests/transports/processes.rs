//! Launching and meeting with real processes.

use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use mdtrt_comm::*;
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{ForkResult, Uid, fork, setuid};

use crate::channels::*;
use crate::job::note;
use crate::meeting::all_rendezvous;
use crate::process::{Process, as_copy, copy};

fn launched(size: u32) -> (World, u32) {
    let world = World::with_settings(config(RankSource::Launcher), settings()).unwrap();
    let rank = world.rank(size, None).unwrap();
    (world, rank)
}

fn take_part_as_launched(size: u32) {
    let (world, rank) = launched(size);
    take_part(&world, rank, size);
}

#[test]
fn sixty_four_processes_meet() {
    if as_copy(|_| take_part_as_launched(64)) {
        return;
    }
    let (all_rendezvous, _directory) = all_rendezvous();
    for rendezvous in all_rendezvous {
        let start = Instant::now();
        let ranks: Vec<_> = (0..64).map(|rank| Process::rank(&rendezvous, rank, 64)).collect();
        ranks.into_iter().for_each(Process::assert_passes);
        note(format_args!("started, met at {rendezvous} and ended in {:.2?}", start.elapsed()));
        assert!(start.elapsed() < LIMIT);
    }
}

#[test]
fn two_jobs_under_a_launcher_that_names_none_stay_apart() {
    if as_copy(|job| {
        let ((world, rank), job) = (launched(2), job.parse().unwrap());
        assert_eq!(sum(&join(&world, rank, 2).unwrap(), 2, job), Ok(2.0 * job));
    }) {
        return;
    }
    // At first only rank 0 of one job and rank 1 of the other are there. The late ranks run behind a
    // wrapper.
    let jobs = [(0, 1), (1, 0)].map(|(early, late)| {
        let script = format!(
            r#"PMI_RANK={early} "$@" & sleep 0.3
               PMI_RANK={late} sh -c '"$@" && true' - "$@" && wait $!"#
        );
        Process::start(&mut copy(&["PMI_SIZE=2", "sh", "-c", &script, "-"], &early.to_string()))
    });
    jobs.into_iter().for_each(Process::assert_passes);
}

#[test]
fn the_manual_starts_two_ranks_from_a_shell() {
    if as_copy(|_| take_part_as_launched(2)) {
        return;
    }
    let mut blocks = include_str!("../../../docs/launching.md").split("```");
    let example = blocks.find_map(|b| b.strip_prefix("sh\n").filter(|b| b.contains("MDTRT_RANK=")));
    let script = format!("set -e\n{}wait $!", example.unwrap().replace("PROGRAM", r#""$@""#));
    let wrapper = ["setsid", "--wait", "sh", "-c", &script, "-"];
    Process::start(&mut copy(&wrapper, "rank")).assert_passes();
}

#[test]
fn a_member_that_dies_during_the_meeting_is_noticed() {
    if as_copy(|_| take_part_as_launched(3)) {
        return;
    }
    let (all_rendezvous, _directory) = all_rendezvous();
    for rendezvous in all_rendezvous {
        let world = world_at(&rendezvous, 0, 3);
        let waiter = thread::spawn(move || join(&world, 0, 3));
        // Nothing shows when the two have linked, so give each new victim longer.
        let mut life = Duration::from_millis(50);
        while !waiter.is_finished() {
            let victim = Process::rank(&rendezvous, 1, 3);
            thread::sleep(life);
            drop(victim);
            thread::sleep(life);
            life *= 2;
        }
        assert_fails(waiter.join().unwrap(), &["could not meet", "rank 1 has exited"]);
    }
}

#[test]
fn a_forked_child_does_not_close_its_parents_group_or_directory() {
    let forks = |_: &str| {
        let (([_, address], directory), world) = (all_rendezvous(), thread_world(settings()));
        each_rank(2, |rank| take_part(&world, rank, 2));
        // SAFETY: the other threads are idle, so they hold no lock that the child needs.
        let ForkResult::Parent { child } = unsafe { fork() }.unwrap() else {
            drop((world, directory));
            std::process::exit(0);
        };
        assert_eq!(waitpid(child, None), Ok(WaitStatus::Exited(child, 0)));
        each_rank(2, |rank| take_part(&world, rank, 2));
        assert_fails(Directory::host(&address, "secret"), &["cannot listen"]);
    };
    if !as_copy(forks) {
        Process::start(&mut copy(&[], "forks")).assert_passes();
    }
}

#[test]
#[ignore = "needs `unshare`, `ip` and the right to make a network namespace"]
fn two_machines_meet_and_sum_needs_namespaces() {
    let ip = |commands: String| {
        for command in commands.split(", ") {
            assert!(Command::new("ip").args(command.split(' ')).status().unwrap().success());
        }
    };
    let raise = |name, number| {
        ip(format!("link set lo up, addr add 10.0.0.{number}/24 dev {name}, link set {name} up"));
    };
    let ranks = |machine: u32| {
        each_rank(2, |local| {
            let rank = 2 * local + machine;
            let world = world_at("10.0.0.1:5000", rank, 4);
            let channel = join(&world, rank, 4).unwrap();
            assert_eq!(sum_many(&channel, vec![3, 1, 0, 2], rank as f32, 300_000), Ok(6.0));
            if rank != 3 {
                assert_fails(sum(&channel, 4, 1.0), &["call 2", "rank 3 has"]);
            }
        });
    };
    if as_copy(|role| match role.parse::<u32>() {
        Err(_) => {
            let pid = std::process::id().to_string();
            let mut second = Process::start(&mut copy(&["unshare", "--net"], &pid));
            second.wait_for("wired");
            raise("first", 1);
            ranks(0);
            second.assert_passes();
        }
        Ok(first) => {
            ip(format!("link add second type veth peer name first netns {first}"));
            raise("second", 2);
            println!("wired");
            ranks(1);
        }
    }) {
        return;
    }
    let unshare = ["unshare", "--map-root-user", "--net"];
    Process::start(&mut copy(&unshare, "first")).assert_passes();
}

#[test]
#[ignore = "needs root"]
fn a_plain_user_runs_a_job_but_cannot_join_another_users_needs_root() {
    let refused = |rendezvous: &str, rank| {
        let brief = Settings { connect_timeout: Duration::from_secs(1), ..settings() };
        let world = World::with_settings(config_at(rendezvous, rank, 2), brief).unwrap();
        assert_fails(join(&world, rank, 2), &[]);
    };
    if as_copy(|rendezvous| {
        setuid(Uid::from_raw(65534)).unwrap();
        // The other user's job of this name is not in the way.
        each_rank(2, |rank| take_part(&world_at(rendezvous, rank, 2), rank, 2));
        refused(rendezvous, 1);
    }) {
        return;
    }
    assert!(Uid::effective().is_root(), "only root can become another user");
    let rendezvous = unique_name();
    thread::scope(|scope| {
        scope.spawn(|| take_part(&world_at(&rendezvous, 0, 2), 0, 2));
        // It has the name and the secret.
        Process::start(&mut copy(&[], &rendezvous)).assert_passes();
        take_part(&world_at(&rendezvous, 1, 2), 1, 2);
    });
}
