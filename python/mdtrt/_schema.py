"""The operations, as the library describes them."""

import dataclasses
import functools
import json
from typing import Literal

from mdtrt import _capi
from mdtrt._plugin import FieldValue


@dataclasses.dataclass(frozen=True)
class Field:
    name: str
    type: Literal["int", "float", "str", "ints"]
    required: bool
    # None if the field is required, or if its default follows from other fields or from the name.
    default: FieldValue | None


@dataclasses.dataclass(frozen=True)
class Input:
    name: str
    optional: bool
    # The field that is 1 when the input is given, if there is one.
    flag: str | None


@dataclasses.dataclass(frozen=True)
class Operation:
    name: str
    fields: tuple[Field, ...]
    # Every tensor that it may have, in order, without `after` and the token.
    inputs: tuple[Input, ...]
    outputs: tuple[str, ...]


@functools.cache
def operations() -> dict[str, Operation]:
    """Every operation, by name."""
    return {
        it["name"]: Operation(
            it["name"],
            tuple(Field(**field) for field in it["fields"]),
            tuple(Input(**tensor) for tensor in it["inputs"]),
            tuple(it["outputs"]),
        )
        for it in json.loads(_capi.library().mdtrt_schema())
    }
