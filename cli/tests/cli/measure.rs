//! `doctor`, `bench` and `tune`. Only the last test can see a GPU.

use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::process::ExitStatusExt;
use std::process::Stdio;

use mdtrt_plugins::operations;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;

use crate::support::{Folder, Outcome, PROGRAM};

fn without_gpu(words: &str, variables: &[(&str, &str)]) -> Outcome {
    let folder = Folder::new();
    Outcome::of(folder.mdtrt(words).env("CUDA_VISIBLE_DEVICES", "").envs(variables.iter().copied()))
}

fn plugins() -> impl Iterator<Item = &'static str> {
    operations().iter().filter(|it| it.end().is_none()).map(|operation| operation.name())
}

fn report(outcome: &Outcome) -> Value {
    serde_json::from_str(outcome.lines()[0]).unwrap()
}

fn column(report: &Value, name: &str) -> Vec<f64> {
    let rows = report["results"].as_array().unwrap();
    rows.iter().map(|row| row[name].as_f64().unwrap()).collect()
}

#[test]
fn bench_checks_every_plugin_on_the_host() {
    let types = ["bf16", "fp16", "fp32"].into_iter().cycle();
    for (op, dtype) in plugins().zip(types) {
        let factor = match op {
            "Broadcast" | "ReduceToRoot" => 1.0,
            _ if op.contains("AllReduce") => 1.5,
            _ => 0.75,
        };
        let sizes = "--hidden 64 --depth 24 -b 4K -e 20k";
        let words = format!("bench --host --json -n 4 --op {op} --dtype {dtype} {sizes}");
        let report = report(&without_gpu(&words, &[]));
        assert!(report["operation"] == op && report["transport"] == "host", "{report}");
        assert_eq!(column(&report, "bytes"), [4096.0, 8192.0, 16384.0]);
        assert_eq!(column(&report, "wrong"), [0.0; 3]);
        let [time, speed, bus] =
            ["time_us", "algbw_gb_s", "busbw_gb_s"].map(|c| column(&report, c)[0]);
        assert!(
            (speed * time - 4.096).abs() < 1e-6 && (bus / speed - factor).abs() < 1e-6,
            "{report}"
        );
    }
}

#[test]
fn bench_prints_a_table_of_whole_rows() {
    let outcome =
        without_gpu("bench --host -n 3 --op allreducermsnorm --hidden 100 -b 1 -e 1K", &[]);
    let title = "# AllReduceRmsNorm of bf16 in rows of 100, 3 ranks in host memory, host transport";
    assert!(outcome.lines().contains(&title), "{outcome:?}");
    let sizes = outcome.stdout.lines().skip(2).filter_map(|line| line.split_whitespace().next());
    assert_eq!(sizes.collect::<Vec<_>>(), ["200", "400", "1000"]);
}

#[test]
fn refusals_name_the_remedy() {
    for (words, status, expected) in [
        ("bench", 1, "without --host, this needs a GPU"),
        ("tune", 1, "nothing to tune without a GPU"),
        ("tune -n 1", 2, "not in 2..=31"),
        ("bench --host -b 2M -e 1M", 1, "raise --max-bytes"),
        ("bench --host -b 0", 2, "such as 4096, 16K or 8M"),
        ("bench --host --op Sum", 2, "AllReduceRmsNorm"),
    ] {
        without_gpu(words, &[]).assert_failed(status, expected);
    }
    without_gpu("doctor", &[("MDTRT_TRANSPORT", "fast")])
        .assert_failed(1, "auto, peer, shm or nccl");
}

#[test]
fn bench_refuses_at_once_what_memory_cannot_hold() {
    // Each needs 2 TiB or more.
    let huge = "--hidden 16777216 --depth 16777216";
    for (words, expected) in [
        (
            "--op GemmAllReduce --hidden 8 --depth 64 -b 16K -e 16G",
            "free; the largest size that fits is ",
        ),
        (&format!("--op GemmAllReduce {huge} -b 1 -e 1"), "free; no size fits"),
        ("--op GemmAllReduce --hidden 1 --depth 16777216 -b 16G -e 16G", "free; no size fits"),
    ] {
        let outcome = without_gpu(&format!("bench --host -n 31 {words}"), &[]);
        outcome.assert_failed(1, expected);
        assert_eq!(outcome.stdout, "");
    }
}

#[test]
fn memory_that_the_system_refuses_is_a_message() {
    let folder = Folder::new();
    let mut command = folder.command("sh", "-c");
    command.args([r#"ulimit -d 100000; exec "$0" bench --host -n 1 -b 128M -e 128M"#, PROGRAM]);
    Outcome::of(&mut command).assert_failed(1, "mdtrt: out of memory");
}

#[test]
fn a_signal_ends_a_measurement_and_leaves_no_file() {
    for signal in [Signal::SIGTERM, Signal::SIGHUP] {
        let folder = Folder::new();
        let mut command = folder.mdtrt("bench --host -e 64M");
        let mut bench =
            command.env("TMPDIR", folder.path("")).stdout(Stdio::piped()).spawn().unwrap();
        BufReader::new(bench.stdout.as_mut().unwrap()).lines().next();
        kill(Pid::from_raw(bench.id() as i32), signal).unwrap();
        assert_eq!(bench.wait().unwrap().signal(), Some(signal as i32));
        assert_eq!(fs::read_dir(folder.path("")).unwrap().count(), 1);
    }
}

#[test]
fn doctor_without_a_gpu_gives_remedies_and_verifies_on_the_host() {
    let outcome = without_gpu("doctor -n 3", &[("MDTRT_NCCL", "/no/libnccl.so.2")]);
    for (start, middle) in [
        ("NCCL        PROBLEM: MDTRT_NCCL: /no/libnccl.so.2", "pip install"),
        ("driver      PROBLEM: ", "run on a machine with an NVIDIA GPU"),
        ("transport   host", "3 ranks"),
        ("all-reduce  verified", "every rank"),
    ] {
        let is_it = |line: &&str| line.starts_with(start) && line.contains(middle);
        assert!(outcome.lines().iter().any(is_it), "{start}: {outcome:?}");
    }
}

#[test]
#[ignore = "needs a GPU"]
fn the_commands_work_on_a_gpu() {
    let run = |words: &str, transport: &str| {
        let mut command = std::process::Command::new(PROGRAM);
        Outcome::of(command.args(words.split(' ')).env("MDTRT_TRANSPORT", transport))
    };
    let assert_has = |outcome: &Outcome, start: &str| {
        assert!(outcome.lines().iter().any(|line| line.starts_with(start)), "{outcome:?}");
    };
    assert_has(&run("doctor", "auto"), "GPU 0 ");
    assert_has(&run("doctor", "shm"), "transport   shm");
    for (op, transport) in plugins().flat_map(|op| [(op, "auto"), (op, "shm")]) {
        let report = report(&run(&format!("bench --json -n 3 -e 1M --op {op}"), transport));
        assert_eq!(column(&report, "wrong"), [0.0; 7], "{report}");
        assert!(transport == "auto" || report["transport"] == transport, "{report}");
    }
    let beyond = "--op GemmAllReduce --hidden 8 --depth 4096 -e 16G";
    run(&format!("bench {beyond}"), "auto").assert_failed(1, "MiB of memory on GPU 0");
    let tune = run("tune -e 1M", "auto");
    assert_has(&tune, "export MDTRT_TRANSPORT=");
    assert!(!tune.stdout.contains("shm was not measured"), "{tune:?}");
}
