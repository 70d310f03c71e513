//! The monitor's verdicts, with the test playing the GPU, the other members and the clock.

use std::mem::offset_of;
use std::sync::atomic::{AtomicU32, Ordering};

use mdtrt_kernels::{FAILED, GuardStatus, REVOKED};

use super::*;
use crate::call::header::Packed;
use crate::{CallId, CallLayout, Collective, DataType, Group, Header};

struct Rig {
    monitor: Monitor,
    page: Arc<Words>,
    layout: CallLayout,
}

impl std::ops::Deref for Rig {
    type Target = Monitor;

    fn deref(&self) -> &Monitor {
        &self.monitor
    }
}

/// Rank 0, in set-up. The group descends, so that its order must be looked up.
fn setting_up(members: u32) -> Rig {
    let page = Arc::new(Words([const { AtomicU32::new(0) }; 1024]));
    let (ranks, settings) = (Vec::from_iter(0..members), &Settings::default());
    let monitor = Monitor::new(ranks, 0, page.clone(), Arc::default(), settings);
    let group = Group::new((0..members).rev().collect()).unwrap();
    monitor.progress.remember(&group);
    Rig { monitor, page, layout: CallLayout::plain(Collective::SUM, DataType::Fp16, &[4], &group) }
}

fn ready(members: u32) -> Rig {
    let rig = setting_up(members);
    rig.end(Ok(())).unwrap();
    rig
}

impl Rig {
    fn words(&self, tag: u32) -> header::Words {
        Packed::new(&self.layout).with(CallId { tag, model: 0 }).0
    }

    fn write(&self, offset: usize, word: u32) {
        self.page.at(offset).store(word, Ordering::Release);
    }

    fn gpu_begins(&self, call: u32, tag: u32) {
        (0..).step_by(4).zip(self.words(tag)).for_each(|(at, word)| self.write(at, word));
        self.write(offset_of!(GuardStatus, call), call);
    }

    fn gpu_ends(&self, call: u32) {
        self.write(offset_of!(GuardStatus, last_ended), call);
    }

    fn wait_in(&self, call: u64, tag: u32) -> Option<Waiting> {
        let (id, ranks) = (CallId { tag, model: 0 }, self.layout.group.ranks().into());
        Some(Waiting::OnGpu(call, Header::new(&self.layout.desc, id, ranks).into()))
    }

    fn health_word(&self) -> u32 {
        self.page.at(offset_of!(GuardStatus, health)).load(Ordering::Acquire)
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
fn a_timeout_names_the_rank_that_is_not_waiting_in_the_call() {
    for (members, late, its_wait) in [(2, 1, None), (12, 7, None), (3, 2, Some(1))] {
        let rig = ready(members);
        assert_eq!(rig.after(1e4), "", "queued calls have not begun to wait");
        rig.gpu_begins(2, 8);
        for other in 1..members as usize {
            let call = if other == late { its_wait } else { Some(2) };
            rig.member_waits(other, call.and_then(|call| rig.wait_in(call, 8)));
        }
        assert_eq!(rig.after(500.0), "");
        let error = rig.after(600.0);
        assert!(
            error.starts_with("rank 0, call 2, AllReduce") && error.contains("tag 8"),
            "{error}"
        );
        assert!(error.contains(&format!("(group [{}, ", members - 1)), "{error}");
        assert!(error.contains(&format!("waiting for rank {late};")), "{error}");
        assert_eq!(rig.health_word(), FAILED);
    }
}

#[test]
fn no_rank_is_blamed_if_all_have_come() {
    let rig = ready(2);
    rig.gpu_begins(1, 8);
    rig.member_waits(1, rig.wait_in(1, 8));
    assert!(rig.after(600.0).contains("inside NCCL, which every rank has reached"));
}

#[test]
fn only_a_long_wait_is_announced() {
    let rig = ready(2);
    rig.gpu_begins(5, 8);
    assert_eq!((rig.after(0.1), rig.waiting()), (String::new(), None));
    assert_eq!((rig.after(0.4), rig.waiting()), (String::new(), rig.wait_in(5, 8)));
    rig.gpu_ends(5);
    assert_eq!((rig.after(0.4), rig.waiting()), (String::new(), None));
}

#[test]
fn each_replay_waits_afresh() {
    let rig = ready(2);
    for call in 1..4 {
        rig.gpu_begins(call, 7);
        rig.inspect(Instant::now() + Duration::from_secs(3600 * u64::from(call)));
    }
    assert_eq!(rig.health.check(), Ok(()));
}

#[test]
fn a_mismatch_shows_both_sides_whether_nccl_hangs_or_ends() {
    for (fault, seconds) in [(0, 0.4), (FAULT_MISMATCH, 0.0)] {
        let rig = ready(3);
        rig.gpu_begins(4, 7);
        rig.write(offset_of!(GuardStatus, fault), fault);
        rig.member_waits(1, rig.wait_in(3, 9));
        assert_eq!(rig.after(seconds), "", "an earlier call may differ");
        rig.member_waits(2, rig.wait_in(4, 9));
        let error = rig.after(seconds);
        assert!(error.contains("tag 7): rank 2 called") && error.contains("tag 9"), "{error}");
    }
}

#[test]
fn a_mismatch_is_an_error_even_if_no_one_explains_it() {
    let rig = ready(2);
    rig.gpu_begins(1, 7);
    rig.write(offset_of!(GuardStatus, fault), FAULT_MISMATCH);
    assert_eq!(rig.after(0.5), "");
    assert!(rig.after(1.1).contains("another rank made another call"));
}

#[test]
fn a_departure_fails_only_calls_that_need_the_member() {
    let rig = ready(3);
    rig.gpu_begins(1, 7);
    rig.member_left(2, Departure::Vanished);
    assert_eq!(rig.after(0.0), "");
    rig.gpu_ends(1);
    assert_eq!(rig.after(1e4), "");
    let error = rig.queue(rig.words(8), || rig.check_presence()).unwrap_err();
    assert!(error.to_string().contains("tag 8): rank 2 has exited"), "{error}");
}

#[test]
fn a_departure_ends_a_wait_on_the_gpu_on_the_host_and_in_set_up() {
    let leave = |rig: &Rig| {
        rig.member_left(1, Departure::Finished);
        let error = rig.after(1.1);
        assert!(error.contains("rank 1 has left"), "{error}");
        Ok(())
    };
    let on_gpu = ready(3);
    on_gpu.gpu_begins(1, 7);
    leave(&on_gpu).unwrap();
    let on_host = ready(3);
    on_host.queue(on_host.words(7), || leave(&on_host)).unwrap_err();
    leave(&setting_up(3)).unwrap();
}

#[test]
fn a_peers_failure_is_ours_before_it_aborts() {
    let rig = ready(2);
    rig.member_left(1, Departure::Failed("it broke".into()));
    assert_eq!(rig.health.check(), Ok(()), "a call that it has finished may still end");
    assert_eq!(rig.after(0.2), "rank 0, on NCCL: rank 1 has failed: it broke");
    assert_eq!(rig.health_word(), FAILED);
}

#[test]
fn set_up_has_the_connect_timeout() {
    let rig = setting_up(2);
    assert_eq!(rig.after(1000.0), "");
    assert!(rig.after(1800.0).ends_with("MDTRT_CONNECT_TIMEOUT"));
}

#[test]
fn a_replay_after_rebinding_is_reported() {
    let rig = ready(2);
    rig.progress.revoke();
    rig.progress.halt();
    assert_eq!((rig.check_replays(), rig.health_word()), (Ok(()), REVOKED));
    rig.write(offset_of!(GuardStatus, fault), FAULT_REVOKED);
    assert!(rig.check_replays().unwrap_err().to_string().contains("was rebound"));
}
