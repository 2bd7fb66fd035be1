"""Runs emitted C++ on the CPU: the headers here replace the four that touch the hardware.

That tests the skeletons' indices and barrier protocol. It says nothing of memory ordering.
"""

import ctypes
import functools
import struct
import subprocess
from pathlib import Path

from fusewright.backends import cutlass_cpp
from fusewright.driver.simulated import Simulated
from fusewright.runtime import cache

FOLDERS = Path(__file__).parent, Path(cutlass_cpp.__file__).with_name("include")
FLAGS = "-x c++ -std=c++17 -O1 -shared -fPIC -fvisibility=hidden -fno-strict-aliasing -w"
COMPILER = ["g++", *FLAGS.split(), "-U_FORTIFY_SOURCE", *(f"-I{folder}" for folder in FOLDERS)]
SM_COUNT = 3


def _build(source, library):
    subprocess.run([*COMPILER, source, "-o", library], check=True)


def holds(source, condition):
    """Whether the C++ compiler finds `condition` true of a kernel's source."""
    checked = f"{source}\nstatic_assert({condition});\n"
    command = [*COMPILER, "-fsyntax-only", "-"]
    return subprocess.run(command, input=checked, text=True).returncode == 0


@functools.cache
def _headers():
    return "".join(f.read_text() for folder in FOLDERS for f in sorted(folder.rglob("*.cuh")))


def emulated(source):
    """A function that is called as a built kernel is."""
    recipe = cache.Recipe(source, ".cu", FLAGS + _headers(), None, _build)
    launch = ctypes.CDLL(str(cache.fetch(recipe))).launch

    def call(*arguments):
        given = [*arguments[:-2], SM_COUNT, 0]
        launch(struct.pack("".join("d" if isinstance(a, float) else "q" for a in given), *given))

    return call


class Emulated(Simulated):
    def __init__(self, lowered):
        self.lowered = lowered
        super().__init__(lowered)

    def _build(self, kernel, variant):
        source = self.lowered._source(kernel, variant)
        self.functions[source] = emulated(source)
        return source
