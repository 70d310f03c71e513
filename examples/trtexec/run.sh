#!/bin/sh
# From one ONNX model to the timing of its engines on RANKS GPUs, in the current folder:
#   run.sh [RANKS]
# It needs mdtrt, polygraphy and onnx-graphsurgeon from pip, and trtexec on PATH.
set -eux
ranks=${1:-2}

python "$(dirname "$0")/block.py"
polygraphy multi-device shard block.onnx --one-shot --parallelism TP --nb-rank "$ranks" -o block.onnx
python -m mdtrt.onnx --world-size "$ranks" "block_tp${ranks}_rank{rank}.onnx" 'rank{rank}.onnx'
mdtrt trtexec -n "$ranks" -- --onnx='rank{rank}.onnx' --saveEngine='rank{rank}.plan' --skipInference
mdtrt inspect $(seq -f 'rank%g.plan' 0 $((ranks - 1)))
mdtrt trtexec -n "$ranks" -- --loadEngine='rank{rank}.plan'
