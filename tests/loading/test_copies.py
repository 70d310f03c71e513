"""Two copies of the library in one process act as one."""

import re
import shutil
import subprocess

import pytest
from test_loading import CHECKOUT, FLAVOURS, LIBRARY, run

EXPORTED = [
    *dict.fromkeys(re.findall(r"\b(mdtrt_\w+)\(", (CHECKOUT / "shim/include/mdtrt.h").read_text())),
    *("getCreators", "setLoggerFinder", "initTrtLlmPlugins"),
]

REFUSE = """
def refuse(registry):
    creator = registry.get_creator("AllReduce", "1", "mdtrt")
    trt = tensorrt()
    creator.create_plugin("no fields", trt.PluginFieldCollection([]), trt.TensorRTPhase.BUILD)
"""


@pytest.fixture
def copy(tmp_path):
    """Under another name, as when TensorRT unpacks the library that a plan carries."""
    return str(shutil.copy(LIBRARY, tmp_path / "unpacked"))


def stand_in(folder, names):
    """A first copy whose functions only note their names."""
    functions = (f'long {name}(void) {{ called = "{name}"; return 0; }}' for name in names)
    path = folder / "first.so"
    command = ["cc", "-shared", "-fPIC", "-Wl,-soname,libmdtrt.so", "-o", path, "-xc", "-"]
    subprocess.run(command, input="\n".join(["char* called;", *functions]), text=True, check=True)
    return str(path)


def test_a_builders_registry_gets_the_first_copys_creators(copy):
    code = f"""{REFUSE}
first = ctypes.CDLL(LIBRARY)
builder = tensorrt().Builder(tensorrt().Logger())
local = builder.get_plugin_registry()
assert local.load_library({copy!r}) is not None
assert has_plugins(local) and has_plugins(tensorrt().get_plugin_registry())
refuse(local)
assert "no fields" in last_error(first)
"""
    assert "only one copy" not in run(code, "builder")


@pytest.mark.parametrize("flavour", FLAVOURS)
def test_either_copy_sees_the_others_errors(flavour, copy):
    code = f"""{REFUSE}
first, later = ctypes.CDLL({copy!r}), ctypes.CDLL(LIBRARY)
registry = tensorrt().get_plugin_registry()
assert later.mdtrt_register() == 0 and has_plugins(registry)
assert registry.load_library(LIBRARY) is not None and has_plugins(registry)
refuse(registry)
assert "no fields" in last_error(first) and "no fields" in last_error(later)
assert later.mdtrt_check() == 0
assert first.mdtrt_world_abort(None, b"given up") == 0
assert later.mdtrt_check() == 3 and last_error(later) == "given up"
"""
    assert "only one copy" not in run(code, flavour)


def test_every_function_of_a_later_copy_goes_to_the_first(tmp_path):
    code = f"""
        first, later = ctypes.CDLL({stand_in(tmp_path, EXPORTED)!r}), ctypes.CDLL(LIBRARY)
        called = ctypes.c_char_p.in_dll(first, "called")
        assert called.value == b"mdtrt_register"
        for name in {EXPORTED!r}:
            later[name](ctypes.byref(ctypes.c_int()) if name == "getCreators" else None)
            assert called.value.decode() == name, name
    """
    assert run(code) == ""


def test_a_function_that_an_older_first_copy_lacks_fails(tmp_path):
    first = stand_in(tmp_path, ["mdtrt_version", "mdtrt_register"])
    log = run(f"ctypes.CDLL({first!r}); assert ctypes.CDLL(LIBRARY).mdtrt_check() == 2")
    assert f"{first} was loaded first, and is too old to have mdtrt_check" in log
