use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::fs::{FileTypeExt, symlink};
use std::process::Stdio;

use mdtrt_comm::{Error, MemoryKind, World, WorldConfig};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::support::{Folder, Outcome, PROGRAM};

const LOCKSTEP: &str = "--warmUp=0 --duration=0 --iterations=100";

/// `bin/mdtrt`, and a trtexec that prints its arguments.
fn installation() -> Folder {
    let folder = Folder::new();
    fs::hard_link(PROGRAM, folder.path("bin/mdtrt")).unwrap();
    folder.add_program("trtexec", r#"echo "$@""#);
    folder
}

fn add_library(folder: &Folder, place: &str) -> String {
    fs::create_dir_all(folder.path(place)).unwrap();
    let path = folder.path(place).join("libmdtrt.so");
    fs::write(&path, "").unwrap();
    path.canonicalize().unwrap().display().to_string()
}

fn trtexec(folder: &Folder, words: &str) -> Outcome {
    Outcome::of(&mut folder.command(folder.path("bin/mdtrt"), &format!("trtexec --raw {words}")))
}

#[test]
fn the_plugin_device_and_lockstep_flags_are_added() {
    let folder = installation();
    trtexec(&folder, "-n 2 -- --onnx=m").assert_failed(1, "libmdtrt.so is neither beside");

    let added = format!("--staticPlugins={} {LOCKSTEP}", add_library(&folder, "lib"));
    let expected = [0, 1]
        .map(|n| format!("--onnx={n}.onnx {added} --stronglyTyped --maxAuxStreams=0 --device={n}"));
    assert_eq!(trtexec(&folder, "-n 2 -- --onnx={rank}.onnx").lines(), expected);

    folder.set_gpus(2);
    let added = format!("--dynamicPlugins={} {LOCKSTEP}", add_library(&folder, "bin"));
    let expected =
        [0, 0, 1].map(|n| format!("--loadEngine=e --useRuntime=lean {added} --device={n}"));
    assert_eq!(trtexec(&folder, "-n 3 -- --loadEngine=e --useRuntime=lean").lines(), expected);
}

#[test]
fn the_users_flags_win() {
    let folder = installation();
    let own = "--dynamicPlugins=my/libmdtrt.so --device=3 --warmUp=0 --duration=5 --iterations=7 \
               --maxAuxStreams=1 --stronglyTyped";
    let outcome = trtexec(&folder, &format!("-n 1 -- {own}"));
    assert_eq!(outcome.lines(), [own]);
    assert!(
        outcome.stderr.contains("with --duration above 0") && !outcome.stderr.contains("warmUp")
    );

    let ours = add_library(&folder, "lib");
    let both = trtexec(&folder, "-n 1 -- --staticPlugins=other.so").stdout;
    assert!(
        both.starts_with(&format!("--staticPlugins=other.so --staticPlugins={ours} ")),
        "{both}"
    );
}

#[test]
fn ranks_may_not_overwrite_each_others_engine() {
    let folder = installation();
    add_library(&folder, "lib");
    for name in ["e.plan", "{{rank}}.plan", "${rank}.plan"] {
        trtexec(&folder, &format!("-n 2 -- --saveEngine={name}"))
            .assert_failed(1, &format!("every rank would write {name}"));
    }
    assert_eq!(trtexec(&folder, "-n 2 -- --saveEngine={rank}.plan").lines().len(), 2);
}

#[test]
fn the_users_types_and_a_lean_runtime_change_the_added_flags() {
    let folder = installation();
    add_library(&folder, "lib");
    let added = |flag: &str| trtexec(&folder, &format!("-n 1 -- --onnx=m {flag}")).stdout;
    for flag in ["--fp16", "--best", "--int8", "--inputIOFormats=fp16:chw"] {
        assert!(!added(flag).contains("--stronglyTyped"), "{flag}");
    }
    assert!(added("--noTF32 --fp16x").contains("--stronglyTyped"));
    for flag in ["--versionCompatible", "--vc", "--leanDLLPath=lean.so"] {
        let added = added(flag);
        assert!(added.contains("--dynamicPlugins=") && !added.contains("--static"), "{added}");
    }
}

/// This very test is the trtexec, whose last rank meets a failure and takes no notice.
#[test]
fn a_failure_that_trtexec_misses_fails_the_job() {
    if let Ok(rank) = std::env::var("MDTRT_TEST_AS_RANK") {
        let config = WorldConfig { memory: MemoryKind::Host, ..Default::default() };
        if rank == "3" {
            World::new(config).unwrap().abort(&Error::group_failed("a replay went wrong"));
        }
        return;
    }
    let folder = installation();
    add_library(&folder, "lib");
    let test = std::env::current_exe().unwrap();
    let rank = format!("MDTRT_TEST_AS_RANK=$RANK exec '{}' trtexec::a_failure", test.display());
    folder.add_program("trtexec", &rank);
    let names = || fs::read_dir(folder.path("")).unwrap().count();
    let before = names();
    let run = |words: &str| {
        let mut command = folder.command(folder.path("bin/mdtrt"), words);
        Outcome::of(command.env("MDTRT_SECRET", "word").env("TMPDIR", folder.path("")))
    };
    let machines = "--nnodes 2 --node-rank 1 --rendezvous localhost:7000";
    for ranks in ["-n 4", &format!("-n 2 {machines}")] {
        run(&format!("trtexec {ranks} -- --loadEngine=e"))
            .assert_failed(1, "outputs and timings are wrong: a replay went wrong\n");
    }
    assert_eq!(run("trtexec -n 3 -- --loadEngine=e").status, Some(0));
    assert_eq!(run("run -n 4 trtexec").status, Some(0), "a program may handle a failure");
    assert_eq!(names(), before);
}

#[test]
fn a_stopped_job_leaves_whole_engines_and_no_others() {
    let folder = installation();
    add_library(&folder, "lib");
    let plan = [&b"ftrt"[..], &[0; 12], &100_u64.to_le_bytes(), &[7; 76]].concat();
    fs::write(folder.path("whole"), &plan).unwrap();
    fs::write(folder.path("3.plan"), "the user's").unwrap();
    assert!(folder.command("mkfifo", "4.plan").status().unwrap().success());
    symlink("elsewhere", folder.path("5.plan")).unwrap();
    let script = "case $RANK in
                      0) cat whole > 0.plan;;
                      1 | 5) head -c 99 whole > $RANK.plan;;
                      2) : > 2.plan;;
                  esac
                  echo ready; exec sleep 100";
    folder.add_program("trtexec", script);
    for signal in [Signal::SIGTERM, Signal::SIGHUP] {
        let words = "trtexec -n 6 -- --onnx=m --saveEngine={rank}.plan";
        let mut command = folder.command(folder.path("bin/mdtrt"), words);
        let mut job = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        assert_eq!(BufReader::new(job.stdout.as_mut().unwrap()).lines().take(6).count(), 6);
        kill(Pid::from_raw(job.id() as i32), signal).unwrap();
        Outcome::from(job.wait_with_output().unwrap())
            .assert_failed(128 + signal as i32, "removed 1.plan, which trtexec did not finish");
        assert_eq!(fs::read(folder.path("0.plan")).unwrap(), plan);
        assert!(["1.plan", "2.plan", "elsewhere"].iter().all(|name| !folder.path(name).exists()));
        assert_eq!(fs::read(folder.path("3.plan")).unwrap(), b"the user's");
        assert!(fs::metadata(folder.path("4.plan")).unwrap().file_type().is_fifo());
        assert!(folder.path("5.plan").is_symlink());
    }
}
