"""Building the ranks' engines with TensorRT."""

import subprocess
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from mdtrt._capi import interruptibly
from mdtrt._error import Error
from mdtrt._files import command_path
from mdtrt._tensorrt import import_tensorrt, load


def require_tensorrt() -> Any:
    """The TensorRT module, with our plugins registered."""
    load()
    tensorrt = import_tensorrt()
    if not tensorrt:
        raise Error(
            "TensorRT is not installed; `pip install tensorrt`, or build with --no-engines",
            "environment",
        )
    return tensorrt


class EngineBuilder:
    """Made before any long work, so that a TensorRT that cannot build says so at once."""

    def __init__(self) -> None:
        self._trt = trt = require_tensorrt()
        self.version = f"{trt.__name__} {trt.__version__}"
        self._logger = trt.Logger(trt.Logger.ERROR)
        try:
            self._builder = trt.Builder(self._logger)
        except TypeError as error:  # How the bindings report a null builder.
            raise Error(
                f"{self.version} cannot build on this machine, as its log above explains; "
                "--no-engines writes only the ONNX models",
                "environment",
            ) from error

    def build(self, model: Path, plan: Path, shapes: Mapping[str, Sequence[Sequence[int]]]) -> None:
        """`shapes` has the least, the usual and the largest shape of each dynamic input."""
        trt, builder = self._trt, self._builder
        strongly_typed = trt.NetworkDefinitionCreationFlag.__members__.get("STRONGLY_TYPED")
        network = builder.create_network(0 if strongly_typed is None else 1 << int(strongly_typed))
        parser = trt.OnnxParser(network, self._logger)
        if not parser.parse_from_file(str(model)):
            causes = "; ".join(str(parser.get_error(index)) for index in range(parser.num_errors))
            raise Error(f"{self.version} cannot parse {model.name}: {causes}")

        config = builder.create_builder_config()
        if shapes:
            profile = builder.create_optimization_profile()
            for name, bounds in shapes.items():
                profile.set_shape(name, *bounds)
            config.add_optimization_profile(profile)
        config.clear_flag(trt.BuilderFlag.TF32)
        engine = interruptibly(lambda: builder.build_serialized_network(network, config))
        if engine is None:
            raise Error(f"{self.version} failed to build {plan.name}; its log is above")
        plan.write_bytes(engine)


def inspect_engines(plans: Iterable[Path]) -> None:
    """Raises unless the ranks' engines fit together."""
    engines = [plan.resolve() for plan in plans]
    result = subprocess.run([command_path(), "inspect", *engines], capture_output=True, text=True)
    if result.returncode:
        raise Error(f"`mdtrt inspect` rejects the engines:\n{result.stdout}{result.stderr}")
