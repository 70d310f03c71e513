//! Runs a plugin on ranks that are threads of this process, times it and checks its results.
//!
//! While a kernel waits for a rank on the same GPU, no thread may allocate or free there. So all
//! ranks finish each phase before any begins the next.

mod device;
pub mod options;
pub mod room;
mod workload;

use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use device::{Device, Graph, Memory};
use log::{Level, LevelFilter, Log, Metadata, Record};
use mdtrt_comm::{Channel, ChannelKey, MemoryKind, RankSource, Settings, World, WorldConfig};
use mdtrt_comm::{diagnostics, settings};
use mdtrt_plugins::{Plugin, Tensor, TensorDesc};
pub use workload::{Kind, MOST_RANKS, Workload};

use crate::installation::Python;

/// No rank here is ever busy elsewhere, so a long wait is a fault.
const LONGEST_TIMEOUT: Duration = Duration::from_secs(60);

/// Call this first, before any thread starts. Messages up to `level` go to standard error.
/// NCCL and cuBLASLt are then found as `python` would find them.
pub fn prepare(level: LevelFilter, python: Option<&Python>) -> Result<Settings> {
    const QUEUES: &str = "CUDA_DEVICE_MAX_CONNECTIONS";
    if std::env::var_os(QUEUES).is_none() {
        // SAFETY: there is no other thread yet. Ranks that shared a queue could block each other.
        unsafe { std::env::set_var(QUEUES, "32") };
    }
    diagnostics::search_beside(python.map(|it| it.paths.clone()).unwrap_or_default());
    let _ = log::set_logger(&Logger);
    log::set_max_level(settings::log_level()?.unwrap_or(level));
    let settings = Settings::from_env()?;
    let [timeout, connect_timeout] =
        [settings.timeout, settings.connect_timeout].map(|limit| limit.min(LONGEST_TIMEOUT));
    Ok(Settings { timeout, connect_timeout, ..settings })
}

struct Logger;

impl Log for Logger {
    fn enabled(&self, _: &Metadata) -> bool {
        true
    }

    /// Every rank says the same about its group, so rank 0 speaks for all.
    fn log(&self, record: &Record) {
        let text = record.args().to_string();
        let is_echo = text.starts_with("rank ") && !text.starts_with("rank 0:");
        if record.level() == Level::Error || !is_echo {
            crate::report(text);
        }
    }

    fn flush(&self) {}
}

/// Where the ranks run.
pub struct Machine {
    devices: Vec<Device>,
    /// The GPUs that they take in turn. 0 on the host.
    pub gpus: usize,
}

impl Machine {
    pub fn host(ranks: usize) -> Self {
        Self { devices: (0..ranks).map(|_| Device::Host).collect(), gpus: 0 }
    }

    /// By default a rank for each GPU, or two on a lone one.
    pub fn gpus(ranks: Option<usize>) -> Result<Self> {
        let visible = diagnostics::gpus()?.len();
        anyhow::ensure!(visible > 0, "no GPU is visible; check CUDA_VISIBLE_DEVICES");
        let ranks = ranks.unwrap_or(visible.clamp(2, MOST_RANKS as usize));
        let devices = (0..ranks).map(|rank| Device::gpu(rank % visible)).collect::<Result<_>>()?;
        Ok(Self { devices, gpus: visible.min(ranks) })
    }

    pub fn ranks(&self) -> usize {
        self.devices.len()
    }

    pub fn shares_gpus(&self) -> bool {
        (1..self.ranks()).contains(&self.gpus)
    }

    /// Such as "4 ranks on 2 GPUs".
    pub fn summary(&self) -> String {
        let place = match self.gpus {
            0 => "in host memory".into(),
            1 => "on 1 GPU".into(),
            gpus => format!("on {gpus} GPUs"),
        };
        format!("{} rank{} {place}", self.ranks(), if self.ranks() == 1 { "" } else { "s" })
    }
}

/// Ranks that have met.
pub struct Ranks<'a> {
    ranks: Vec<Rank<'a>>,
    workload: Workload,
    world: World,
}

struct Rank<'a> {
    number: usize,
    device: &'a Device,
    plugin: Plugin,
    channel: Channel,
}

/// One rank's tensors for one size.
struct Measured {
    graph: Option<Graph>,
    inputs: Vec<(TensorDesc, Memory)>,
    outputs: Vec<(TensorDesc, Memory)>,
}

pub struct Measurement {
    /// The bytes of the larger tensor.
    pub size: usize,
    /// For one call, on the slowest rank.
    pub seconds: f64,
    pub algorithm: &'static str,
    /// Over all ranks.
    pub wrong_values: usize,
}

impl<'a> Ranks<'a> {
    pub fn meet(machine: &'a Machine, workload: Workload, settings: Settings) -> Result<Self> {
        let memory = if machine.gpus == 0 { MemoryKind::Host } else { MemoryKind::Gpu };
        let config = WorldConfig { memory, ranks: RankSource::Engine, ..WorldConfig::default() };
        let world = World::with_settings(config, settings)?;
        let ranks = in_parallel(machine.devices.iter().enumerate(), |(number, device)| {
            World::set_current(Some(world.clone()));
            let plugin = workload.plugin(number);
            World::set_current(None);
            let (world_size, rank) = (machine.ranks() as u32, number as u32);
            let members = (0..world_size).collect();
            let key = ChannelKey { world_size, rank, members, channel: 0, context_index: 0 };
            let plugin = plugin?;
            Ok(Rank { number, device, plugin, channel: world.channel(&key, device.stream())? })
        })?;
        Ok(Self { ranks, workload, world })
    }

    pub fn transport(&self) -> &'static str {
        self.world.transport().expect("the ranks have met")
    }

    /// Times calls whose pieces have this many elements.
    pub fn measure(&mut self, piece: usize) -> Result<Measurement> {
        let (workload, size) = (self.workload, self.workload.size(piece));
        // Enough calls to hide the cost of launching a graph, unless each is long.
        let calls = match self.world.memory() {
            MemoryKind::Gpu => ((256 << 20) / size).clamp(1, 50),
            MemoryKind::Host => 1,
        };
        let mut runs = in_parallel(&mut self.ranks, |rank| {
            let mut run = rank.allocate(workload, piece)?;
            let Measured { graph, inputs, outputs } = &mut run;
            *graph = rank.device.capture(|| rank.enqueue(inputs, outputs, calls))?;
            Ok(run)
        })?;
        let times = in_parallel(self.ranks.iter_mut().zip(&mut runs), |(rank, run)| {
            let Measured { graph, inputs, outputs } = run;
            rank.device.time(graph.as_ref(), || rank.enqueue(inputs, outputs, calls))
        })?;
        self.world.check()?;
        let wrong = in_parallel(self.ranks.iter_mut().zip(runs), |(rank, run)| {
            let outputs = run.outputs.into_iter().map(|(_, memory)| memory.download());
            Ok(workload.wrong_values(rank.number, piece, &outputs.collect::<Result<Vec<_>>>()?))
        })?;
        Ok(Measurement {
            size,
            seconds: times.into_iter().fold(0.0, f64::max) / calls as f64,
            algorithm: self.ranks[0].algorithm(),
            wrong_values: wrong.into_iter().sum(),
        })
    }
}

impl Rank<'_> {
    /// That of the last call.
    fn algorithm(&self) -> &'static str {
        self.channel.algorithm(self.plugin.layout().expect("a plugin that has run"))
    }

    /// Outputs start as NaN, so that a value which is never written counts as wrong.
    fn allocate(&self, workload: Workload, piece: usize) -> Result<Measured> {
        let upload = |(desc, data)| Ok((desc, self.device.upload(data)?));
        let inputs = workload.inputs(self.number, piece)?;
        let descs: Vec<_> = inputs.iter().map(|(desc, _)| *desc).collect();
        let outputs = self.plugin.describe_outputs(&descs)?.into_iter();
        let outputs = outputs.map(|desc| upload((desc, vec![0xff; desc.bytes()?])));
        Ok(Measured {
            graph: None,
            outputs: outputs.collect::<Result<_>>()?,
            inputs: inputs.into_iter().map(upload).collect::<Result<_>>()?,
        })
    }

    fn enqueue(
        &mut self,
        inputs: &mut [(TensorDesc, Memory)],
        outputs: &mut [(TensorDesc, Memory)],
        calls: usize,
    ) -> Result<()> {
        fn tensors(all: &mut [(TensorDesc, Memory)]) -> Vec<Tensor<'_>> {
            all.iter_mut().map(|(desc, at)| Tensor { desc: *desc, data: at.buffer() }).collect()
        }
        let (inputs, outputs, stream) = (tensors(inputs), tensors(outputs), self.device.stream());
        Ok((0..calls).try_for_each(|_| self.plugin.enqueue(&inputs, &outputs, stream))?)
    }
}

/// Runs `work` on a thread for each item, and waits for all of them.
fn in_parallel<Item: Send, T: Send>(
    items: impl IntoIterator<Item = Item>,
    work: impl Fn(Item) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    std::thread::scope(|scope| {
        let start = |item| std::thread::Builder::new().spawn_scoped(scope, || work(item));
        let threads: Result<Vec<_>, _> = items.into_iter().map(start).collect();
        let results = threads.context("cannot start a rank's thread")?.into_iter().map(|thread| {
            thread.join().unwrap_or_else(|_| Err(anyhow!("a rank's thread panicked")))
        });
        // Dropping one rank's result must wait until the others have left this phase.
        results.collect::<Vec<_>>().into_iter().collect()
    })
}
