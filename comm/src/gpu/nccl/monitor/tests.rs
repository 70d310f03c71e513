//! The monitor's verdicts, with the test playing the GPU and the clock.

use super::*;
use crate::{Buffer, Collective, DataType, Group};

fn monitor(members: u32) -> Monitor {
    let page = Arc::new(Words([const { AtomicU32::new(0) }; 1024]));
    Monitor::new((0..members).collect(), 0, page, Arc::default(), &Settings::default())
}

fn ready(members: u32) -> Monitor {
    let monitor = monitor(members);
    monitor.end(Ok(())).unwrap();
    monitor
}

impl Monitor {
    /// Queues a call with this tag, running `meanwhile` as NCCL's part, and returns its ticket.
    fn call(&self, tag: u32, is_captured: bool, meanwhile: impl FnOnce()) -> Result<u32> {
        let group = &Group::new(self.members.clone()).unwrap();
        // SAFETY: an empty buffer may be null.
        let input = unsafe { Buffer::new(std::ptr::null(), 0) };
        let call = Call {
            tag,
            ..Call::plain(Collective::AllGather, DataType::Fp16, group, [0, 1], input, input)
        };
        let mut given = 0;
        self.queue(&call, is_captured, |ticket| {
            given = ticket;
            meanwhile();
            Ok(())
        })?;
        Ok(given)
    }

    fn gpu_writes(&self, word: u32) {
        self.page.0[0].store(word, Ordering::Release);
    }

    /// The group's error, or nothing, after two looks that are `seconds` apart.
    fn after(&self, seconds: f64) -> String {
        let start = Instant::now();
        self.inspect(start);
        self.inspect(start + Duration::from_secs_f64(seconds));
        self.health.check().err().map(|error| error.to_string()).unwrap_or_default()
    }
}

#[test]
fn a_stalled_call_times_out_by_name() {
    for (members, cause) in [(2, "waiting for rank 1"), (3, "waiting for another rank")] {
        let monitor = ready(members);
        let tickets = [7, 8, 9].map(|tag| monitor.call(tag, false, || ()).unwrap());
        assert_eq!(monitor.after(1e4), "", "queued calls have not begun to wait");
        monitor.gpu_writes(tickets[1]);
        assert_eq!(monitor.after(500.0), "");
        let error = monitor.after(600.0);
        assert!(
            error.starts_with("rank 0, call 2, AllGather") && error.contains("tag 8"),
            "{error}"
        );
        assert!(error.contains(cause) && error.ends_with("MDTRT_TIMEOUT"), "{error}");
    }
}

#[test]
fn a_replayed_call_waits_afresh_and_is_remembered() {
    let monitor = ready(2);
    let ticket = monitor.call(7, true, || ()).unwrap();
    (0..10_000).for_each(|_| drop(monitor.call(8, false, || ())));
    for hour in 0..3 {
        monitor.gpu_writes(ticket);
        monitor.inspect(Instant::now() + Duration::from_secs(3600 * hour));
    }
    monitor.gpu_writes(ticket);
    assert_eq!(monitor.after(1.0), "");
    let error = monitor.after(600.0);
    assert!(error.contains("tag 7") && error.contains("in a graph"), "{error}");
}

#[test]
fn a_departure_fails_only_calls_that_need_the_member() {
    let monitor = ready(3);
    monitor.gpu_writes(monitor.call(7, false, || ()).unwrap());
    monitor.member_left(2, Departure::Vanished);
    assert_eq!(monitor.after(0.0), "");
    monitor.gpu_writes(0);
    assert_eq!(monitor.after(1e4), "");
    let error = monitor.call(8, false, || panic!("NCCL must not be called")).unwrap_err();
    assert!(error.to_string().contains("tag 8): rank 2 has exited"), "{error}");
}

#[test]
fn a_departure_ends_a_wait_on_the_gpu_on_the_host_and_in_set_up() {
    let leave = |monitor: &Monitor| {
        monitor.member_left(1, Departure::Finished);
        let error = monitor.after(1.1);
        assert!(error.contains("rank 1 has left"), "{error}");
    };
    let on_gpu = ready(3);
    on_gpu.gpu_writes(on_gpu.call(7, false, || ()).unwrap());
    leave(&on_gpu);
    let on_host = ready(3);
    on_host.call(7, true, || leave(&on_host)).unwrap_err();
    leave(&monitor(3));
}

#[test]
fn a_peers_failure_is_ours_before_it_aborts() {
    let monitor = ready(2);
    monitor.member_left(1, Departure::Failed("it broke".into()));
    assert_eq!(monitor.health.check(), Ok(()), "a call that it has finished may still end");
    assert_eq!(monitor.after(0.2), "rank 0, on NCCL: rank 1 has failed: it broke");
}

#[test]
fn set_up_has_the_connect_timeout() {
    let monitor = monitor(2);
    assert_eq!(monitor.after(1000.0), "");
    assert!(monitor.after(1800.0).ends_with("MDTRT_CONNECT_TIMEOUT"));
}

#[test]
fn a_replay_after_rebinding_is_reported() {
    let monitor = ready(2);
    monitor.revoke();
    monitor.tick();
    assert_eq!(monitor.check_replays(), Ok(()));
    monitor.gpu_writes(0);
    assert!(monitor.check_replays().unwrap_err().to_string().contains("was rebound"));
}
