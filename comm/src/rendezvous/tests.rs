//! What the public interface cannot show: the mesh's services, and whom a listener admits.

mod endings;

use std::io::{Read, Write, pipe};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Instant;

use rustix::io::{FdFlags, fcntl_getfd};
use rustix::net::SocketAddrAny;
use rustix::process::Uid;

use super::connection::{Connection, wait};
use super::handshake::{Credentials, Handshake, Listener, MAX_PENDING, Progress};
use super::message::Greeting;
use super::*;
use crate::failure::Departure;

const LIMIT: Duration = Duration::from_secs(20);

fn local_rendezvous() -> Rendezvous {
    Rendezvous::local(format!("{:?}", random().unwrap()), None)
}

fn directory() -> (Directory, Endpoint) {
    let directory = Directory::host("127.0.0.1:0", "secret").unwrap();
    let endpoint = Endpoint::parse(&directory.address().to_string()).unwrap();
    (directory, endpoint)
}

fn invited<T>(
    rank: u32,
    size: u32,
    version: &str,
    attend: impl FnOnce(&BootstrapConfig) -> T,
) -> T {
    let members = (0..size).collect();
    let key = &ChannelKey { world_size: size, rank, members, channel: 0, context_index: 0 };
    let (config_checks, health) = (&[("version".into(), version.into())], &Health::default());
    attend(&BootstrapConfig { key, job_members: &[], config_checks, timeout: LIMIT, health })
}

fn attend(rendezvous: &Rendezvous, rank: u32, size: u32, version: &str) -> Result<Mesh> {
    invited(rank, size, version, |config| meet(config, || Ok(rendezvous)))
}

fn open_listener() -> (Listener, SocketAddrAny) {
    let address = socket::local_address(&random().unwrap(), 0).unwrap();
    (Listener::new(socket::listen(&address).unwrap()), address)
}

fn each_rank<T: Send>(size: u32, work: impl Fn(u32) -> T + Sync) -> Vec<T> {
    thread::scope(|scope| {
        let work = &work;
        let threads: Vec<_> = (0..size).map(|rank| scope.spawn(move || work(rank))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

#[track_caller]
fn assert_fails<T>(result: Result<T>, phrase: &str) {
    let error = result.err().expect("an error").to_string();
    assert!(error.contains(phrase), "{error}");
}

/// Reads until the other end has left.
fn departure(mut connection: Connection) -> Departure {
    loop {
        assert!(
            wait([connection.interest()].into_iter(), LIMIT).has(&connection),
            "the connection stays open"
        );
        if let Err(how) = connection.receive() {
            return how;
        }
    }
}

fn is_closed_on_exec(descriptor: impl AsFd) -> bool {
    fcntl_getfd(descriptor).unwrap().contains(FdFlags::CLOEXEC)
}

#[test]
fn members_on_one_machine_share_values_and_descriptors_however_they_met() {
    let (_directory, endpoint) = directory();
    for rendezvous in [local_rendezvous(), Rendezvous::network(endpoint, "secret".into())] {
        each_rank(3, |rank| {
            let mut mesh = attend(&rendezvous, rank, 3, "1").unwrap();
            assert!(mesh.is_local());
            let long = |rank| vec![rank as u8; 500_000];
            assert_eq!(mesh.all_gather(&long(rank)).unwrap(), [0, 1, 2].map(long));

            let (mut reader, writer) = pipe().unwrap();
            let writers = mesh.share_descriptor(writer.as_fd()).unwrap();
            drop(writer);
            assert!(writers.iter().flatten().all(is_closed_on_exec));
            for (index, writer) in writers.into_iter().enumerate() {
                assert_eq!(writer.is_none(), index == mesh.index());
                writer.map(|writer| rustix::io::write(writer, &[index as u8]).unwrap());
            }
            let mut received = Vec::new();
            reader.read_to_end(&mut received).unwrap();
            assert_eq!(received, [rank as u8; 2]);
        });
    }
}

#[test]
fn different_versions_are_shown_to_both_sides() {
    let rendezvous = local_rendezvous();
    for error in
        each_rank(2, |rank| attend(&rendezvous, rank, 2, ["0.1", "0.2"][rank as usize]).err())
    {
        let error = error.unwrap().to_string();
        assert!(["version", "0.1", "0.2"].iter().all(|part| error.contains(part)), "{error}");
    }
}

#[test]
fn a_disagreement_does_not_wait_for_the_remaining_members() {
    let (rendezvous, start) = (local_rendezvous(), Instant::now());
    each_rank(2, |rank| assert_fails(attend(&rendezvous, rank, 3, &rank.to_string()), "version"));
    assert!(start.elapsed() < LIMIT / 2);
}

#[test]
fn a_rank_waits_for_its_earlier_listener_to_close() {
    let id = random().unwrap();
    let earlier = socket::listen(&socket::local_address(&id, 0).unwrap()).unwrap();
    let start = Instant::now();
    thread::spawn(move || {
        thread::sleep(TICK / 2);
        drop(earlier);
    });
    let has_claimed = invited(0, 2, "1", |it| Bootstrap::new(it, id, "", None).is_ok());
    // On a busy machine the listener may outlast the second that it is given.
    assert!(has_claimed || start.elapsed() >= Duration::from_secs(1));
}

#[test]
fn a_watcher_hears_how_each_member_left() {
    struct Recorder(mpsc::Sender<(usize, Departure)>);
    impl Observer for Recorder {
        fn member_left(&self, index: usize, how: Departure) {
            let _ = self.0.send((index, how));
        }
        fn tick(&self) {}
    }
    let rendezvous = local_rendezvous();
    let mut members = each_rank(4, |rank| {
        let ((sender, heard), health) = (mpsc::channel(), Arc::new(Health::default()));
        let mesh = attend(&rendezvous, rank, 4, "1").unwrap();
        (mesh.watch(Arc::new(Recorder(sender)), health.clone()).unwrap(), health, heard)
    });
    let (_watch, _, heard): (Watch, _, _) = members.remove(0);
    members.pop();
    assert_eq!(heard.recv_timeout(LIMIT), Ok((3, Departure::Finished)));
    members[1].1.fail(Error::group_failed("why"));
    assert_eq!(heard.recv_timeout(LIMIT), Ok((2, Departure::Failed("why".into()))));
    members[0].1.retire();
    assert_eq!(heard.recv_timeout(LIMIT), Ok((1, Departure::Finished)));
}

/// A handshake whose other end is in the test's hands.
fn caller() -> (Handshake, UnixStream) {
    let (near, far) = UnixStream::pair().unwrap();
    near.set_nonblocking(true).unwrap();
    (Handshake::call(Connection::new(near.into())).unwrap(), far)
}

fn step(handshake: Handshake, secret: &str) -> Progress {
    let ready = wait([handshake.connection.interest()].into_iter(), LIMIT);
    handshake.advance(&ready, Credentials { secret, introduction: b"hello" })
}

#[test]
fn a_caller_keeps_its_secret_and_does_not_accept_its_own_proof() {
    let secret = "a rather long secret";
    let (handshake, mut far) = caller();
    let mut echo = || {
        let mut bytes = [0; 256];
        let length = far.read(&mut bytes).unwrap();
        assert!(!bytes.windows(secret.len()).any(|window| window == secret.as_bytes()));
        far.write_all(&bytes[..length]).unwrap();
    };
    echo();
    let Progress::Pending(handshake) = step(handshake, secret) else { panic!("no proof was sent") };
    echo();
    assert!(matches!(step(handshake, secret), Progress::Dropped));
}

type Speech = Vec<(Message, Vec<u8>)>;

/// What a caller that has the secret says to a listener's `challenge`.
fn answer(challenge: &Message) -> Speech {
    let (handshake, far) = caller();
    let mut far = Connection::new(far.into());
    far.send(challenge, &[]);
    let _pending = step(handshake, "secret");
    let frames = (0..2).map(|_| far.receive().unwrap().unwrap());
    frames.map(|frame| (frame.message.clone(), frame.payload().into())).collect()
}

fn is_admitted(speak: impl FnOnce(&Message) -> Speech) -> bool {
    let (mut listener, address) = open_listener();
    let mut connection = socket::dial(&address).unwrap().unwrap();
    listener.accept(&wait(listener.interests(), LIMIT)).unwrap();
    for (message, payload) in speak(&connection.receive().unwrap().unwrap().message) {
        connection.send(&message, &payload);
    }
    let (credentials, mut admitted) = (Credentials { secret: "secret", introduction: &[] }, vec![]);
    while listener.interests().count() > 1 {
        admitted = listener.admit(&wait(listener.interests(), LIMIT), credentials);
    }
    !admitted.is_empty()
}

#[test]
fn a_listener_refuses_an_answer_that_is_replayed_altered_or_out_of_turn() {
    let mut overheard = Vec::new();
    assert!(is_admitted(|challenge| {
        overheard = answer(challenge);
        overheard.clone()
    }));
    assert!(!is_admitted(|_| overheard));
    assert!(!is_admitted(|it| answer(it).into_iter().map(|(said, _)| (said, vec![])).collect()));
    assert!(!is_admitted(|it| [vec![(Message::Setup, vec![])], answer(it)].concat()));
}

#[test]
fn a_meeting_ignores_callers_of_another_and_refuses_a_rank_that_calls_twice() {
    let [id, other] = [(); 2].map(|()| random().unwrap());
    let call = |(meeting, rank)| {
        let introduction =
            &message::encode(&Greeting { meeting, rank, config_checks: vec![] }).unwrap();
        let connection = socket::dial(&socket::local_address(&id, 0).unwrap()).unwrap()?;
        let mut progress = Progress::Pending(Handshake::call(connection).unwrap());
        while let Progress::Pending(handshake) = progress {
            let ready = wait([handshake.connection.interest()].into_iter(), LIMIT);
            progress = handshake.advance(&ready, Credentials { secret: "", introduction });
        }
        Some(progress)
    };
    let (outcome, [_, _, admitted, _]) = invited(0, 3, "1", |config| {
        let meeting = Bootstrap::new(config, id, "", None).unwrap();
        thread::scope(|scope| {
            let callers = scope.spawn(|| [(other, 2), (other, 2), (id, 1), (id, 1)].map(call));
            (meeting.hold(None), callers.join().unwrap())
        })
    });
    assert_fails(outcome, "two processes claim rank 1");
    let Some(Progress::Proven(connection, _)) = admitted else { panic!("rank 1 was not admitted") };
    assert!(
        matches!(departure(connection), Departure::Failed(cause) if cause.contains("two processes"))
    );
}

#[test]
fn a_stranger_cannot_announce_a_long_frame() {
    let (handshake, mut far) = caller();
    far.write_all(&(message::MAX_HANDSHAKE_BYTES as u32 + 1).to_le_bytes()).unwrap();
    assert!(matches!(step(handshake, ""), Progress::Dropped));
}

#[test]
fn nor_can_a_member_announce_an_endless_one() {
    let (Handshake { mut connection, .. }, mut far) = caller();
    connection.trust();
    far.write_all(&(message::MAX_FRAME_BYTES as u32 + 1).to_le_bytes()).unwrap();
    assert!(
        matches!(connection.receive(), Err(Departure::Failed(cause)) if cause.contains("malformed"))
    );
}

#[test]
fn a_flood_of_silent_callers_takes_a_bounded_number_of_descriptors() {
    let (mut listener, address) = open_listener();
    let call = |_| {
        let caller = socket::dial(&address).unwrap().unwrap();
        listener.accept(&wait(listener.interests(), LIMIT)).unwrap();
        caller
    };
    let _callers: Vec<_> = (0..MAX_PENDING + 3).map(call).collect();
    assert_eq!(listener.interests().count(), MAX_PENDING + 1, "the callers and the listener");
}

#[test]
fn a_listener_takes_only_part_of_a_flood_before_it_listens_to_its_callers() {
    let (mut listener, address) = open_listener();
    let callers: Vec<_> = (0..MAX_PENDING / 4).map(|_| socket::dial(&address).unwrap()).collect();
    listener.accept(&wait(listener.interests(), LIMIT)).unwrap();
    assert!((2..callers.len()).contains(&listener.interests().count()));
}

/// `posix_spawn` runs no fork handlers.
#[test]
fn no_socket_passes_to_another_program() {
    let (mut listener, address) = open_listener();
    let caller = socket::dial(&address).unwrap().unwrap();
    listener.accept(&wait(listener.interests(), LIMIT)).unwrap();
    assert!(is_closed_on_exec(caller));
    assert_eq!(listener.interests().map(is_closed_on_exec).collect::<Vec<_>>(), [true; 2]);
}

#[test]
fn a_directory_needs_a_secret_and_opens_only_the_interface_named() {
    assert_fails(Directory::host("127.0.0.1:0", ""), "needs a secret");
    assert!(directory().0.address().ip().is_loopback());
}

#[test]
#[ignore = "needs root"]
fn neither_side_talks_to_another_user_needs_root() {
    let (mut listener, address) = open_listener();
    let other_user = Uid::from_raw(geteuid().as_raw() + 1);
    let dial_as_other = || {
        // On Linux this changes the user of the one thread.
        rustix::thread::set_thread_uid(other_user).expect("only root can become another user");
        socket::dial(&address).unwrap().is_some()
    };
    assert_eq!(each_rank(1, |_| dial_as_other()), [false]);
    listener.accept(&wait(listener.interests(), LIMIT)).unwrap();
    assert_eq!(listener.interests().count(), 1, "the listener began a handshake");

    let _own = socket::dial(&address).unwrap().unwrap();
    listener.accept(&wait(listener.interests(), LIMIT)).unwrap();
    assert_eq!(listener.interests().count(), 2);
}

#[test]
#[ignore = "needs root"]
fn two_users_who_share_the_secret_stay_on_tcp_where_no_descriptor_passes_needs_root() {
    let become_user = |user| rustix::thread::set_thread_uid(Uid::from_raw(user));
    assert_eq!(each_rank(2, become_user), [Ok(()); 2], "only root can become another user");
    let (_directory, endpoint) = directory();
    let rendezvous = Rendezvous::network(endpoint, "secret".into());
    each_rank(2, |rank| {
        become_user(rank).unwrap();
        assert!(!attend(&rendezvous, rank, 2, "1").unwrap().is_local());
    });
}
