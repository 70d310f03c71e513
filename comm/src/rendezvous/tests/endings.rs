//! A mesh whose other member stalls, gives up or talks nonsense, and what outlives a mesh.

use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::io::fcntl_dupfd_cloexec;

use super::super::fork::CloseOnFork;
use super::super::worker::Worker;
use super::*;
use crate::host::HostTransport;
use crate::transport::Transport;
use crate::{Buffer, CallLayout, Collective, DataType, Group, Settings, Stream};

/// More than a socket holds by default.
const LONG: usize = 900_000;

/// Rank 0's mesh, rank 1's end of its connection, and a copy of rank 0's, as a child would hold.
fn pair(timeout: Duration, is_local: bool) -> (Mesh, Connection, UnixStream) {
    let (near, far) = UnixStream::pair().unwrap();
    [&near, &far].into_iter().for_each(|end| end.set_nonblocking(true).unwrap());
    let copy = near.try_clone().unwrap();
    let [near, far] = [near, far].map(|end| {
        let mut connection = Connection::new(end.into());
        connection.trust();
        connection
    });
    let mut mesh =
        invited(0, 2, "1", |it| Mesh::unconnected(&BootstrapConfig { timeout, ..*it }, is_local));
    mesh.add(1, near);
    (mesh, far, copy)
}

/// Fails if `work` hangs.
fn promptly<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    let (sender, result) = mpsc::channel();
    thread::spawn(move || sender.send(work()));
    result.recv_timeout(LIMIT).unwrap()
}

#[test]
fn a_step_of_setting_up_times_out_for_good_and_says_so() {
    let (mut mesh, far, _) = pair(Duration::from_millis(10), true);
    let [first, second] = promptly(move || [(); 2].map(|()| mesh.all_gather(&())));
    assert_fails(first, "(MDTRT_CONNECT_TIMEOUT) waiting for rank 1");
    assert_fails(second, "rank 1");
    assert!(matches!(departure(far), Departure::Failed(cause) if cause.contains("timed out")));
}

#[test]
fn a_step_fails_if_a_member_gave_up_after_sending_its_part() {
    let (mut mesh, mut far, _) = pair(LIMIT, true);
    far.send(&Message::Setup, &[]);
    far.send(&Message::Leaving(Departure::Failed("why".into())), &[]);
    far.close();
    assert_fails(mesh.all_gather(&()), "rank 1 has failed: why");
}

#[test]
fn a_members_unknown_message_or_overlong_value_is_refused() {
    let (mut mesh, far, _) = pair(LIMIT, true);
    rustix::io::write(&far, &[1, 0, 0, 0, 0x7f]).unwrap();
    assert_fails(mesh.all_gather(&()), "malformed message");

    let (mut mesh, mut far, _) = pair(LIMIT, true);
    far.send(&Message::Setup, &[1, 2]);
    assert_fails(mesh.all_gather(&1_u8), "out of step");
}

#[test]
fn less_data_than_its_header_gives_is_never_summed() {
    let (mesh, mut far, _) = pair(LIMIT, true);
    let (group, mut tensors) = (Group::new(vec![0, 1]).unwrap(), [[0_f32; 2]; 2]);
    // SAFETY: the tensors are writable host memory, and outlive the call.
    let [x, y] = tensors.each_mut().map(|it| unsafe { Buffer::new(it.as_mut_ptr().cast(), 8) });
    let layout = CallLayout::plain(Collective::SUM, DataType::Fp32, &[2], &group);
    let call = layout.call(&[x, y]);
    far.send(&Message::Data(call.header()), &[0; 4]);
    let transport = HostTransport::new(mesh, Arc::default(), &Settings::default());
    assert_fails(transport.run(&call, Stream::DEFAULT), "rank 1 called something else");
}

#[test]
fn no_descriptor_is_offered_to_another_machine() {
    let (mut mesh, far, _) = pair(LIMIT, false);
    assert_fails(mesh.share_descriptor(far.as_fd()), "cannot cross machines");
}

#[test]
fn leaving_hangs_up_on_a_member_that_is_not_reading() {
    let (mut mesh, far, _copy) = pair(LIMIT, true);
    mesh.send(1, &Message::Setup, &vec![0; LONG]);
    promptly(move || drop(mesh));
    // Whether the goodbye fitted depends on the machine's socket buffers.
    departure(far);
}

#[test]
fn a_member_that_is_a_little_behind_still_hears_goodbye() {
    let is_heard = |_| {
        let (mut mesh, far, _) = pair(LIMIT, true);
        mesh.send(1, &Message::Setup, &vec![0; LONG]);
        thread::spawn(move || drop(mesh));
        thread::sleep(TICK / 10);
        departure(far) == Departure::Finished
    };
    // Leaving waits so briefly that a busy machine may miss it.
    assert!((0..20).any(is_heard));
}

#[test]
fn a_member_that_leaves_between_two_meetings_is_noticed() {
    let (mut earlier, far, _) = pair(LIMIT, false);
    far.close();
    invited(0, 2, "1", |config| {
        let meeting = Bootstrap::new(config, random().unwrap(), "", None).unwrap();
        assert_fails(meeting.hold(Some(&mut earlier)), "rank 1 has exited");
    });
}

/// That is how a failure in a replayed graph reaches the log.
#[test]
fn a_watcher_looks_at_its_observer_while_no_one_leaves() {
    struct Clock(mpsc::Sender<()>);
    impl Observer for Clock {
        fn member_left(&self, _: usize, _: Departure) {}
        fn tick(&self) {
            let _ = self.0.send(());
        }
    }
    let ((mesh, _far, _), (sender, ticks)) = (pair(LIMIT, true), mpsc::channel());
    let _watch = mesh.watch(Arc::new(Clock(sender)), Arc::default()).unwrap();
    ticks.recv_timeout(LIMIT).unwrap();
}

#[test]
fn a_worker_may_drop_its_own_handle() {
    let ((give, handle), (sender, done)) = (mpsc::channel::<Worker>(), mpsc::channel());
    let work = move |_: &OwnedFd| sender.send(handle.recv().map(drop)).unwrap();
    give.send(Worker::spawn("test", work).unwrap()).unwrap();
    done.recv_timeout(LIMIT).unwrap().unwrap();
}

#[test]
fn a_registration_ends_even_if_a_child_holds_its_socket() {
    let ((_directory, endpoint), hosted) = (directory(), Mutex::default());
    let (mut lookup, mut listener) = (Lookup::new(&endpoint, &hosted, "secret", [0; 16], 0), None);
    let start = Instant::now();
    while lookup.trouble().is_some() {
        assert!(start.elapsed() < LIMIT);
        lookup.call(&mut listener).unwrap();
        lookup.advance(&wait(lookup.interest().into_iter(), TICK), listener.as_ref()).unwrap();
    }
    let copy = lookup.interest().unwrap().as_fd().try_clone_to_owned().unwrap();
    drop(lookup);
    assert_eq!(rustix::io::read(copy, &mut [0]), Ok(0));
}

#[test]
fn a_forked_child_keeps_a_file_that_took_a_closed_sockets_number() {
    let (_reader, writer) = pipe().unwrap();
    // A number so high that no other test takes it in between.
    let high = || fcntl_dupfd_cloexec(&writer, 1000).unwrap();
    let number = CloseOnFork::from(high()).as_fd().as_raw_fd();
    let (file, mut command) = (high(), Command::new("true"));
    assert_eq!(file.as_raw_fd(), number);
    // SAFETY: the child makes one system call.
    unsafe { command.pre_exec(move || Ok(rustix::io::write(&file, b"x").map(drop)?)) };
    assert!(command.status().unwrap().success());
}
