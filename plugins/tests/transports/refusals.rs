//! Calls that a channel refuses.

use mdtrt_comm::Collective::*;
use mdtrt_comm::*;

use crate::channels::*;

#[test]
fn malformed_calls_are_refused_and_leave_the_group_working() {
    let world = thread_world(settings());
    let (channel, group) = (join(&world, 0, 1).unwrap(), Group::new(vec![0]).unwrap());
    let (input, output, short) = (Tensor::unwritten(8), Tensor::unwritten(8), Tensor::unwritten(4));
    let (good, pair) = (sum_call(&group, &input, &output), Group::new(vec![0, 1]).unwrap());
    let norm = Norm {
        residual: input.buffer(),
        new_residual: output.buffer(),
        weight: input.buffer(),
        weight_type: DataType::Fp32,
        bias: None,
        epsilon: 0.0,
        weight_offset: 0.0,
        quant: Quant::None,
    };
    let fused = |norm| Call { collective: AllReduceRmsNorm, norm, ..good };
    let nvfp4 = Quant::Nvfp4 { scale: short.buffer(), block_scales: short.buffer() };
    let table = [
        (Call { dtype: DataType::Fp8, ..good }, "does not support fp8"),
        (Call { group: &pair, ..good }, "is not the channel's"),
        (Call { collective: Broadcast(1), ..good }, "root is not in the group"),
        (Call { output: short.buffer(), ..good }, "output has 4 bytes"),
        (Call { outer: usize::MAX, ..good }, "input has 8 bytes"),
        (Call { output: input.buffer(), ..good }, "output overlaps the input"),
        (Call { norm: Some(norm), ..good }, "a norm goes with"),
        (fused(None), "a norm goes with"),
        (fused(Some(norm)), "new residual overlaps the output"),
        (fused(Some(Norm { bias: Some(short.buffer()), ..norm })), "bias has 4 bytes"),
        (fused(Some(Norm { weight_type: DataType::Fp16, ..norm })), "weight is fp16"),
        (fused(Some(Norm { quant: nvfp4, ..norm })), "multiple of 16"),
    ];
    for (call, phrase) in table {
        channel.run(&good, Stream::DEFAULT).unwrap();
        // Twice, because a refused call must not count as checked.
        (0..2).for_each(|_| assert_fails(channel.run(&call, Stream::DEFAULT), &[phrase]));
    }
    assert_eq!(sum(&channel, 1, 2.0), Ok(2.0));
    assert_fails(join(&world, 2, 2), &["rank 2 of 2"]);
}

#[test]
fn a_repeated_call_is_refused_for_each_misplaced_tensor() {
    let world = thread_world(settings());
    let (channel, group) = (join(&world, 0, 1).unwrap(), Group::new(vec![0]).unwrap());
    let names =
        ["input", "residual", "weight", "bias", "scale", "output", "new residual", "block scales"];
    let lengths = [64, 64, 64, 64, 4, 8, 64, 1];
    let tensors = lengths.map(Tensor::unwritten);
    let run = |moved: usize, to: *const u8| {
        let mut buffers = tensors.each_ref().map(Tensor::buffer);
        // SAFETY: at its own address the tensor is valid. Elsewhere, or null, it is refused unread.
        buffers[moved] = unsafe { Buffer::new(to.cast(), lengths[moved]) };
        let [input, residual, weight, bias, scale, output, new_residual, block_scales] = buffers;
        let norm = Norm {
            residual,
            new_residual,
            weight,
            weight_type: DataType::Fp32,
            bias: Some(bias),
            epsilon: 1.0,
            weight_offset: 0.0,
            quant: Quant::Nvfp4 { scale, block_scales },
        };
        let call = Call::plain(AllReduceRmsNorm, DataType::Fp32, &group, [1, 16], input, output);
        channel.run(&Call { norm: Some(norm), ..call }, Stream::DEFAULT)
    };
    let address = |at: usize| tensors[at].buffer().address().cast_const();
    for (at, name) in names.into_iter().enumerate() {
        run(at, address(at)).unwrap();
        assert_fails(run(at, std::ptr::null()), &[&format!("the {name} is a null pointer")]);
        for other in (0..at).filter(|_| at >= 5) {
            // The shorter moves, so that it reaches no third tensor.
            let refused = match lengths[at] <= lengths[other] {
                true => run(at, address(other)),
                false => run(other, address(at)),
            };
            assert_fails(refused, &[&format!("the {name} overlaps the {}", names[other])]);
        }
    }
}
