//! A group's members running calls, and all that can happen next.
//!
//! A wait is one action, which picks any visible store for each word. That loses nothing: whatever
//! an earlier poll returned is still visible to a later one.

use itertools::Itertools;
use stateright::{Model, Property};

use crate::call::{Call, MOST_MEMBERS, MOST_WARPS, Route};
use crate::link::{Awaited, Flaw, Link, Phases};
use crate::memory::{Mailbox, Origin};

pub const WRONG_VALUE: &str = "every word received was sent for that step";
pub const MISSED_MISMATCH: &str = "members in different calls get no result";
pub const FALSE_ALARM: &str = "every fault has a cause";
pub const DEADLOCK: &str = "no wait needs the timeout to end";

/// Calls are numbered modulo this, so that endless runs have finitely many states. Members are
/// never so far apart, and a word that has been read has no number.
const CALL_NUMBERS: usize = 4;

#[derive(Clone, Default)]
pub struct Scenario {
    pub members: usize,
    /// Each call is any of these.
    pub menu: Vec<Call>,
    /// How many calls, unless there is no end.
    pub calls: Option<usize>,
    /// Whether each member picks from the menu for itself.
    pub mismatches: bool,
    /// Whether a member may leave at any moment.
    pub departures: bool,
    /// Whether any wait may time out.
    pub timeouts: bool,
    pub flaw: Option<Flaw>,
}

#[derive(Clone, Debug, Default, Hash, PartialEq, Eq)]
pub struct State {
    /// How many calls all members have finished.
    past: usize,
    /// What each member chose for each later call.
    calls: Vec<[Option<Call>; MOST_MEMBERS]>,
    members: [Member; MOST_MEMBERS],
    mailboxes: [[Mailbox; MOST_MEMBERS]; MOST_WARPS],
    broken: Option<&'static str>,
}

#[derive(Clone, Copy, Debug, Default, Hash, PartialEq, Eq)]
struct Member {
    /// How many of `State::calls` it has finished.
    call: usize,
    warps: [Warp; MOST_WARPS],
    /// `Counters::health`.
    failed: bool,
    /// Its bit of everyone's `Status::departed`.
    departed: bool,
}

#[derive(Clone, Copy, Debug, Default, Hash, PartialEq, Eq)]
struct Warp {
    phases: Phases,
    /// `None` if it has ended, or sits this call out.
    step: Option<u8>,
    is_waiting: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    Launch(usize, Call),
    Leave(usize),
    /// By a member's warp.
    Run(usize, usize, Move),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Move {
    Send,
    /// With the store that each awaited word is read from.
    Receive(Vec<usize>),
    Fail(Fault),
}

/// As `inspect` in `fault.cuh` finds them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    Mismatch,
    Elsewhere,
    Left(usize),
    Timeout,
}

impl State {
    fn origin(&self, sender: usize, member: usize, warp: usize) -> Origin {
        let Member { call, warps, .. } = self.members[member];
        let call = ((self.past + call) % CALL_NUMBERS) as u8;
        Origin { sender: sender as u8, call, step: warps[warp].step.expect("the warp runs") }
    }

    fn is_mismatched(&self, member: usize) -> bool {
        !self.calls[self.members[member].call].iter().flatten().all_equal()
    }

    fn running_warps(&self, member: usize) -> impl Iterator<Item = usize> {
        let Member { warps, departed, .. } = self.members[member];
        (0..MOST_WARPS).filter(move |&warp| warps[warp].step.is_some() && !departed)
    }

    fn require(&mut self, holds: bool, property: &'static str) {
        self.broken = self.broken.or((!holds).then_some(property));
    }
}

impl Scenario {
    /// With `only_certain`, just what is bound to happen in the end: loads see the newest stores,
    /// and no one leaves or times out unless they must.
    fn possible(&self, state: &State, only_certain: bool) -> Vec<Action> {
        let mut actions = Vec::new();
        for (index, member) in state.members[..self.members].iter().enumerate() {
            if member.departed {
                continue;
            }
            // The host of a failed member tells the others.
            if member.failed || (self.departures && !only_certain) {
                actions.push(Action::Leave(index));
            }
            for warp in state.running_warps(index) {
                let moves = self.moves(state, index, warp, only_certain);
                actions.extend(moves.into_iter().map(|it| Action::Run(index, warp, it)));
            }
            // A failed member's later kernels neither send nor wait, which is as good as none.
            let has_more = self.calls.is_none_or(|calls| state.past + member.call < calls);
            if has_more && !member.failed && state.running_warps(index).next().is_none() {
                let chosen = state.calls.get(member.call).and_then(|c| c.iter().flatten().next());
                let fits = |&call: &&Call| self.mismatches || chosen.is_none_or(|it| it == call);
                actions.extend(self.menu.iter().filter(fits).map(|&it| Action::Launch(index, it)));
            }
        }
        actions
    }

    fn moves(&self, state: &State, member: usize, warp: usize, only_certain: bool) -> Vec<Move> {
        if !state.members[member].warps[warp].is_waiting {
            return vec![Move::Send];
        }
        let mailbox = &state.mailboxes[warp][member];
        let (_, awaited) = self.poll(state, member, warp);
        let loads = |word: &Awaited, only_newest: bool| {
            let visible = || mailbox.visible(word.address);
            let skipped = if only_newest { visible().count() - 1 } else { 0 };
            visible().enumerate().skip(skipped).collect_vec()
        };
        // For each awaited word, the stores that pass for new, and whether each is foreign.
        let new = |word: &Awaited| {
            let new = loads(word, only_certain).into_iter().filter(|&(_, it)| word.is_new(it));
            new.map(|(choice, it)| (choice, word.is_foreign(it))).collect_vec()
        };
        let new = awaited.iter().map(new).collect_vec();

        let usable = new.iter().map(|stores| stores.iter().filter(|it| !it.1).map(|it| it.0));
        let mut moves = usable.multi_cartesian_product().map(Move::Receive).collect_vec();
        let mut fail_if = |wanted: bool, fault| moves.extend(wanted.then_some(Move::Fail(fault)));
        let is_foreign_line_header = |words: &[Vec<(usize, bool)>]| {
            words.iter().all(|it| !it.is_empty()) && words.iter().flatten().any(|it| it.1)
        };
        fail_if(new.chunks(2).any(is_foreign_line_header), Fault::Mismatch);
        fail_if(state.members[member].failed, Fault::Elsewhere);
        fail_if(self.timeouts && !only_certain, Fault::Timeout);
        for other in (0..self.members).filter(|&other| state.members[other].departed) {
            // A poll that follows the news of a departure sees all that the member stored.
            let only_newest = only_certain || self.flaw != Some(Flaw::DepartureCountsAtOnce);
            let is_missing = |word: &Awaited| {
                word.member == other && loads(word, only_newest).iter().any(|it| !word.is_new(it.1))
            };
            let is_noticed = self.flaw != Some(Flaw::DepartureIsIgnored);
            fail_if(is_noticed && awaited.iter().any(is_missing), Fault::Left(other));
        }
        moves
    }

    fn link(&self, state: &State, index: usize, warp: usize) -> Link {
        let Member { call, warps, .. } = state.members[index];
        let call = state.calls[call][index].expect("the member is in a call");
        let route = Route { call, members: self.members, index };
        Link { route, phases: warps[warp].phases, flaw: self.flaw }
    }

    fn poll(&self, state: &State, member: usize, warp: usize) -> (Link, Vec<Awaited>) {
        let mut link = self.link(state, member, warp);
        let step = link.route.step(warp, state.origin(member, member, warp).step.into());
        let awaited = link.poll(step.expect("the warp runs").received);
        (link, awaited)
    }

    fn launch(&self, state: &mut State, index: usize, call: Call) {
        let member = &mut state.members[index];
        if state.calls.len() == member.call {
            state.calls.push(Default::default());
        }
        state.calls[member.call][index] = Some(call);
        for (number, warp) in member.warps.iter_mut().enumerate() {
            warp.step = Route { call, members: self.members, index }.step(number, 0).map(|_| 0);
            if self.flaw == Some(Flaw::PhasesAreNotSaved) {
                warp.phases = Phases::default();
            }
        }
    }

    fn send(&self, state: &mut State, member: usize, warp: usize) {
        let (mut link, origin) =
            (self.link(state, member, warp), state.origin(member, member, warp));
        let step = link.route.step(warp, origin.step.into()).expect("the warp runs");
        link.send(step.sent, origin, &mut state.mailboxes[warp]);
        state.members[member].warps[warp] =
            Warp { phases: link.phases, step: Some(origin.step), is_waiting: true };
    }

    /// Ends a wait with the stores that were read, or with a fault.
    fn receive(&self, state: &mut State, member: usize, warp: usize, end: Result<&[usize], Fault>) {
        let (link, awaited) = self.poll(state, member, warp);
        match end {
            Ok(choices) => {
                state.require(!state.is_mismatched(member), MISSED_MISMATCH);
                for (word, &choice) in awaited.iter().zip(choices) {
                    let origin = state.mailboxes[warp][member].load(word.address, choice).origin;
                    let sent = state.origin(word.member, member, warp);
                    state.require(origin == Some(sent), WRONG_VALUE);
                }
            }
            Err(Fault::Mismatch) => state.require(state.is_mismatched(member), FALSE_ALARM),
            Err(Fault::Left(other)) => {
                let sent = Some(state.origin(other, member, warp));
                let mailbox = &state.mailboxes[warp][member];
                let has_sent = (awaited.iter().filter(|word| word.member == other))
                    .all(|word| mailbox.visible(word.address).any(|it| it.origin == sent));
                state.require(!has_sent, FALSE_ALARM);
            }
            Err(Fault::Elsewhere | Fault::Timeout) => {}
        }
        let next = state.origin(member, member, warp).step + 1;
        let step = link.route.step(warp, next.into()).filter(|_| end.is_ok()).map(|_| next);
        let this = &mut state.members[member];
        this.warps[warp] = Warp { phases: link.phases, step, is_waiting: false };
        this.failed |= end.is_err() && self.flaw != Some(Flaw::FailureIsForgotten);
        if this.warps.iter().all(|warp| warp.step.is_none()) {
            this.call += 1;
            self.forget_finished_call(state);
        }
    }

    /// Makes states that differ only in their past the same.
    fn forget_finished_call(&self, state: &mut State) {
        let members = &mut state.members[..self.members];
        if members.iter().all(|member| member.call > 0) {
            members.iter_mut().for_each(|member| member.call -= 1);
            state.calls.remove(0);
            state.past = (state.past + 1) % self.calls.map_or(CALL_NUMBERS, |_| usize::MAX);
        }
    }

    fn is_deadlocked(&self, state: &State) -> bool {
        (0..self.members).any(|member| state.running_warps(member).next().is_some())
            && self.possible(state, true).is_empty()
    }
}

impl Model for Scenario {
    type State = State;
    type Action = Action;

    fn init_states(&self) -> Vec<State> {
        vec![State::default()]
    }

    fn actions(&self, state: &State, actions: &mut Vec<Action>) {
        actions.extend(self.possible(state, false));
    }

    fn next_state(&self, state: &State, action: Action) -> Option<State> {
        let mut next = state.clone();
        match action {
            Action::Launch(member, call) => self.launch(&mut next, member, call),
            Action::Leave(member) => next.members[member].departed = true,
            Action::Run(member, warp, how) => match how {
                Move::Send => self.send(&mut next, member, warp),
                Move::Receive(choices) => self.receive(&mut next, member, warp, Ok(&choices)),
                Move::Fail(fault) => self.receive(&mut next, member, warp, Err(fault)),
            },
        }
        Some(next)
    }

    fn properties(&self) -> Vec<Property<Self>> {
        vec![
            Property::<Self>::always(WRONG_VALUE, |_, it| it.broken != Some(WRONG_VALUE)),
            Property::<Self>::always(MISSED_MISMATCH, |_, it| it.broken != Some(MISSED_MISMATCH)),
            Property::<Self>::always(FALSE_ALARM, |_, it| it.broken != Some(FALSE_ALARM)),
            Property::<Self>::always(DEADLOCK, |scenario, it| !scenario.is_deadlocked(it)),
        ]
    }
}
