//! One rank of a job: its world, its tensors, and checking what its calls give.

use std::fmt::Display;
use std::time::Duration;

use mdtrt_comm::*;
use mdtrt_plugins::{Plugin, Tensor, TensorDesc};

use crate::arena::Arena;
use crate::case::Case;
use crate::channels::{self, LIMIT, config_at, join, key};
use crate::job::{Job, Transport};
use crate::numbers::{compare, compare_bits, mix, pick, unpack};
use crate::reference;

/// What a check found wrong.
pub type Verdict<T = ()> = std::result::Result<T, String>;
pub type Outputs = Vec<Vec<u8>>;

/// How many wrong cases a rank prints, and how many failed groups a job survives.
const MOST_SHOWN: usize = 12;
const MOST_BREAKDOWNS: usize = 2;

pub struct Rank {
    pub rank: u32,
    pub job: Job,
    pub world: World,
    pub arena: Arena,
    rendezvous: String,
    worlds: usize,
    /// A group in host memory, to keep the ranks in step. It fails if one of them panics.
    steps: (World, Channel),
    wrong: usize,
    breakdowns: usize,
}

/// A case whose tensors are in the arena.
pub struct Staged {
    pub case: Case,
    pub inputs: Vec<Tensor<'static>>,
    pub outputs: Vec<Tensor<'static>>,
    /// What the inputs were given, which a call must not change.
    pub contents: Vec<(TensorDesc, Vec<u8>)>,
}

// SAFETY: the tensors are only addresses, which any thread may pass to a plugin.
unsafe impl Sync for Staged {}

impl Staged {
    pub fn enqueue(&self, plugin: &mut Plugin, stream: Stream) -> Result<()> {
        plugin.enqueue(&self.inputs, &self.outputs, stream)
    }
}

impl Rank {
    pub fn new(job: &Job, rendezvous: &str, rank: u32) -> Self {
        Self::waiting(job, rendezvous, rank, LIMIT)
    }

    /// Gives the other ranks `connect_timeout` to start.
    pub fn waiting(job: &Job, rendezvous: &str, rank: u32, connect_timeout: Duration) -> Self {
        let arena = Arena::new(job.transport.memory(), rank);
        let config = config_at(&format!("{rendezvous}-steps"), rank, job.size);
        let settings = Settings { connect_timeout, ..channels::settings() };
        let world = World::with_settings(config, settings).unwrap();
        let steps = (world.clone(), join(&world, rank, job.size).unwrap());
        let (job, rendezvous) = (job.clone(), rendezvous.into());
        let mut this =
            Self { rank, job, world, arena, rendezvous, worlds: 0, steps, wrong: 0, breakdowns: 0 };
        this.renew();
        this
    }

    pub fn end(mut self) {
        self.leave();
        assert!(self.wrong == 0, "rank {} got {} cases wrong", self.rank, self.wrong);
    }

    pub fn transport(&self) -> Transport {
        self.job.transport
    }

    pub fn everyone(&self) -> Vec<u32> {
        (0..self.job.size).collect()
    }

    pub fn stream(&self) -> Stream {
        self.arena.streams[0]
    }

    /// Every rank's `value`.
    pub fn gather(&self, value: u64) -> Vec<u64> {
        let (group, dtype) = (self.everyone(), DataType::Int64);
        let input = channels::Tensor::new(&value.to_le_bytes());
        let output = channels::Tensor::unwritten(8 * group.len());
        let layout = channels::row(Collective::AllGather, dtype, 1, &group);
        channels::run(&self.steps.1, &layout, &input, &output).expect("another rank has stopped");
        unpack(dtype, &output.bytes()).collect()
    }

    pub fn barrier(&self) {
        self.gather(0);
    }

    /// Where the ranks' next world meets.
    pub fn next_config(&mut self) -> WorldConfig {
        self.worlds += 1;
        let config =
            config_at(&format!("{}-{}", self.rendezvous, self.worlds), self.rank, self.job.size);
        WorldConfig { memory: self.transport().memory(), ..config }
    }

    /// Drops the rank's handles on its world.
    pub fn forget_world(&mut self) {
        World::set_current(None);
        self.world = self.steps.0.clone();
    }

    /// Freeing waits for the GPU, so all ranks do it while it is idle.
    fn leave(&mut self) {
        self.arena.wait();
        self.barrier();
        self.forget_world();
        self.barrier();
    }

    /// All ranks move to a new world, with the job's present settings.
    pub fn renew(&mut self) {
        self.leave();
        self.world = World::with_settings(self.next_config(), self.job.settings.clone()).unwrap();
        World::set_current(Some(self.world.clone()));
    }

    /// All ranks call this, each with its own group, while no kernel runs.
    pub fn meet(&self, group: &[u32]) {
        let members = Group::new(group.into()).unwrap().members().into();
        let key = ChannelKey { members, ..key(self.rank, self.job.size) };
        self.world.channel(&key, self.stream()).unwrap();
        assert_eq!(self.world.transport(), Some(self.transport().name()));
        self.barrier();
    }

    /// A context of the case's layer.
    pub fn plugin(&self, case: &Case) -> Plugin {
        case.context(self.job.size)
    }

    /// The arena must be uploaded before the call.
    pub fn stage(&mut self, case: Case, plugin: &Plugin) -> Staged {
        let contents = case.inputs(self.rank);
        self.stage_inputs(case, &contents, plugin)
    }

    /// The same with other inputs than the case's.
    pub fn stage_inputs(
        &mut self,
        case: Case,
        contents: &[(TensorDesc, Vec<u8>)],
        plugin: &Plugin,
    ) -> Staged {
        let (width, mut count) = (case.dtype.bytes(1), u64::from(self.rank) << 8);
        let mut skew = || {
            count += 1;
            let skews = [0, 0, 1, 3, 4, 8, width, 16 - width];
            if case.is_skewed { pick(&skews, mix(case.seed, count)) } else { 0 }
        };
        let mut place = |desc, content| self.arena.place(desc, content, skew());
        let descs: Vec<_> = contents.iter().map(|(desc, _)| *desc).collect();
        let inputs = contents.iter().map(|(desc, bytes)| place(*desc, Some(bytes))).collect();
        let outputs = plugin.describe_outputs(&descs).unwrap();
        let outputs = outputs.into_iter().map(|desc| place(desc, None)).collect();
        Staged { case, inputs, outputs, contents: contents.to_vec() }
    }

    /// Makes `case` the only one in the arena, ready to be enqueued.
    pub fn prepare(&mut self, case: &Case) -> (Plugin, Staged) {
        self.arena.clear();
        let plugin = self.plugin(case);
        let staged = self.stage(case.clone(), &plugin);
        self.arena.upload();
        (plugin, staged)
    }

    /// Waits for the rank's calls and fetches their outputs.
    pub fn finish(&mut self) -> Result<()> {
        self.arena.download();
        self.world.check()
    }

    pub fn outputs(&mut self, staged: &Staged) -> Verdict<Outputs> {
        staged.outputs.iter().map(|output| self.arena.read(output)).collect()
    }

    /// The fetched outputs, if they agree with the reference.
    pub fn verify(&mut self, staged: &Staged) -> Verdict<Outputs> {
        let outputs = self.outputs(staged)?;
        reference::verify(&staged.case, self.transport(), self.rank, &outputs).map(|()| outputs)
    }

    /// Whether the fetched outputs are all NaN or zero.
    pub fn verify_poisoned(&mut self, staged: &Staged) -> Verdict {
        for (output, tensor) in self.outputs(staged)?.iter().zip(&staged.outputs) {
            let dtype = tensor.desc.dtype;
            // An FP8 NaN may have either sign.
            let is_fp8 = dtype == DataType::Fp8;
            let output = &Vec::from_iter(output.iter().map(|it| it | u8::from(is_fp8) << 7));
            let poison = vec![if dtype.is_float() || is_fp8 { 0xff } else { 0 }; output.len()];
            compare("a failed output", dtype, (output, &poison), |got, _| got.is_nan())?;
        }
        Ok(())
    }

    /// Runs one case without the others' help. It must give the right outputs, or fail and give none.
    pub fn attempt(&mut self, case: &Case) -> Result<()> {
        let (mut plugin, staged) = self.prepare(case);
        let status = staged.enqueue(&mut plugin, self.stream()).and(self.finish());
        let verdict = match &status {
            Ok(()) => self.verify(&staged).map(drop),
            Err(error) => self.verify_poisoned(&staged).map_err(|it| format!("{it}; {error}")),
        };
        self.report(case, verdict);
        status
    }

    /// Runs and verifies one case. All ranks call this together; the group has met. A wrong result
    /// is reported and a failed group replaced, so that one bug does not hide the next.
    pub fn check(&mut self, case: &Case) -> Option<Outputs> {
        let (mut plugin, staged) = self.prepare(case);
        let status = staged.enqueue(&mut plugin, self.stream()).and(self.finish());
        let verdict = status.clone().map_err(|error| error.to_string()).and_then(|()| {
            for (input, (desc, bytes)) in staged.inputs.iter().zip(&staged.contents) {
                compare_bits("an input", desc.dtype, (&self.arena.read(input)?, bytes))?;
            }
            self.verify(&staged)
        });
        drop(plugin);
        let outputs = self.report(case, verdict);
        if self.gather(status.is_err().into()).contains(&1) {
            self.breakdowns += 1;
            assert!(self.breakdowns <= MOST_BREAKDOWNS, "too many groups have failed");
            self.renew();
            self.meet(&case.group);
        }
        outputs
    }

    /// Counts a wrong result, which fails the test at its end.
    pub fn report<T>(&mut self, case: impl Display, verdict: Verdict<T>) -> Option<T> {
        let show = |wrong| {
            self.wrong += 1;
            if self.wrong <= MOST_SHOWN {
                let limit = self.job.settings.oneshot_bytes;
                eprintln!("rank {}, oneshot_bytes {limit:?}, {case}: {wrong}", self.rank);
            }
        };
        verdict.map_err(show).ok()
    }
}
