//! Whether a measurement fits in memory.
//!
//! Linux grants more memory than it has and kills the process that uses it, so an allocation's
//! success proves nothing. The sizes are added up beforehand.

use std::fs;
use std::path::Path;

use anyhow::{Result, bail};

use super::{Machine, Workload};

/// For each version of control groups: the controller's name, where it is mounted, the files of the
/// limit and the usage, and the statistic of the cache that the kernel would drop first.
const CONTROL_GROUPS: [[&str; 5]; 2] = [
    ["", "sys/fs/cgroup", "memory.max", "memory.current", "inactive_file"],
    [
        "memory",
        "sys/fs/cgroup/memory",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        "total_inactive_file",
    ],
];

/// Fails unless every one of `pieces`, which ascend, fits on the GPUs and on the host.
pub fn check(machine: &Machine, workload: Workload, pieces: &[usize]) -> Result<()> {
    for (gpu, device) in machine.devices.iter().enumerate().take(machine.gpus) {
        let ranks = (machine.ranks() - gpu).div_ceil(machine.gpus) as u128;
        let need = |piece| ranks * Needs::of(workload, piece).on_gpu();
        fit(&format!("GPU {gpu}"), device.free_bytes()?, workload, pieces, need)?;
    }
    let need = |piece| {
        let needs = Needs::of(workload, piece);
        machine.ranks() as u128 * if machine.gpus == 0 { needs.on_host() } else { needs.staged() }
    };
    fit("the host", free_on_host(Path::new("/")), workload, pieces, need)
}

fn fit(
    place: &str,
    free: Option<u64>,
    workload: Workload,
    pieces: &[usize],
    need: impl Fn(usize) -> u128,
) -> Result<()> {
    let Some(free) = free.map(u128::from) else { return Ok(()) };
    // A twentieth is left for all else.
    let (fitting, rest) =
        pieces.split_at(pieces.partition_point(|&it| need(it) <= free - free / 20));
    let Some(&largest) = rest.last() else { return Ok(()) };
    let remedy = match fitting.last() {
        Some(&piece) => format!("the largest size that fits is {}", workload.size(piece)),
        None => "no size fits, so try smaller sizes, rows or K, or fewer ranks".into(),
    };
    bail!(
        "a size of {} bytes needs {} MiB of memory on {place}, which has {} MiB free; {remedy}",
        workload.size(largest),
        need(largest) >> 20,
        free >> 20
    );
}

/// One rank's bytes.
struct Needs {
    inputs: u128,
    outputs: u128,
    /// A GEMM's result, which the collective then reads.
    gemm_result: u128,
    /// On the CPU, a GEMM works on copies in fp32.
    gemm_copies: u128,
    /// A norm's vectors, and the rows that its reference works on.
    rows: u128,
}

impl Needs {
    fn of(workload: Workload, piece: usize) -> Self {
        let Workload { collective, norm, dtype, hidden, k, ranks } = workload;
        let [width, ranks, piece, hidden, k] =
            [dtype.bytes(1), ranks, piece, hidden, k.unwrap_or(0)].map(|it| it as u128);
        let tensor = |is_full: bool| if is_full { piece * ranks } else { piece };
        let (has_gemm, factors) = (u128::from(k > 0), (piece / hidden + hidden) * k);
        let x = if k > 0 { factors } else { tensor(collective.splits_input()) };
        let residual = if norm.is_some() { piece } else { 0 };
        Self {
            inputs: width * (x + residual),
            outputs: width * (tensor(collective.joins_output()) + residual),
            gemm_result: has_gemm * width * piece,
            gemm_copies: has_gemm * 4 * (factors + piece),
            rows: if workload.has_rows() { 32 * hidden.max(k) } else { 0 },
        }
    }

    fn on_gpu(&self) -> u128 {
        self.inputs + self.outputs + self.gemm_result
    }

    fn on_host(&self) -> u128 {
        self.on_gpu() + self.gemm_copies + self.rows
    }

    /// On the host, on the way to a GPU and back.
    fn staged(&self) -> u128 {
        self.inputs + self.outputs + self.rows
    }
}

/// The least of what the machine has left and what each control group around this process has.
fn free_on_host(root: &Path) -> Option<u64> {
    let read = |file: &Path| fs::read_to_string(root.join(file)).unwrap_or_default();
    let number = |file: &Path, label: &str| {
        let text = read(file);
        let rest = text.lines().find_map(|line| line.strip_prefix(label))?;
        rest.split_whitespace().next()?.parse::<u64>().ok()
    };
    let mut free =
        Vec::from_iter(number("proc/meminfo".as_ref(), "MemAvailable:").map(|k| k << 10));
    for line in read("proc/self/cgroup".as_ref()).lines() {
        let [_, controllers, own] = line.splitn(3, ':').collect::<Vec<_>>()[..] else { continue };
        let is_listed = |version: &[&str; 5]| controllers.split(',').any(|it| it == version[0]);
        let Some([_, mount, limit, usage, cache]) = CONTROL_GROUPS.into_iter().find(is_listed)
        else {
            continue;
        };
        free.extend(Path::new(own.trim_start_matches('/')).ancestors().filter_map(|group| {
            let number = |file, label| number(&Path::new(mount).join(group).join(file), label);
            let used = number(usage, "")?.saturating_sub(number("memory.stat", cache).unwrap_or(0));
            Some(number(limit, "")?.saturating_sub(used))
        }));
    }
    free.into_iter().min()
}

#[cfg(test)]
mod tests {
    use mdtrt_comm::DataType;

    use super::super::workload::{Kind, plugins};
    use super::*;

    #[test]
    fn the_tightest_control_group_counts() {
        let root = tempfile::tempdir().unwrap();
        let write = |file: &str, text: &str| {
            fs::create_dir_all(root.path().join(file).parent().unwrap()).unwrap();
            fs::write(root.path().join(file), text).unwrap();
            free_on_host(root.path())
        };
        assert_eq!(write("proc/self/cgroup", "4:cpu,memory:/docker/1\n0::/job/step\n"), None);
        assert_eq!(write("proc/meminfo", "MemTotal: 9 kB\nMemAvailable:   8 kB\n"), Some(8192));
        write("sys/fs/cgroup/job/step/memory.current", "1000\n");
        assert_eq!(write("sys/fs/cgroup/job/step/memory.max", "max\n"), Some(8192));
        write("sys/fs/cgroup/job/memory.current", "3000\n");
        assert_eq!(write("sys/fs/cgroup/job/memory.max", "5000\n"), Some(2000));
        assert_eq!(
            write("sys/fs/cgroup/job/memory.stat", "anon 1\ninactive_file 700\n"),
            Some(2700)
        );
        // A container sees its own group at the mount, and not under its name.
        write("sys/fs/cgroup/memory/memory.usage_in_bytes", "100\n");
        assert_eq!(write("sys/fs/cgroup/memory/memory.limit_in_bytes", "600\n"), Some(500));
    }

    #[test]
    fn the_needs_cover_every_plugins_tensors() {
        for (name, Kind { collective, has_gemm, norm }) in plugins() {
            let (dtype, k) = (DataType::Fp16, has_gemm.then_some(48));
            let workload = Workload { collective, norm, dtype, hidden: 16, k, ranks: 3 };
            let inputs = workload.inputs(0, 1 << 14).unwrap();
            let mut tensors = Vec::from_iter(inputs.iter().map(|(desc, _)| *desc));
            tensors.extend(workload.plugin(0).unwrap().describe_outputs(&tensors).unwrap());
            let bytes: usize = tensors.iter().map(|desc| desc.bytes().unwrap()).sum();
            let needed = Needs::of(workload, 1 << 14).staged() as usize;
            assert!((bytes..bytes + bytes / 20).contains(&needed), "{name}: {needed} for {bytes}");
        }
    }
}
