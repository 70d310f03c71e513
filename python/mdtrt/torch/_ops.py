"""torch.ops.mdtrt.*: the plugins as ops."""

import dataclasses
from typing import Any

import torch
from torch.fx import Node

from mdtrt._error import Error
from mdtrt.torch import _groups, _watchdog
from mdtrt.torch._internals import treat_as_collectives
from mdtrt.torch._operations import OPERATIONS, Call, Operation
from mdtrt.torch._tensors import enqueue, trace
from mdtrt.torch._unfused import run_unfused


def _run(call: Call) -> list[torch.Tensor]:
    device, binding = _device(call), _groups.current()
    if device.type not in ("cpu", "cuda"):
        raise Error(f"{call.operation.name} runs on cpu and cuda, not on {device.type}")
    if device.type == "cuda":
        if call.from_torch:
            _watchdog.note_ours(binding, call.fields)
        return enqueue(binding.plugin("gpu", call), list(call.inputs.values()), device)
    if not call.from_torch:
        return enqueue(binding.plugin("host", call), list(call.inputs.values()), device)
    with _watchdog.waiting_in_ours(binding, call.fields) as count:
        own: Any = call.fields["tag"]
        fields = call.fields | {"tag": own ^ count}
        return run_unfused(binding, dataclasses.replace(call, fields=fields))


def _trace(call: Call) -> list[torch.Tensor]:
    return trace(call.plugin(), list(call.inputs.values()), _device(call))


def _device(call: Call) -> torch.device:
    tensors = [*call.inputs.values(), *call.unread]
    if not tensors:
        return torch.device(call.device or torch.get_default_device())
    if len(devices := {tensor.device for tensor in tensors}) > 1:
        names = " and ".join(sorted(map(str, devices)))
        raise Error(f"{call.operation.name} was given tensors on {names}; move them to one device")
    device: torch.device = devices.pop()
    if call.device and torch.device(call.device) not in (device, torch.device(device.type)):
        raise Error(f"{call.operation.name} gives its result on {device}; leave out `device`")
    return device


def _define(operation: Operation) -> Any:
    def returned(outputs: list[torch.Tensor]) -> Any:
        return outputs if operation.returns_list else outputs[0]

    torch.library.custom_op(
        f"mdtrt::{operation.name}",
        lambda *args, **kwargs: returned(_run(operation.bind(args, kwargs))),
        mutates_args=(),
        schema=operation.signature,
        # The result does not follow from the inputs. Every tracer and constant folder, also
        # Torch-TensorRT's, takes this tag to mean that it may not run the op while compiling.
        tags=[torch.Tag.nondeterministic_seeded],
    ).register_fake(lambda *args, **kwargs: returned(_trace(operation.bind(args, kwargs))))
    # The other ranks wait for a collective even where nothing reads its result.
    return torch.fx.node.has_side_effect(op_of(operation))


def op_of(operation: Operation) -> Any:
    return getattr(torch.ops.mdtrt, operation.name).default


def call_of(node: Node) -> Call:
    """The arguments of a node that calls one of our ops."""
    return OPS[node.target].bind(node.args, node.kwargs)


OPS: dict[Any, Operation] = {_define(operation): operation for operation in OPERATIONS.values()}
treat_as_collectives(set(OPS))
