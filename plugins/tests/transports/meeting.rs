//! Who gets into a group, and what the others are told.

use std::io::{self, BufRead, BufReader, ErrorKind::WouldBlock, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Stdio;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use mdtrt_comm::*;

use crate::channels::*;
use crate::numbers::mix;
use crate::process::{as_copy, copy};

/// A job on one machine, and one that meets over TCP.
pub fn all_rendezvous() -> ([String; 2], Directory) {
    let directory = Directory::host("127.0.0.1:0", "secret").unwrap();
    ([unique_name(), directory.address().to_string()], directory)
}

#[test]
fn a_timeout_names_the_missing_ranks_and_is_remembered() {
    let brief = Settings { connect_timeout: Duration::from_millis(100), ..settings() };
    let world = thread_world(brief.clone());
    assert_fails(
        join(&world, 1, 3),
        &["rank 1 is waiting for ranks 0, 2", "MDTRT_CONNECT_TIMEOUT"],
    );
    assert_fails(world.check(), &["ranks 0, 2"]);

    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = silent.local_addr().unwrap().to_string();
    let world = World::with_settings(config_at(&address, 1, 2), brief).unwrap();
    assert_fails(join(&world, 1, 2), &["for rank 0", &format!("no rank answers at {address}")]);
}

#[test]
fn settings_and_sizes_that_differ_are_shown_to_both_sides() {
    let table = [
        (
            Settings { transport: TransportChoice::Nccl, ..settings() },
            2,
            ["TRANSPORT", "auto", "nccl"],
        ),
        (Settings { oneshot_bytes: Some(64), ..settings() }, 2, ["ONESHOT_BYTES", "unset", "64"]),
        (settings(), 3, ["world_size", " 2", " 3"]),
    ];
    for (odd, odd_size, phrases) in table {
        let name = unique_name();
        each_rank(2, |rank| {
            let (settings, size) =
                if rank == 1 { (odd.clone(), odd_size) } else { (settings(), 2) };
            let world = World::with_settings(config_at(&name, rank, size), settings).unwrap();
            assert_fails(join(&world, rank, size), &phrases);
        });
    }
}

#[test]
fn of_two_claims_to_a_rank_one_is_refused() {
    let (all_rendezvous, _directory) = all_rendezvous();
    for rendezvous in all_rendezvous {
        let (sender, refusals) = mpsc::channel();
        thread::scope(|scope| {
            for (sender, world) in [(); 2].map(|()| (sender.clone(), world_at(&rendezvous, 0, 2))) {
                scope.spawn(move || match join(&world, 0, 2) {
                    Ok(channel) => assert_eq!(sum(&channel, 2, 1.0), Ok(3.0)),
                    Err(error) => sender.send(error).unwrap(),
                });
            }
            let refusal = refusals.recv_timeout(LIMIT).unwrap();
            assert_fails::<()>(Err(refusal), &["two processes claim rank 0"]);
            take_part(&world_at(&rendezvous, 1, 2), 1, 2);
        });
    }
}

#[test]
fn a_wrong_secret_is_refused_and_the_job_goes_on() {
    let (all_rendezvous, _directory) = all_rendezvous();
    for rendezvous in all_rendezvous {
        each_rank(2, |rank| {
            if rank == 1 {
                let config =
                    WorldConfig { secret: Some("guess".into()), ..config_at(&rendezvous, 1, 2) };
                let world = World::with_settings(config, settings()).unwrap();
                assert_fails(join(&world, 1, 2), &["another secret", "MDTRT_SECRET"]);
            }
            take_part(&world_at(&rendezvous, rank, 2), rank, 2);
        });
    }
}

#[test]
fn stray_connections_are_dropped_and_do_not_delay_the_job() {
    let ([_, address], _directory) = all_rendezvous();
    let random = (0..5000).map(|index| mix(0, index) as u8).collect();
    let noise = [vec![], vec![9, 0], random, vec![0xff; 64], vec![0; 64]];
    let stray = |bytes: &Vec<u8>| {
        let mut stream = TcpStream::connect(&address).unwrap();
        // The directory may hang up before it has everything.
        let _ = stream.write_all(bytes);
        stream
    };
    let strays: Vec<_> = noise.iter().chain([&noise[0]; 300]).map(stray).collect();
    each_rank(3, |rank| take_part(&world_at(&address, rank, 3), rank, 3));
    for mut stray in strays {
        stray.set_read_timeout(Some(3 * LIMIT)).unwrap();
        assert_ne!(stray.read_to_end(&mut Vec::new()).map_err(|e| e.kind()), Err(WouldBlock));
    }
}

#[test]
fn strays_that_use_up_the_descriptors_do_not_delay_the_job() {
    if as_copy(|_| {
        let ([_, address], _directory) = all_rendezvous();
        println!("hosting at {address}");
        io::stdin().read_line(&mut String::new()).unwrap();
    }) {
        return;
    }
    let mut command = copy(&["sh", "-c", r#"ulimit -n 24 && exec "$@""#, "-"], "host");
    let mut host = command.stdin(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(host.stdout.take().unwrap()).lines().map(|line| line.unwrap());
    let address =
        lines.find_map(|line| Some(line.split_once("hosting at ")?.1.to_owned())).unwrap();
    // Waiting for each to be dropped for its silence would take longer than a meeting may.
    let _strays = [(); 120].map(|()| TcpStream::connect(&address).unwrap());
    each_rank(2, |rank| take_part(&world_at(&address, rank, 2), rank, 2));
    assert!(host.wait().unwrap().success());
}

#[test]
fn a_directory_serves_one_job_after_another() {
    let ([_, address], _directory) = all_rendezvous();
    for _ in 0..2 {
        each_rank(2, |rank| take_part(&world_at(&address, rank, 2), rank, 2));
    }
}

#[test]
fn meetings_of_other_channels_and_groups_wait_side_by_side() {
    let (all_rendezvous, _directory) = all_rendezvous();
    // Rank 0's partner and channel.
    let meetings = [(1, 0), (1, 1), (2, 0)];
    for rendezvous in all_rendezvous {
        let worlds = [0, 1, 2].map(|rank| world_at(&rendezvous, rank, 3));
        let attend = |rank: u32, (partner, channel): (u32, u32)| {
            let key = ChannelKey { members: vec![0, partner], channel, ..key(rank, 3) };
            let met = worlds[rank as usize].channel(&key, Stream::DEFAULT).unwrap();
            assert_eq!(sum_many(&met, key.members, channel as f32, 1), Ok(2.0 * channel as f32));
        };
        thread::scope(|scope| {
            for meeting in meetings {
                scope.spawn(move || attend(0, meeting));
                thread::sleep(Duration::from_millis(20));
            }
            meetings.into_iter().rev().for_each(|meeting| attend(meeting.0, meeting));
        });
    }
}

#[test]
fn a_rank_takes_over_when_the_directory_leaves() {
    // An address that no other test binds, so that the port stays free.
    let directory = Directory::host("127.0.0.77:0", "secret").unwrap();
    let address = directory.address().to_string();
    assert_fails(Directory::host(&address, "secret"), &["cannot listen", &address]);
    thread::scope(|scope| {
        scope.spawn(|| each_rank(2, |rank| take_part(&world_at(&address, rank, 3), rank, 3)));
        thread::sleep(Duration::from_millis(200));
        drop(directory);
        take_part(&world_at(&address, 2, 3), 2, 3);
    });
}

#[test]
fn rebinding_ends_a_meeting() {
    let world = thread_world(settings());
    thread::scope(|scope| {
        let waiter = scope.spawn(|| join(&world, 0, 2));
        while !waiter.is_finished() {
            world.rebind(config(RankSource::Engine)).unwrap();
            thread::sleep(Duration::from_millis(20));
        }
        assert_fails(waiter.join().unwrap(), &["rebound"]);
    });
}

#[test]
fn eight_jobs_at_once_never_meet_each_other() {
    each_rank(8, |job| {
        let name = unique_name();
        each_rank(2, |rank| {
            let channel = join(&world_at(&name, rank, 2), rank, 2).unwrap();
            assert_eq!(sum(&channel, 2, job as f32), Ok(2.0 * job as f32));
        });
    });
}
