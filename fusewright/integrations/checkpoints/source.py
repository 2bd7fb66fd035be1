"""The tensors of one layer, each checked against what its layout expects."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import torch

from fusewright.driver.quantized import Quantized
from fusewright.frontend.formats import Format
from fusewright.frontend.quantization import scale_shape
from fusewright.frontend.stored import unpacked
from fusewright.integrations.checkpoints.files import TensorFiles
from fusewright.ir.errors import FusewrightError

FLOATS = torch.bfloat16, torch.float16, torch.float32
MATRIX = None, None

_OF_ACTIVATIONS = ".input_", ".output_"
"""How the names of static scales of activations start. The weights do not depend on those."""
_OF_THE_CACHE = ".q_scale", ".k_scale", ".v_scale", ".kv_scale", ".k_bias", ".v_bias"
_OF_GPT_OSS = "_blocks", "_scales", "_bias"

_Shape = Sequence[Any]
"""Sizes, of which None stands for any."""


def _fits(shape: Sequence[int], wanted: _Shape) -> bool:
    pairs = zip(shape, wanted, strict=False)
    return len(shape) == len(wanted) and all(n in (None, size) for size, n in pairs)


class Source:
    """Tensors are named by their suffix after the layer's name, such as ".weight"."""

    def __init__(self, files: TensorFiles, name: str) -> None:
        self._files, self.name = files, name
        suffixes = (key.removeprefix(name) for key in files.paths if key.startswith(name))
        self._unread = {s for s in suffixes if s.startswith(".") or s in _OF_GPT_OSS}
        if not self._unread:
            raise FusewrightError(
                "The checkpoint has no such layer. Give a module's name, without `.weight`."
            )

    def __contains__(self, suffix: str) -> bool:
        return self.name + suffix in self._files.paths

    def error(self, suffix: str, problem: str) -> FusewrightError:
        return FusewrightError(f"`{self.name}{suffix}` {problem}")

    def take(self, suffix: str, dtypes: Collection[torch.dtype], *shapes: _Shape) -> torch.Tensor:
        """The tensor, which must have one of these types and one of these shapes."""
        tensor = self._files.read(self.name + suffix)
        self._unread.discard(suffix)
        if tensor.dtype not in dtypes or not any(_fits(tensor.shape, shape) for shape in shapes):
            types = " or ".join(map(str, dtypes))
            wanted = str(tuple(shapes[0])).replace("None", "any")
            raise self.error(
                suffix,
                f"is {tensor.dtype} of shape {tuple(tensor.shape)}, and the config implies {types} "
                f"of shape {wanted}. Check that the config belongs to these files.",
            )
        return tensor

    def number(self, suffix: str) -> torch.Tensor:
        return self.take(suffix, FLOATS, (), (1,)).float().reshape(())

    def scales(self, suffix: str, data: torch.Tensor, fmt: Format) -> torch.Tensor:
        """One scale for each block of the matrix `data`. Axes of 1 may be missing or added."""
        rows, cols = counts = scale_shape(unpacked(data.shape, data.dtype, fmt), fmt)
        shapes: list[_Shape] = [counts, (rows, 1, cols, 1)]
        if cols == 1:
            shapes += [(rows,), ()] if rows == 1 else [(rows,)]
        dtypes = FLOATS if fmt.scale_dtype == torch.float32 else (fmt.scale_dtype, torch.uint8)
        return self.take(suffix, dtypes, *shapes).reshape(shapes[0])

    def quantized(
        self, fmt: Format, data: str = ".weight", scale: str = ".weight_scale", **options: Any
    ) -> Quantized:
        """Weights whose two tensors are as `Quantized` takes them."""
        stored = torch.uint8 if fmt.element == torch.float4_e2m1fn_x2 else fmt.element
        elements = self.take(data, [stored], MATRIX)
        return Quantized(elements, self.scales(scale, elements, fmt), fmt, **options)

    def bias(self, shape: _Shape, suffix: str = ".bias") -> torch.Tensor | None:
        return self.take(suffix, FLOATS, shape) if suffix in self else None

    def check_all_read(self) -> None:
        """A tensor that the layout does not know may change what the others mean."""
        for suffix in sorted(self._unread):
            if not suffix.startswith(_OF_ACTIVATIONS) and suffix not in _OF_THE_CACHE:
                raise self.error(
                    suffix,
                    "is no part of a layout that Fusewright reads. Take the layer's tensors with "
                    "`Checkpoint.tensor`, and decode them in a fused function.",
                )
