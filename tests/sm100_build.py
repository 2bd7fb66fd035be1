"""SM100 kernels with their PTX, and what their cubins say of registers."""

import re
from dataclasses import replace
from unittest import mock

from elftools.elf.elffile import ELFFile

from fusewright.backends.cute import CuteBackend, toolchain


class Keeping(CuteBackend):
    """Leaves the PTX and the cubin beside the source."""

    builds_in_pool = True

    def fingerprint(self, target):
        return f"{super().fingerprint(target)} kept"

    def build(self, source, library, target):
        options = f"{toolchain._options(target)} --keep-ptx --keep-cubin --dump-dir={source.parent}"
        with mock.patch.object(toolchain, "_options", lambda _: options):
            super().build(source, library, target)


class Built:
    def __init__(self, folder):
        self.ptx = next(folder.glob("*.ptx")).read_text()
        with next(folder.glob("*.cubin")).open("rb") as cubin:
            facts = ELFFile(cubin).get_section_by_name(".nv.info").data()
        self.registers, self.stack = (self._attribute(facts, code) for code in (0x2F, 0x12))

    @staticmethod
    def _attribute(facts, code):
        """Each is a tag, a length, the kernel's symbol and a value."""
        (value,) = re.findall(bytes([4, code, 8, 0]) + b".\0\0\0(....)", facts, re.DOTALL)
        return int.from_bytes(value, "little")


def build(lowered):
    """Each kernel and variant, with what was built for it."""
    lowered._context = replace(lowered._context, backend=Keeping())
    folders = [path.parent for path in lowered.compile()._libraries.values()]
    by_source = {(folder / "kernel.py").read_text(): folder for folder in folders}
    for kernel in lowered._program.kernels:
        for variant in kernel.variants:
            yield kernel, variant, Built(by_source[lowered._source(kernel, variant)])
