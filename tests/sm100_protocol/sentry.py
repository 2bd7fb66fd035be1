"""`sentryward`'s verdict on the PTX of a kernel whose MMAs belong to one block."""

import json
import re
from unittest import mock

import sentryward
from sm100_build import Built, Keeping

from fusewright.backends.cute.device.control import ptx
from fusewright.backends.cute.gemm.device import sm100
from fusewright.backends.cute.gemm.device.kernel import launcher
from fusewright.driver.self_tests import _symbols, make_self_test


class Checked:
    """Every argument is kept as a parameter, so that their numbers are known."""

    def __init__(self, lowered, kernel, variant, folder):
        self.lowered, self.kernel, self.variant, self.folder = lowered, kernel, variant, folder
        (source := folder / "kernel.py").write_text(lowered._source(kernel, variant))
        with mock.patch.object(sm100, "launch", self._launch):
            Keeping().build(source, folder / "kernel.so", lowered._context.target)
        self.ptx = Built(folder).ptx

    def _launch(self, describe, arguments, sm_count, stream):
        def described(*given):
            self.given = given
            return describe(*given)

        def kernel(problem):
            self.skeleton = skeleton = sm100.Kernel(problem)
            run = skeleton.run
            skeleton.run = lambda: (ptx("/* kept */", (), *self.given), run())
            return skeleton

        launcher(kernel)(described, arguments, sm_count, stream)

    def _box_lines(self, tensor_map):
        """One of A's maps is sized at launch, to the rows of the last tile."""
        if isinstance(tensor_map.lines, int):
            return tensor_map.lines
        symbols = _symbols(self.lowered._program, self.kernel, self.lowered._symbols)
        return self.kernel.extents_at(symbols).m % self.variant.schedule.tile[0]

    def _configuration(self):
        """The problem of the check at first use. One persistent block takes all of its tiles."""
        lowered, skeleton = self.lowered, self.skeleton
        constants = lowered._context.template(self.kernel).constants()
        problem = lowered._program, self.kernel, self.variant, lowered._symbols, constants.values()
        arguments = list(enumerate(make_self_test(*problem).arguments))
        maps = [
            {
                "parameter": len(arguments) + number,
                "object": f"matrix{number}",
                "element_type": f"u{8 * (size := tensor_map.memory.dtype.size)}",
                "global_shape": [1024, 1024],
                "coordinate_strides_bytes": [size, 1024 * size],
                "box_shape": [tensor_map.width // size, self._box_lines(tensor_map)],
                "swizzle": f"{tensor_map.width}B",
                "element_strides": [1, 1],
                "interleave": "none",
                "oob_fill": "zero",
            }
            for number, tensor_map in enumerate(skeleton.maps)
        ]
        return {
            "schema": "spverify.kernel-input/v1",
            "launch": {
                "grid_dim": [1, 1, 1],
                "cluster_dim": [1, 1, 1],
                "block_dim": [skeleton.threads, 1, 1],
                "dynamic_shared_bytes": skeleton.gemm.shared_bytes,
            },
            "declarations": [
                {"parameter": number, "type": "pointer", "object": f"buffer{number}"}
                for number, value in arguments
                if not isinstance(value, int)
            ],
            "arguments": [
                {"parameter": number, "type": "u64", "value": value}
                for number, value in arguments
                if isinstance(value, int)
            ],
            "tma_descriptors": maps,
        }

    def verdict(self, text):
        (self.folder / "input.json").write_text(json.dumps(self._configuration()))
        # It loses track of the address of tensor memory in a shuffle that only makes it uniform.
        for address in re.findall(r"ld\.shared\.b32 (%r\d+)", text):
            shuffle = rf"shfl\.sync\.idx\.b32\s+(%r\d+), {address}, 0, 31, -1"
            text = re.sub(shuffle, rf"mov.b32 \1, {address}", text)
        # It also loses the address of a tensor map in a prefetch, which is only a hint.
        text = re.sub(r"prefetch\.tensormap[^;]*;", "", text)
        (self.folder / "checked.ptx").write_text(text)
        files = self.folder / "checked.ptx", self.folder / "input.json"
        return sentryward.verify(files[0], input=files[1], timeout_seconds=300)
