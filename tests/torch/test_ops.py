"""The ops' signatures, which saved programs and users' code hold."""

import pytest
import torch

import mdtrt.torch  # noqa: F401

_PLACE = "int[] group=[], int tag=0, int channel=0"
_NORM = 'float epsilon, float weight_offset=0., str quant="none"'
_SCALES = "Tensor? a_scale=None, Tensor? w_scale=None"
RELEASED = [
    f"all_reduce(Tensor x, *, int world_size, str reduce_op, {_PLACE}) -> Tensor",
    f"all_gather(Tensor x, *, int world_size, int axis=0, {_PLACE}) -> Tensor",
    f"reduce_scatter(Tensor x, *, int world_size, str reduce_op, int axis=0, {_PLACE}) -> Tensor",
    f"all_to_all(Tensor x, *, int world_size, int axis=0, {_PLACE}) -> Tensor",
    f"broadcast(Tensor x, *, int world_size, int root=-1, {_PLACE}) -> Tensor",
    f"reduce_to_root(Tensor x, *, int world_size, str reduce_op, int root=-1, {_PLACE}) -> Tensor",
    f"gather_to_root(Tensor x, *, int world_size, int root=-1, int axis=0, {_PLACE}) -> Tensor",
    f"scatter_from_root(Tensor x, *, int world_size, int root=-1, int axis=0, {_PLACE}) -> Tensor",
    "all_reduce_rms_norm(Tensor x, Tensor residual, Tensor weight, Tensor? bias=None, "
    f"Tensor? scale=None, *, int world_size, {_NORM}, {_PLACE}) -> Tensor[]",
    f"gemm_all_reduce(Tensor a, Tensor w, {_SCALES}, Tensor? bias=None, *, int world_size, "
    f'str output_type="auto", {_PLACE}) -> Tensor',
    f"gemm_all_reduce_rms_norm(Tensor a, Tensor w, Tensor residual, Tensor weight, {_SCALES}, "
    'Tensor? bias=None, Tensor? scale=None, *, int world_size, str output_type="auto", '
    f"{_NORM}, {_PLACE}) -> Tensor[]",
    "dequantize(Tensor q, Tensor scale, Tensor? block_scales, ScalarType dtype) -> Tensor",
]


def described(arguments):
    return [
        (it.name, str(it.real_type), it.kwarg_only, it.has_default_value(), it.default_value)
        for it in arguments
    ]


@pytest.mark.parametrize("text", RELEASED, ids=lambda text: text.partition("(")[0])
def test_a_released_signature_only_gains_arguments_that_have_defaults(text):
    old = torch._C.parse_schema(text)
    new = getattr(torch.ops.mdtrt, old.name).default._schema
    positional = sum(not it.kwarg_only for it in old.arguments)
    assert described(new.arguments[:positional]) == described(old.arguments[:positional])
    names = {it.name for it in old.arguments}
    kept = [it for it in new.arguments if it.name in names]
    assert sorted(described(kept)) == sorted(described(old.arguments))
    assert all(it.has_default_value() for it in new.arguments if it.name not in names)
    assert described(new.returns) == described(old.returns)
