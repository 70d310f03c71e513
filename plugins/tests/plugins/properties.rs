use mdtrt_plugins::{Phase, Plugin, operations, scan};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;

use crate::support::{Field, content, create, fields, restore, sealed};

/// Anything, but often small enough to be valid.
fn any_field() -> impl Strategy<Value = Field> {
    let names: Vec<_> = operations().iter().flat_map(|op| op.fields()).map(|it| it.name).collect();
    let data = vec(prop_oneof![4 => Just(0), 2 => 0..4_u8, 1 => any::<u8>()], 0..10);
    (select(names).prop_map(String::from), -1..15, data)
}

/// An operation with its required fields.
fn any_operation() -> impl Strategy<Value = (&'static str, Vec<Field>)> {
    (select(operations()), 1..300, 0.0..1.0_f32).prop_map(|(op, size, epsilon)| {
        let mut given =
            fields(&format!("world_size={size} reduce_op=Min dtype=bool epsilon={epsilon:e}"));
        if op.end().is_some() {
            given.retain(|field| field.0 != "world_size");
            given.extend(fields(&format!("world_size={} group=0,1", size + 1)));
        }
        given.retain(|field| op.fields().any(|spec| spec.name == field.0));
        (op.name(), given)
    })
}

fn any_state() -> impl Strategy<Value = (&'static str, Vec<u8>)> {
    (any_operation(), ".{0,12}").prop_map(|((op, given), name)| {
        (op, create(op, &name, &given, Phase::Build).unwrap().state().to_vec())
    })
}

fn assert_round_trip(plugin: &Plugin) {
    let restored = restore(plugin.operation().name(), plugin.state()).unwrap();
    assert_eq!((restored.state(), restored.summary()), (plugin.state(), plugin.summary()));
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 3000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_field_is_refused_by_name_or_survives_saving(
        (op, mut given) in any_operation(),
        extra in any_field(),
    ) {
        given.retain(|field| field.0 != extra.0);
        given.push(extra.clone());
        match create(op, "layer", &given, Phase::Build) {
            Ok(plugin) => assert_round_trip(&plugin),
            Err(error) => prop_assert!(error.to_string().contains(&extra.0), "{error}"),
        }
    }

    #[test]
    fn any_changed_byte_is_noticed((op, mut state) in any_state(), at: Index, flip in 1..=255_u8) {
        *at.get_mut(&mut state) ^= flip;
        prop_assert!(restore(op, &state).is_err());
        prop_assert!(scan(&state[..]).unwrap().layers.is_empty());
    }

    #[test]
    fn content_behind_a_good_checksum_is_checked_too(
        (op, state) in any_state(),
        edits in vec((any::<Index>(), any::<u8>()), 1..4),
    ) {
        let mut content = content(&state).to_vec();
        for (at, byte) in edits {
            *at.get_mut(&mut content) = byte;
        }
        match restore(op, &sealed(&content)) {
            Ok(plugin) => assert_round_trip(&plugin),
            Err(error) => prop_assert!(error.to_string().contains("the saved state"), "{error}"),
        }
    }

    #[test]
    fn a_scan_finds_exactly_the_states_in_a_file(
        parts in vec((vec(any::<u8>(), 0..40), any_state(), 1..4_usize), 0..5),
    ) {
        let mut file = Vec::new();
        let mut expected = Vec::new();
        for (noise, (_, state), copies) in &parts {
            file.extend([&noise[..], state].concat().repeat(*copies));
            expected.push(&state[..]);
        }
        let found = scan(&file[..]).unwrap();
        let mut states: Vec<_> = found.layers.iter().map(|layer| layer.state()).collect();
        states.sort();
        expected.sort();
        expected.dedup();
        prop_assert_eq!((states, found.faults), (expected, vec![]));
    }
}
