//! `mdtrt inspect` of a folder.

use std::fs;

use serde_json::Value;

use crate::inspect::state;
use crate::support::{Folder, Outcome};

/// Makes the folder `out`, with one layer of these fields in each file.
fn folder_of(files: &[(&str, &str)]) -> Folder {
    let folder = Folder::new();
    fs::create_dir(folder.path("out")).unwrap();
    for (name, fields) in files {
        fs::write(folder.path("out").join(name), state(&format!("a {fields}"))).unwrap();
    }
    folder
}

fn inspect(folder: &Folder) -> Outcome {
    Outcome::of(&mut folder.mdtrt("inspect out"))
}

fn listed(folder: &Folder) -> Vec<String> {
    let outcome = Outcome::of(&mut folder.mdtrt("inspect --json out"));
    let listing: Value = serde_json::from_str(outcome.lines()[0]).unwrap();
    let engines = listing["engines"].as_array().unwrap();
    engines.iter().map(|it| it["path"].as_str().unwrap().into()).collect()
}

#[test]
fn the_ranks_engines_are_taken_in_order_and_nothing_else() {
    let names = Vec::from_iter((0..11).map(|rank| format!("rank{rank}.plan")));
    let mut files = Vec::from_iter(names.iter().map(|name| (&name[..], "world_size=11")));
    files.extend([("unsplit.plan", "world_size=1"), ("rank0.onnx", "world_size=5")]);
    assert_eq!(
        listed(&folder_of(&files)),
        Vec::from_iter(names.iter().map(|it| format!("out/{it}")))
    );

    let files = ["tp_1.ENGINE", "._tp_0.engine", "tp_0.engine"].map(|name| (name, "world_size=2"));
    assert_eq!(listed(&folder_of(&files)), ["out/tp_0.engine", "out/tp_1.ENGINE"]);
    assert_eq!(listed(&folder_of(&[("rank0.plan", "world_size=2")])), ["out/rank0.plan"]);
}

#[test]
fn a_folder_that_ranks_could_not_run_is_refused() {
    let (zero, one, any) = ("world_size=2 rank=0", "world_size=2 rank=1", "world_size=3");
    let cases: [(&[(&str, &str)], &str); 5] = [
        (&[("notes.txt", zero)], "out has no .plan, .engine, .trt or .onnx file"),
        (&[("rank0.plan", zero)], "no file for rank 1 of world_size 2"),
        (&[("b.plan", one)], "no file for rank 0 of world_size 2"),
        (&[("rank0.plan", any), ("rank2.plan", any)], "no file for rank 1 of world_size 3"),
        (&[("rank0.plan", one), ("rank1.plan", zero)], "out/rank0.plan is the shard of rank 1"),
    ];
    for (files, expected) in cases {
        inspect(&folder_of(files)).assert_failed(1, expected);
    }
}

#[test]
fn files_are_held_to_the_folders_record() {
    let folder = folder_of(&[("rank0.plan", "world_size=1")]);
    let (record, weights) = (folder.path("out/.mdtrt-files"), folder.path("out/weights"));
    // The second checksum is CRC-32's published check value.
    fs::write(&record, r#"{"weights": ["1:00000000", "9:cbf43926"], "gone": ["0:00000000"]}"#)
        .unwrap();
    fs::write(&weights, "123456789").unwrap();
    assert_eq!(inspect(&folder).status, Some(0));
    for other in ["123456780", "12345678"] {
        fs::write(&weights, other).unwrap();
        inspect(&folder).assert_failed(1, "out/weights has changed since mdtrt wrote it");
    }
    fs::remove_file(&weights).unwrap();
    assert!(folder.command("mkfifo", "out/weights").status().unwrap().success());
    inspect(&folder).assert_failed(1, "out/weights cannot be read (it is not a regular file)");
    for damaged in ["", "[]", r#"{"a": 1}"#, r#"{"../a": []}"#] {
        fs::write(&record, damaged).unwrap();
        inspect(&folder).assert_failed(1, "out/.mdtrt-files is damaged");
    }
}
