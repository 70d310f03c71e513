"""The values of small tensors that a model states."""

import numpy as np
import onnx_ir as ir

from mdtrt._dtypes import Array
from mdtrt.onnx._files import is_out_of_reach, is_small
from mdtrt.onnx._graphs import attributes, is_op


def stored(value: ir.Value) -> ir.TensorProtocol | None:
    """The tensor of an initializer or a Constant, unless a run may give it another value."""
    if value.is_graph_input():
        return None
    try:
        return ir.convenience.get_const_tensor(value)
    except (TypeError, ValueError):  # Whoever runs this Constant reports it.
        return None


def constant(value: ir.Value | None) -> Array | None:
    """The value of a small stored tensor, also after casts and reshapes."""
    steps = []
    while value is not None and is_op(value.producer(), "Cast", "Identity", "Reshape", "Unsqueeze"):
        steps.append(value.producer())
        value = next(iter(steps[-1].inputs), None)
    tensor = None if value is None else stored(value)
    if tensor is None or not is_small(tensor) or is_out_of_reach(tensor):
        return None
    try:
        array: Array = tensor.numpy()
        for node in reversed(steps):
            array = _apply(node, array)
    except (IndexError, KeyError, TypeError, ValueError):  # An operand is unknown, or is wrong.
        return None
    return array


def filled_with(value: ir.Value | None) -> float | None:
    """0 or 1, if a stored row of any length holds nothing else. No cast changes these."""
    while value is not None and is_op(value.producer(), "Cast", "Expand", "Identity", "Reshape"):
        value = next(iter(value.producer().inputs), None)
    if value is None:
        return None
    if is_op(value.producer(), "ConstantOfShape"):
        tensor = attributes(value.producer()).get("value", ir.tensor([0.0]))
    else:
        tensor = stored(value)
    if tensor is None or is_out_of_reach(tensor) or not tensor.dtype.is_floating_point():
        return None
    numbers = np.unique(tensor.numpy().astype(np.float64))
    if isinstance(tensor, ir.ExternalTensor):
        tensor.release()  # Each mapping holds a file open.
    return float(numbers[0]) if len(numbers) == 1 and numbers[0] in (0, 1) else None


def _apply(node: ir.Node, array: Array) -> Array:
    options = attributes(node)
    if node.op_type == "Identity":
        return array
    if node.op_type == "Cast":
        if (dtype := ir.DataType(options["to"])).bitwidth < 16:
            raise TypeError("NumPy does not saturate as ONNX does")
        return array.astype(dtype.numpy())
    given = np.asarray(options.get("axes") or constant(node.inputs[1]))
    numbers = [int(number) for number in given.reshape(-1)]
    if node.op_type == "Unsqueeze":
        return np.expand_dims(array, numbers)
    if not options.get("allowzero"):
        numbers = [length or array.shape[axis] for axis, length in enumerate(numbers)]
    return array.reshape(numbers)
