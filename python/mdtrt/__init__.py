"""Multi-GPU collectives for TensorRT engines: Python glue over libmdtrt.so."""

from mdtrt._capi import check
from mdtrt._error import Error
from mdtrt._files import library_path
from mdtrt._network import add_layer
from mdtrt._plugin import Plugin, Tensor
from mdtrt._tensorrt import load
from mdtrt._world import World

__all__ = ["Error", "Plugin", "Tensor", "World", "add_layer", "check", "library_path", "load"]
