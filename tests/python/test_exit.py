"""Programs that end with their worlds alive, or die."""

import textwrap
import time
from pathlib import Path

import pytest

import mdtrt
from mdtrt._files import command_path
from support import ROOT, python, run

# Ten times what exiting, or noticing a death, may take.
LIMIT = 20

MET = """
import os, signal, sys, threading, time, mdtrt
world = mdtrt.World(memory="host").__enter__()
plugin, other = (
    mdtrt.Plugin("AllReduce", {"world_size": 2, "reduce_op": "sum", "channel": it}) for it in (0, 1)
)
call = lambda plugin: plugin.enqueue(*[[mdtrt.Tensor("fp32", (0,))]] * 2)
call(plugin)
"""

C_PROGRAM = """
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include "mdtrt.h"

static int files_in_main;

static int open_files(void) {
  int count = 0;
  for (int file = 0; file < 256; ++file) count += fcntl(file, F_GETFD) != -1;
  return count;
}

// This runs after the main thread's locals are gone, when CUDA and the logger may be too.
static void at_exit(void) {
  if (open_files() != files_in_main) fputs("exit tore the world down", stderr);
  // A static destructor may still call the library, and may fail.
  if (mdtrt_world_set_current(NULL) != MDTRT_OK ||
      mdtrt_world_rebind(NULL, NULL) != MDTRT_ERROR_INVALID || !mdtrt_last_error())
    fputs("a call during exit went wrong", stderr);
}

static void* destroy(void* world) {
  mdtrt_world_destroy(world);
  return NULL;
}

int main(void) {
  mdtrt_world_config config = MDTRT_WORLD_CONFIG_INIT;
  config.memory = MDTRT_MEMORY_HOST;
  int32_t size = 2;
  mdtrt_field field = {"world_size", &size, MDTRT_FIELD_INT32, 1};
  mdtrt_world* world;
  mdtrt_plugin* plugin;
  int failed = mdtrt_world_create(&config, &world) || mdtrt_world_set_current(world) ||
               mdtrt_plugin_create("AllGather", "layer", &field, 1, &plugin) ||
               mdtrt_world_connect(world, -1, NULL);
  if (ONLY_CURRENT && !failed) {
    pthread_t other;
    mdtrt_plugin_destroy(plugin);
    failed = pthread_create(&other, NULL, destroy, world) || pthread_join(other, NULL);
  }
  files_in_main = open_files();
  atexit(at_exit);
  struct timespec now;
  timespec_get(&now, TIME_UTC);
  printf("%ld.%09ld\\n", (long)now.tv_sec, now.tv_nsec);
  fputs(mdtrt_last_error(), stderr);
  return failed;
}
"""


def assert_prompt_and_silent(result):
    """Each rank printed the time at which it returned."""
    took = time.time() - max(float(line.split()[-1]) for line in result.stdout.splitlines())
    print(f"exiting took {took:.3f} s")
    assert took < LIMIT
    assert result.stderr == ""


@pytest.mark.parametrize(
    "last",
    [
        "pass",
        # Rank 1 never comes to this meeting.
        "if sys.argv[1] == '0': "
        "threading.Thread(target=call, args=[other], daemon=True).start(); time.sleep(0.1)",
    ],
    ids=["idle", "meeting"],
)
def test_a_python_script_just_returns(last):
    assert_prompt_and_silent(python("-c", f"{MET}{last}\nprint(time.time())", "{rank}", ranks=2))


@pytest.mark.parametrize("only_current", [0, 1], ids=["handles", "only the current world"])
def test_a_c_program_just_returns(tmp_path, only_current):
    source, program = tmp_path / "main.c", tmp_path / "main"
    source.write_text(C_PROGRAM)
    library = mdtrt.library_path()
    flags = [f"-I{ROOT}/shim/include", f"-Wl,-rpath,{Path(library).parent}"]
    run("cc", source, library, *flags, "-pthread", f"-DONLY_CURRENT={only_current}", "-o", program)
    assert_prompt_and_silent(run(command_path(), "run", "-n", 2, "--", program))


def test_a_death_raises_no_sigpipe_and_is_not_hidden_by_a_forked_worker(monkeypatch):
    monkeypatch.setenv("MDTRT_TIMEOUT", str(LIMIT))
    script = """
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # As in a C program.
        if sys.argv[1] == "1":
            if os.fork() == 0:
                signal.pause()
            os._exit(0)  # With no goodbye, and a status that stops no other rank.
        call(plugin)
    """
    result = python("-c", MET + textwrap.dedent(script), "{rank}", ranks=2, status=1)
    assert "rank 1 has exited" in result.stderr


def test_a_crash_leaves_no_file(tmp_path, monkeypatch):
    for variable in ["HOME", "TMPDIR", "XDG_RUNTIME_DIR"]:
        monkeypatch.setenv(variable, str(tmp_path))

    def files():
        return {*tmp_path.iterdir(), *Path("/dev/shm").iterdir(), *Path("/tmp").glob("*mdtrt*")}

    before = files()
    python("-c", f"{MET}os.kill(os.getpid(), signal.SIGKILL)", ranks=2, status=137, cwd=tmp_path)
    assert files() <= before
