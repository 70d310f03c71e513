use mdtrt_comm::Result;
use mdtrt_plugins::{Phase, Plugin};

use crate::support::{assert_fails, create, fields, plugin, try_named};

fn norm_with(name: &str, type_code: i32, data: &[u8]) -> Result<Plugin> {
    let mut given = fields("world_size=4 epsilon=0.5");
    given.retain(|field| field.0 != name);
    given.push((name.into(), type_code, data.into()));
    create("AllReduceRmsNorm", "layer", &given, Phase::Build)
}

#[test]
fn defaults_are_filled_in() {
    // 0xCBF43926 is the published check value of CRC-32.
    let gather = try_named("123456789", "GatherToRoot world_size=3", Phase::Build).unwrap();
    let tag = 0xCBF4_3926_u32 & 0x7FFF_FFFF;
    let all = format!("GatherToRoot world_size=3 group=[0,1,2] rank=-1 tag={tag} channel=0");
    assert_eq!(gather.summary(), format!("{all} root=0 axis=0"));
    assert!(plugin("Broadcast world_size=4 group=3,1").summary().ends_with("root=3"));
    let norm = plugin("AllReduceRmsNorm world_size=1 epsilon=1e-5").summary();
    assert!(norm.ends_with("epsilon=1e-5 weight_offset=0.0 has_bias=0 quant=none"), "{norm}");
}

#[test]
fn every_encoding_of_a_value_is_accepted() {
    let cases: [(&str, i32, &[u8], &str); 12] = [
        ("rank", 3, &[0xff], "rank=-1"),
        ("tag", 4, &300_i16.to_le_bytes(), "tag=300"),
        ("rank", 10, &(-1_i64).to_le_bytes(), "rank=-1"),
        ("group", 3, &[3, 0], "group=[3,0]"),
        ("group", 10, &[2, 0, 0, 0, 0, 0, 0, 0], "group=[2]"),
        ("group", 5, &[], "group=[0,1,2,3]"),
        ("group", 2, &[], "group=[0,1,2,3]"),
        ("epsilon", 2, &1e-6_f64.to_le_bytes(), "epsilon=1e-6"),
        ("weight_offset", 1, &(-0.5_f32).to_le_bytes(), "weight_offset=-0.5"),
        ("weight_offset", 5, &1_i32.to_le_bytes(), "weight_offset=1.0"),
        ("quant", 6, b"NvFP4", "quant=nvfp4"),
        ("quant", 6, b"fp8\0", "quant=fp8"),
    ];
    for (name, type_code, data, expected) in cases {
        let summary = norm_with(name, type_code, data).unwrap().summary();
        assert!(summary.split(' ').any(|word| word == expected), "{summary} lacks {expected}");
    }
}

#[test]
fn bad_encodings_are_refused() {
    let cases: [(&str, i32, &[u8], &str); 8] = [
        ("tag", 10, &(1_i64 << 32).to_le_bytes(), "`tag` is 4294967296; set it to an integer"),
        ("tag", 5, &[1, 0, 0], "`tag` has 3 bytes"),
        ("epsilon", 2, &1e300_f64.to_le_bytes(), "`epsilon` is 1e300"),
        ("epsilon", 0, &[0, 60], "unsupported PluginFieldType 0"),
        ("group", 7, &[], "unsupported PluginFieldType 7"),
        ("group", 3, &[0; 4097], "`group` has 4097 values"),
        ("quant", 6, b"fp8\0none\0", "`quant` is \"fp8\\0none\""),
        ("quant", 6, &[b'x'; 9999], "xx\"...; set it to"),
    ];
    for (name, type_code, data, expected) in cases {
        assert_fails(norm_with(name, type_code, data), expected);
    }
    assert_fails(norm_with("quant", 6, &[b'x'; 9999]), &format!("is \"{}\"...", "x".repeat(64)));
}

#[test]
fn bad_fields_are_named() {
    let cases = [
        ("Gather world_size=2", "unknown operation \"Gather\"; use one of AllReduce, "),
        ("AllGather", "AllGather \"mlp\": field `world_size` is missing"),
        ("AllReduce world_size=2", "`reduce_op` is missing"),
        ("AllReduceRmsNorm world_size=2", "`epsilon` is missing"),
        ("AllGather world_size=2 root=0", "unknown field \"root\"; use only world_size, "),
        ("AllGather world_size=2 axis=1 axis=1", "`axis` is given twice"),
        ("AllGather world_size=2 state=1", "give it alone"),
        ("AllGather state=1", "pass it as bytes"),
        ("AllGather world_size=0", "`world_size` is 0; set it to an integer from 1 to 4096"),
        ("AllGather world_size=4097", "`world_size` is 4097"),
        ("AllGather world_size=2.0", "`world_size` is a float"),
        ("AllGather world_size=two", "`world_size` is a string"),
        ("AllGather world_size=2,2", "`world_size` has 2 values"),
        ("AllGather world_size=", "`world_size` has 0 values"),
        ("AllGather world_size=2 group=0,2", "`group` lists rank 2 of only 2"),
        ("AllGather world_size=2 group=0,-1", "`group` lists rank -1"),
        ("AllGather world_size=2 group=1,1", "lists rank 1 twice"),
        ("AllGather world_size=2 rank=2", "`rank` is 2, which is not in the group [0, 1]"),
        ("AllGather world_size=4 group=2,3 rank=0", "`rank` is 0, which is not in the group"),
        ("AllGather world_size=2 rank=-2", "`rank` is -2"),
        ("AllGather world_size=2 tag=-1", "`tag` is -1"),
        ("AllGather world_size=2 channel=-1", "`channel` is -1"),
        ("AllGather world_size=2 axis=8", "`axis` is 8; set it to an integer from -8 to 7"),
        ("Broadcast world_size=4 group=2,3 root=1", "`root` is 1, which is not in the group"),
        ("Broadcast world_size=4 root=-1", "`root` is -1"),
        (
            "AllReduce world_size=2 reduce_op=mean",
            "is \"mean\"; set it to one of the strings `sum`",
        ),
        ("AllReduce world_size=2 reduce_op=0", "`reduce_op` is an integer"),
        ("AllReduceRmsNorm world_size=2 epsilon=-0.5", "`epsilon` is -0.5"),
        ("AllReduceRmsNorm world_size=2 epsilon=NaN", "`epsilon` is NaN"),
        ("AllReduceRmsNorm world_size=2 epsilon=0 weight_offset=inf", "`weight_offset` is inf"),
        ("AllReduceRmsNorm world_size=2 epsilon=0 has_bias=2", "`has_bias` is 2"),
    ];
    for (text, expected) in cases {
        assert_fails(try_named("mlp", text, Phase::Build), expected);
    }
    let long = try_named(&"n".repeat(4097), "AllGather world_size=2", Phase::Build);
    assert_fails(long, "has 4097 bytes; shorten it to 4096");
}
