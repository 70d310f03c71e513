use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use mdtrt_comm::{RankSource, Stream};
use mdtrt_plugins::Phase;

use crate::support::{assert_fails, descs, enqueue, enter_world, floats, host_config, on_ranks};
use crate::support::{plugin, run, tensors, try_named};

const NVFP4: &str = "AllReduceRmsNorm world_size=2 epsilon=0 quant=nvfp4";
const NVFP4_INPUTS: &str = "fp32:1,16 fp32:1,16 fp32:16 fp32:";

#[test]
fn each_collective_follows_its_axis_root_and_group_order() {
    // Rank 0 has [[1, 2], [3, 4]], rank 1 ten times that, and rank 1 is first in the group.
    let cases: [(&str, &[u8], &[u8]); 10] = [
        ("AllReduce reduce_op=sum", &[11, 22, 33, 44], &[11, 22, 33, 44]),
        ("AllGather", &[10, 20, 30, 40, 1, 2, 3, 4], &[10, 20, 30, 40, 1, 2, 3, 4]),
        ("AllGather axis=1", &[10, 20, 1, 2, 30, 40, 3, 4], &[10, 20, 1, 2, 30, 40, 3, 4]),
        ("ReduceScatter reduce_op=max axis=-1", &[20, 40], &[10, 30]),
        ("AllToAll axis=1", &[20, 2, 40, 4], &[10, 1, 30, 3]),
        ("Broadcast", &[10, 20, 30, 40], &[10, 20, 30, 40]),
        ("ReduceToRoot reduce_op=prod root=0", &[10, 40, 90, 160], &[0; 4]),
        ("GatherToRoot axis=1", &[0; 8], &[10, 20, 1, 2, 30, 40, 3, 4]),
        ("ScatterFromRoot root=0", &[3, 4], &[1, 2]),
        ("ScatterFromRoot axis=1", &[20, 40], &[10, 30]),
    ];
    on_ranks(2, |rank| {
        let x = [1.0, 2.0, 3.0, 4.0].map(|value| value * [1.0, 10.0][rank as usize]);
        for (text, first, second) in cases {
            let mut layer = plugin(&format!("{text} world_size=2 group=1,0 rank={rank}")).attach();
            let expected: Vec<f32> =
                [first, second][rank as usize].iter().map(|&n| n.into()).collect();
            assert_eq!(run(&mut layer, "fp32:2,2", &x), expected, "{text} on rank {rank}");
            assert_eq!(run(&mut layer, "fp32:0,2", &[]), [0.0; 0], "{text} of nothing");
        }
        let mut sum = plugin(&format!("AllReduce reduce_op=sum world_size=2 rank={rank}")).attach();
        assert_eq!(run(&mut sum, "fp32:", &x[..1]), [11.0]);
    });
}

#[test]
fn the_norm_uses_each_input_and_field() {
    on_ranks(2, |rank| {
        let text = format!("AllReduceRmsNorm world_size=2 rank={rank} has_bias=1 weight_offset=1");
        let shapes = "fp32:2,1,2 fp32:2,1,2 fp32:2 fp32:2";
        // The rows of r are [3, 3] and [3, -3], and sqrt(9 + 7) is 4.
        let data: [&[f32]; 5] =
            [&[1.0, 2.0, 0.0, -1.0], &[0.0, 1.0, 2.0, 1.0], &[1.0, 3.0], &[1.0, -2.0], &[0.5]];
        let (status, outputs) =
            enqueue(&mut plugin(&format!("{text} epsilon=7")), shapes, &data[..4]);
        status.unwrap();
        assert_eq!(floats(&outputs[0]), [1.5, 3.0, 1.5, -3.0]);
        assert_eq!(floats(&outputs[1]), [3.0, 3.0, 3.0, -3.0]);

        let mut fp8 = plugin(&format!("{text} epsilon=7 quant=fp8"));
        let (status, outputs) = enqueue(&mut fp8, &format!("{shapes} fp32:"), &data);
        // 3, 6, 3 and -6 in E4M3.
        assert_eq!((status, &outputs[0][..]), (Ok(()), &[0x44, 0x4c, 0x44, 0xcc][..]));

        let data: [&[f32]; 4] = [&[1.0; 16], &[0.0; 16], &[6.0; 16], &[0.5]];
        let (status, outputs) =
            enqueue(&mut plugin(&format!("{NVFP4} rank={rank}")), NVFP4_INPUTS, &data);
        // 6 in E2M1, and the block's scale 2 in E4M3.
        assert_eq!((status, &outputs[0], &outputs[2]), (Ok(()), &vec![0x77; 8], &vec![0x40]));
    });
}

#[test]
fn a_builders_plugins_poison_their_outputs_and_meet_nobody() {
    let world = enter_world(host_config(RankSource::Engine));
    let built = try_named("layer", &format!("{NVFP4} rank=0"), Phase::Build).unwrap();
    let data: [&[f32]; 4] = [&[1.0; 16], &[1.0; 16], &[1.0; 16], &[1.0]];
    for mut plugin in [built.duplicate(), built.attach(), built.duplicate().attach(), built] {
        mdtrt_plugins::connect(&world, None, Stream::DEFAULT).unwrap();
        let poisoned = vec![vec![0; 8], vec![0xff; 64], vec![0xff]];
        assert_eq!(enqueue(&mut plugin, NVFP4_INPUTS, &data), (Ok(()), poisoned));
    }
    assert_eq!(world.transport(), None);
}

#[test]
fn a_rank_outside_the_group_fails_by_name_and_gets_no_numbers() {
    let mut config = host_config(RankSource::Given { rank: 1, size: 3 });
    config.rendezvous = Some(format!("outsider-{}", std::process::id()));
    enter_world(config);
    let mut outsider = plugin("Broadcast world_size=3 group=2,0").attach();
    let (status, outputs) = enqueue(&mut outsider, "fp32:1", &[&[1.0]]);
    assert_fails(status, "Broadcast \"layer\": rank 1 is not in the group [2, 0]");
    assert!(floats(&outputs[0])[0].is_nan());
}

#[test]
fn wrong_tensors_are_refused_before_anything_is_written() {
    enter_world(host_config(RankSource::Engine));
    let cases = [
        ("fp32:2", "fp32:2", "output y is fp32 [2]; make it fp32 [4]"),
        ("fp32:2", "int32:4", "output y is int32 [4]"),
        ("fp32:2", "", "the number of outputs is 0"),
        ("fp32:-1", "fp32:-1", "not fully known"),
    ];
    for (input, output, expected) in cases {
        let (mut x, mut y) = ([vec![1; 8]], [vec![7; 16]]);
        let (inputs, outputs) = (tensors(&descs(input), &mut x), tensors(&descs(output), &mut y));
        let mut gather = plugin("AllGather world_size=2 rank=0");
        assert_fails(gather.enqueue(&inputs, &outputs, Stream::DEFAULT), expected);
        assert_eq!(y, [[7; 16]]);
    }
}

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: the system's allocator does the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promise is the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise is the same.
        unsafe { System.dealloc(pointer, layout) }
    }
}

/// In the build phase, because the host transport does allocate.
#[test]
fn checking_a_call_allocates_nothing() {
    enter_world(host_config(RankSource::Engine));
    for (text, inputs) in [(NVFP4, NVFP4_INPUTS), ("AllToAll world_size=2", "fp32:2,8")] {
        let mut plugin = try_named("layer", text, Phase::Build).unwrap();
        let sides = [descs(inputs), plugin.describe_outputs(&descs(inputs)).unwrap()];
        let [mut x, mut y] = sides
            .each_ref()
            .map(|side| Vec::from_iter(side.iter().map(|it| vec![0; it.bytes().unwrap()])));
        let (inputs, outputs) = (tensors(&sides[0], &mut x), tensors(&sides[1], &mut y));
        let before = ALLOCATIONS.get();
        plugin.enqueue(&inputs, &outputs, Stream::DEFAULT).unwrap();
        assert_eq!(ALLOCATIONS.get(), before);
    }
}

#[test]
fn tensors_that_suit_one_layer_are_checked_again_for_another() {
    let (inputs, outputs) = (descs("fp32:2,6"), descs("fp32:4,6"));
    let prepare = |text| plugin(text).prepare(inputs.iter(), outputs.iter()).map(drop);
    prepare("AllGather world_size=2").unwrap();
    prepare("AllGather world_size=2 tag=5").unwrap();
    assert_fails(prepare("AllGather world_size=2 axis=1"), "make it fp32 [2, 12]");
    assert_fails(prepare("AllGather world_size=3"), "make it fp32 [6, 6]");
    assert_fails(prepare("AllToAll world_size=2"), "make it fp32 [2, 6]");
}
