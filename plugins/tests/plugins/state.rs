use std::fs;

use mdtrt_plugins::{Phase, operations, scan};

use crate::support::{assert_fails, content, plugin, restore, sealed, try_named};

const COMMON: &str = "world_size=4 group=[3,0,2] rank=2 tag=77 channel=5";

/// The own fields of the states in `format1/`. Users' engines hold such bytes: never change them.
const SAMPLES: [(&str, &str); 15] = [
    ("AllReduce", "reduce_op=max"),
    ("AllGather", "axis=-1"),
    ("ReduceScatter", "reduce_op=avg axis=1"),
    ("AllToAll", "axis=2"),
    ("Broadcast", "root=0"),
    ("ReduceToRoot", "reduce_op=prod root=2"),
    ("GatherToRoot", "root=2 axis=-2"),
    ("ScatterFromRoot", "root=0 axis=3"),
    ("AllReduceRmsNorm", "epsilon=1e-5 weight_offset=1.0 has_bias=1 quant=nvfp4"),
    (
        "AllReduceLayerNorm",
        "epsilon=1e-5 weight_offset=1.0 has_shift=1 has_bias=0 has_gate=1 quant=fp8",
    ),
    ("GemmAllReduce", "output_type=bf16 has_bias=1"),
    (
        "GemmAllReduceRmsNorm",
        "output_type=auto epsilon=1e-5 weight_offset=1.0 has_bias=1 quant=fp8",
    ),
    (
        "GemmAllReduceLayerNorm",
        "output_type=fp16 epsilon=1e-5 weight_offset=1.0 has_shift=1 has_bias=0 quant=none",
    ),
    ("Send", "root=2"),
    ("Recv", "root=0 dtype=bf16 shape=[-1,576]"),
];

#[test]
fn format_1_is_read_and_written_for_every_operation() {
    let names: Vec<_> = operations().iter().map(|op| op.name()).collect();
    assert_eq!(names, SAMPLES.map(|(op, _)| op));
    for (op, own) in SAMPLES {
        let path = format!("{}/tests/plugins/format1/{op}.state", env!("CARGO_MANIFEST_DIR"));
        let common =
            if ["Send", "Recv"].contains(&op) { COMMON.replace("3,", "") } else { COMMON.into() };
        let (sample, summary) = (fs::read(path).unwrap(), format!("{op} {common} {own}"));
        assert_eq!(restore(op, &sample).unwrap().summary(), summary.trim_end());
        let fresh = try_named("layers.0/é", &summary.replace(['[', ']'], ""), Phase::Build);
        assert_eq!(fresh.unwrap().state(), sample, "{op}");
    }
}

#[test]
fn newer_fields_are_saved_only_where_they_are_set() {
    let state = |fields| plugin(&format!("AllGather world_size=2 {fields}")).state().to_vec();
    assert_eq!(state("model=0 has_after=0 has_token=0"), state(""));
    let restored = restore("AllGather", &state("model=9 has_token=1")).unwrap().summary();
    assert!(restored.ends_with("channel=0 model=9 has_token=1 axis=0"), "{restored}");
}

#[test]
fn the_largest_layer_is_restored() {
    let largest = try_named(&"n".repeat(4096), "AllGather world_size=4096", Phase::Build).unwrap();
    assert_eq!(restore("AllGather", largest.state()).unwrap().summary(), largest.summary());
}

#[test]
fn unusable_states_are_named() {
    let state = plugin("AllGather world_size=2").state().to_vec();
    let with = |at: usize, byte| [&state[..at], &[byte], &state[at + 1..]].concat();
    let replaced = |from: &[u8], to: &[u8]| {
        let at = memchr::memmem::find(&state, from).unwrap();
        sealed(content(&[&state[..at], to, &state[at + to.len()..]].concat()))
    };
    let cases = [
        (with(0, b'x'), "damaged: it does not start"),
        (with(8, 0), "damaged: its format version is 0"),
        (with(8, 2), "format version 2, newer than the version 1"),
        (with(15, 1), "over the limit"),
        (with(40, b'?'), "damaged: its checksum does not match"),
        ([&state[..], b"x"].concat(), "damaged: other bytes follow"),
        (sealed(b"\x09\0\0\0All"), "damaged: its content is malformed"),
        (replaced(b"AllGather", b"AllFuture"), "may come from a newer mdtrt"),
        (replaced(b"axis", b"next"), "unknown field \"next\""),
        (plugin("AllToAll world_size=2").state().into(), "is that of AllToAll \"layer\""),
    ];
    for (bytes, expected) in cases {
        assert_fails(restore("AllGather", &bytes), expected);
    }
    for length in 0..state.len() {
        assert_fails(restore("AllGather", &state[..length]), "damaged: it is cut short");
    }
}

#[test]
fn a_state_is_found_once_wherever_a_read_ends() {
    let state = plugin("AllGather world_size=2").state().to_vec();
    for edge in [(1 << 20) - (64 << 10), 1 << 20] {
        for start in [0, 1, 7, 8, 20, state.len() - 1, state.len()].map(|back| edge - back) {
            let mut file = [&vec![0; start][..], &state, &state[..30], &vec![0; 1 << 20]].concat();
            file.extend(&state[..20]);
            let found = scan(&file[..]).unwrap();
            assert_eq!((found.layers.len(), found.faults.len()), (1, 2), "{start}");
            let second = format!("at byte {}: the saved state is damaged", start + state.len());
            assert!(found.faults[0].to_string().starts_with(&second), "{:?}", found.faults);
            assert!(found.faults[1].to_string().contains("cut short after 20 bytes"));
        }
    }
}

#[test]
fn only_the_first_few_faults_of_a_file_are_kept() {
    let file = plugin("AllGather world_size=2").state()[..30].repeat(100);
    assert_eq!(scan(&file[..]).unwrap().faults.len(), 16);
}

#[test]
fn an_embedded_copy_of_the_library_is_no_state() {
    let found = scan(fs::File::open(std::env::current_exe().unwrap()).unwrap()).unwrap();
    assert!(found.layers.is_empty() && found.faults.is_empty(), "{found:?}");
}
