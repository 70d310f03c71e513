//! `mdtrt tune`: times each way to run the fused all-reduce, and prints the settings that suit.

mod choice;

use std::process::ExitCode;

use anyhow::{Context, Result, anyhow, bail, ensure};
use choice::Shots;
use clap::Args;
use log::LevelFilter;
use mdtrt_comm::diagnostics::{self, Link};
use mdtrt_comm::{Collective, DataType, NormKind, Settings, TransportChoice, settings};

use crate::installation::Python;
use crate::measure::{self, Machine, Ranks, Workload, options, room};
use crate::print;

/// The values of `MDTRT_PCIE_WARPS` to try.
const WARPS: [u32; 5] = [32, 64, 128, 192, 256];

/// Measure this machine's GPUs, and print the settings that suit them
#[derive(Args)]
pub struct Tune {
    /// How many ranks the model has [default: one for each GPU, at least 2]
    #[arg(short = 'n', value_name = "N", value_parser = options::ranks(2))]
    ranks: Option<usize>,
    /// The model's hidden size
    #[arg(long, default_value = "8192", value_parser = options::hidden())]
    hidden: usize,
    /// The largest tensor to try; the smallest is one row
    #[arg(short = 'e', long, value_name = "SIZE", default_value = "16M", value_parser = options::bytes)]
    max_bytes: usize,
}

impl Tune {
    pub fn execute(self) -> Result<ExitCode> {
        let base = measure::prepare(LevelFilter::Off, Python::find(false).as_ref())?;
        let machine =
            Machine::gpus(self.ranks).context("there is nothing to tune without a GPU")?;
        let (collective, dtype) = (Collective::SUM, DataType::Bf16);
        let workload = Workload {
            collective,
            norm: Some(NormKind::Rms),
            dtype,
            hidden: self.hidden,
            k: None,
            ranks: machine.ranks(),
        };
        let pieces = workload.doubling(workload.size(self.hidden), self.max_bytes)?;
        room::check(&machine, workload, &pieces)?;
        let timer = Timer { machine: &machine, workload, pieces: &pieces, base };

        let gpus = diagnostics::gpus()?;
        let mut links = gpus[..machine.gpus].iter().flat_map(|gpu| &gpu.links[..machine.gpus]);
        let peer = timer.tune(TransportChoice::Peer, links.any(|&link| link == Link::Pcie));
        let shm = timer.tune(TransportChoice::Shm, true);
        let nccl = match machine.shares_gpus() {
            true => Err(anyhow!("it refuses ranks that share a GPU")),
            false => timer.time(TransportChoice::Nccl, None, None),
        };
        let costs = [
            peer.as_ref().map(|it| choice::least_cost(&it.shots)),
            shm.as_ref().map(|it| choice::least_cost(&it.shots)),
            nccl.as_ref().map(|it| choice::cost(it.iter().copied())),
        ];
        let failures = ["peer", "shm", "NCCL"].iter().zip(&costs).filter_map(|(name, cost)| {
            Some(format!("{name} was not measured: {:#}", cost.err()?).replace('\n', " "))
        });
        let failures = Vec::from_iter(failures);
        let Some(best) = choice::cheapest(costs.map(Result::ok)) else {
            bail!("no transport works. {}", failures.join(". "));
        };

        let ranks = machine.summary();
        print(format_args!("# {collective} of {dtype} in rows of {}, {ranks}", self.hidden))?;
        let own = [peer.ok(), shm.ok()];
        print_table(pieces.iter().map(|&piece| workload.size(piece)), &own, nccl.ok())?;
        failures.iter().try_for_each(|failure| print(format_args!("# {failure}")))?;
        if machine.shares_gpus() {
            print("# Ranks shared a GPU, so these settings say nothing about links between GPUs.")?;
        }
        if let Some(Some(Tuned { pcie_warps, shots })) = own.get(best) {
            let limit = choice::oneshot_bytes(shots);
            print(format_args!("export {}={limit}", settings::ONESHOT_BYTES))?;
            if let Some(warps) = pcie_warps {
                print(format_args!("export {}={warps}", settings::PCIE_WARPS))?;
            }
        }
        // `auto` keeps the fallback for groups that `peer` cannot serve.
        let transport = [TransportChoice::Auto, TransportChoice::Shm, TransportChoice::Nccl][best];
        print(format_args!("export {}={}", settings::TRANSPORT, transport.name()))?;
        Ok(ExitCode::SUCCESS)
    }
}

struct Timer<'a> {
    machine: &'a Machine,
    workload: Workload,
    pieces: &'a [usize],
    base: Settings,
}

/// `peer` or `shm`, with the grid that suits it best.
struct Tuned {
    pcie_warps: Option<u32>,
    shots: Vec<Shots>,
}

impl Timer<'_> {
    fn tune(&self, transport: TransportChoice, crosses_pcie: bool) -> Result<Tuned> {
        let mut costs = Vec::new();
        for warps in WARPS.into_iter().filter(|_| crosses_pcie) {
            costs.push(Some(choice::cost(self.time(transport, None, Some(warps))?)));
        }
        let pcie_warps = choice::cheapest(costs).map(|best| WARPS[best]);
        let one = self.time(transport, Some(u64::MAX), pcie_warps)?;
        let times = one.into_iter().zip(self.time(transport, Some(0), pcie_warps)?);
        let shots = |((one, two), &piece)| Shots { bytes: self.workload.size(piece), one, two };
        Ok(Tuned { pcie_warps, shots: times.zip(self.pieces).map(shots).collect() })
    }

    /// The seconds of each size.
    fn time(
        &self,
        transport: TransportChoice,
        oneshot_bytes: Option<u64>,
        pcie_warps: Option<u32>,
    ) -> Result<Vec<f64>> {
        let settings = Settings { transport, oneshot_bytes, pcie_warps, ..self.base.clone() };
        let mut ranks = Ranks::meet(self.machine, self.workload, settings)?;
        let seconds = |&piece| {
            let measured = ranks.measure(piece)?;
            ensure!(measured.wrong_values == 0, "it gave wrong values; run `mdtrt doctor`");
            Ok(measured.seconds)
        };
        self.pieces.iter().map(seconds).collect()
    }
}

/// As comments, so that a shell can read the whole output.
fn print_table(
    sizes: impl Iterator<Item = usize>,
    own: &[Option<Tuned>; 2],
    nccl: Option<Vec<f64>>,
) -> Result<()> {
    print("# Microseconds a call:")?;
    print(
        "#   size (B)  peer one-shot  peer two-shot   shm one-shot   shm two-shot           nccl",
    )?;
    sizes.enumerate().try_for_each(|(at, size)| {
        let shots = own.iter().map(|tuned| tuned.as_ref().map(|it| it.shots[at]));
        let times = shots.flat_map(|shots| [shots.map(|it| it.one), shots.map(|it| it.two)]);
        let times = times.chain([nccl.as_ref().map(|it| it[at])]);
        let cells = times.map(|time| time.map_or("-".into(), |s| format!("{:.2}", s * 1e6)));
        let row = String::from_iter(cells.map(|cell: String| format!("{cell:>15}")));
        print(format_args!("# {size:>10}{row}"))
    })
}
