//! Calls that are refused before they reach a transport.

use mdtrt_comm::Collective::*;
use mdtrt_comm::*;

use crate::channels::*;

fn fused(dims: &[i64], quant: QuantKind) -> CallDesc {
    let norm = Some(Norm { epsilon: Scalar::new(1.0), quant, ..Norm::default() });
    let sum = CallDesc::plain(Collective::SUM, DataType::Fp32, Shape::new(dims).unwrap());
    CallDesc { fusion: Fusion { has_gemm: false, has_bias: true, norm }, ..sum }
}

#[test]
fn a_description_that_no_transport_can_run_has_no_layout() {
    let (norm, group) = (fused(&[3], QuantKind::None), Group::new(vec![0, 2]).unwrap());
    let sum = CallDesc { fusion: Fusion::default(), ..norm };
    let gemm = CallDesc { fusion: Fusion { has_gemm: true, ..sum.fusion }, ..sum };
    let table = [
        (CallDesc { dtype: DataType::Fp8, ..sum }, "does not support fp8"),
        (CallDesc { collective: Broadcast(1), ..sum }, "root is not in the group"),
        (CallDesc { collective: AllToAll, ..sum }, "does not divide"),
        (CallDesc { collective: AllGather, axis: 1, ..sum }, "has no axis 1"),
        (CallDesc { axis: 1, ..sum }, "has no axis 1"),
        (CallDesc { shape: Shape::new(&[-1]).unwrap(), ..sum }, "not fully known"),
        (CallDesc { collective: AllGather, ..norm }, "only a sum fuses"),
        (CallDesc { dtype: DataType::Int32, ..norm }, "does not support int32"),
        (CallDesc { local: Local { k: -1, ..gemm.local }, ..gemm }, "K is not known"),
        (fused(&[], QuantKind::None), "x is a scalar"),
        (fused(&[24], QuantKind::Nvfp4), "blocks of 16"),
    ];
    for good in [sum, norm, gemm] {
        CallLayout::new(&good, &group).unwrap();
    }
    for (desc, phrase) in table {
        assert_fails(CallLayout::new(&desc, &group), &[phrase]);
    }
}

#[test]
fn a_call_of_another_group_is_refused_and_leaves_the_group_working() {
    let world = thread_world(settings());
    let (channel, layout) =
        (join(&world, 0, 1).unwrap(), row(Collective::SUM, DataType::Fp32, 2, &[0, 1]));
    let (input, output) = (Tensor::unwritten(8), Tensor::unwritten(8));
    assert_fails(run(&channel, &layout, &input, &output), &["is not the channel's"]);
    assert_eq!(sum(&channel, 1, 2.0), Ok(2.0));
    assert_fails(join(&world, 2, 2), &["rank 2 of 2"]);
}

#[test]
fn each_misplaced_tensor_is_refused() {
    let group = Group::new(vec![0]).unwrap();
    let layout = CallLayout::new(&fused(&[1, 16], QuantKind::Nvfp4), &group).unwrap();
    let names = ["x", "residual", "weight", "bias", "scale", "y", "new residual", "block scales"];
    let lengths = [64, 64, 64, 64, 4, 8, 64, 1];
    let tensors = lengths.map(Tensor::unwritten);
    let bind = |moved: usize, to: *const u8, length| {
        let mut buffers = tensors.each_ref().map(Tensor::buffer);
        // SAFETY: no call runs.
        buffers[moved] = unsafe { Buffer::new(to.cast(), length) };
        Call::new(&layout, CallId::default(), &buffers[..5], &buffers[5..]).map(drop)
    };
    let address = |at: usize| tensors[at].buffer().address().cast_const();
    assert_fails(Call::new(&layout, CallId::default(), &[], &[]), &["other tensors"]);
    for (at, (name, length)) in names.into_iter().zip(lengths).enumerate() {
        bind(at, address(at), length).unwrap();
        assert_fails(bind(at, std::ptr::null(), length), &[&format!("{name} is a null pointer")]);
        let short = format!("{name} has {} bytes, and not {length}", length - 1);
        assert_fails(bind(at, address(at), length - 1), &[&short]);
        for other in (0..at).filter(|_| at >= 5) {
            // The shorter moves, so that it reaches no third tensor.
            let refused = match length <= lengths[other] {
                true => bind(at, address(other), length),
                false => bind(other, address(at), lengths[other]),
            };
            assert_fails(refused, &[&format!("{name} overlaps {}", names[other])]);
        }
    }
}
