"""The `mdtrt` on PATH. The real command stays beside the library, which is how it finds it."""

import os
import signal
import sys

from mdtrt._error import Error
from mdtrt._files import command_path


def main() -> None:
    # Python ignores these, and the ranks would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    # These look for NVIDIA's libraries as this Python would. No rank is to inherit the choice.
    if sys.argv[1:2] in (["doctor"], ["bench"], ["tune"]):
        os.environ["MDTRT_PYTHON"] = sys.executable
    try:
        command = command_path()
        os.execv(command, [command, *sys.argv[1:]])
    except (Error, OSError) as error:
        sys.exit(f"mdtrt: error: {error}")
