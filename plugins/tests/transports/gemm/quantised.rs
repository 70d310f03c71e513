//! FP8 with a scale for each row, and NVFP4.

use mdtrt_comm::DataType::{Bf16, Fp4, Fp8, Fp16, Fp32};

use super::Gemm;
use crate::cuda::{generation, trace};
use crate::job::{Job, Transport, note, tests};

tests!(row_scales_and_nvfp4_match_fp64: host, peer, shm, nccl);
fn row_scales_and_nvfp4_match_fp64(transport: Transport) {
    let kinds = [(Fp8, [true; 2]), (Fp8, [true, false]), (Fp8, [false, true]), (Fp4, [false; 2])];
    Job::new(transport, 2).run(|rank| {
        rank.meet(&[0, 1]);
        let mut seed = 0;
        for (operand_type, per_row) in kinds {
            let odd = if operand_type == Fp8 { [5, 0, 48] } else { [5, 48, 101] };
            for mkh in [[0, 32, 48], [1, 32, 48], [7, 16, 48], [300, 160, 272], odd] {
                for dtype in [Fp32, Fp16, Bf16] {
                    seed += 1;
                    let gemm = Gemm::new(seed % 2 == 0, (operand_type, dtype), mkh, &[1, 0]);
                    let mut gemm = Gemm { per_row, ..gemm };
                    (gemm.case.seed, gemm.case.norm.has_bias) = (seed, seed % 5 < 2);
                    gemm.check(rank, transport != Transport::Host);
                }
            }
            // Several tiles each way, or several chunks.
            if transport != Transport::Host && per_row[0] == per_row[1] {
                let gemm = Gemm::new(false, (operand_type, Bf16), [3900, 16, 4112], &[0, 1]);
                Gemm { per_row, ..gemm }.check(rank, true);
            }
        }
    });
}

tests!(nvfp4_is_dequantised_only_before_blackwell: peer);
fn nvfp4_is_dequantised_only_before_blackwell(transport: Transport) {
    Job::new(transport, 1).run_alone(|rank| {
        for (operand_type, per_row) in [(Fp4, [false; 2]), (Fp8, [true; 2])] {
            let gemm = Gemm::new(false, (operand_type, Bf16), [300, 160, 272], &[0]);
            let gemm = Gemm { per_row, ..gemm };
            gemm.check(rank, false);
            let ((mut plugin, staged), stream) = (gemm.stage(rank), rank.stream());
            let work = trace(stream, || staged.enqueue(&mut plugin, stream).unwrap());
            note(format_args!("{operand_type}: {work:?}"));
            let has = |name: &str| work.iter().any(|it| it == name);
            let due = [generation() < 10, generation() >= 10].map(|it| it && operand_type == Fp4);
            assert_eq!([has("dequantize"), has("swizzle")], due, "{work:?}");
        }
    });
}
