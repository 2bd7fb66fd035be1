"""`Checkpoint`, which finds a layer's tensors and the reader for their layout."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from fusewright.integrations.checkpoints import compressed, floats, gptq
from fusewright.integrations.checkpoints.files import Config, TensorFiles
from fusewright.integrations.checkpoints.layer import Layer, Shard, joined, sharded
from fusewright.integrations.checkpoints.source import FLOATS, MATRIX, Source
from fusewright.ir.errors import FusewrightError
from fusewright.pytrees import map_leaves

_READERS = {
    "gptq": gptq.read_gptq,
    "awq": gptq.read_awq,
    "compressed-tensors": compressed.read,
    "modelopt": floats.read_modelopt,
    "mxfp4": floats.read_gpt_oss,
    "fp8": floats.read_fp8,
}
"""By the config's `quant_method`."""


@contextlib.contextmanager
def _naming(name: object) -> Iterator[None]:
    try:
        yield
    except FusewrightError as problem:
        raise FusewrightError(f"Cannot read `{name}`. {problem.message}") from None


class Checkpoint:
    """A folder of safetensors files and their config. Tensors are read when they are asked for."""

    def __init__(self, folder: str | os.PathLike[str], device: str | torch.device = "cpu") -> None:
        path = Path(folder).expanduser()
        self._files, self._config, self._device = TensorFiles(path), Config(path), device

    def _on_device(self, part: Any) -> Any:
        """A dense copy, which keeps neither the file nor the other shards in memory."""
        if not isinstance(part, torch.Tensor):
            return part
        return part.to(self._device, memory_format=torch.contiguous_format, copy=True)

    def tensor(self, name: str) -> torch.Tensor:
        """One tensor as it is stored, such as a norm's gain or a static scale of activations."""
        tensor: torch.Tensor = self._on_device(self._files.read(name))
        return tensor

    def _whole(self, name: str) -> Layer:
        source = Source(self._files, name)
        if ".weight" in source and self._files.read(f"{name}.weight").dtype in FLOATS:
            weight = source.take(".weight", FLOATS, MATRIX)
            layer = Layer(weight, source.bias(weight.shape[:1]))
        elif reader := _READERS.get(self._config.method):
            layer = reader(source, self._config)
        else:
            raise FusewrightError(
                f"It has no plain `weight`, and the config's `quant_method` is "
                f"{self._config.method}. Fusewright reads {', '.join(_READERS)}."
            )
        source.check_all_read()
        return layer

    def _read(self, names: Any, rows: Shard, columns: Shard) -> Layer:
        if isinstance(names, str):
            with _naming(names):
                return sharded(self._whole(names), rows, columns)
        if not isinstance(names, Sequence) or not names:
            raise FusewrightError(f"Give a layer's name or a list of them, and not {names!r}.")
        layers = [self._read(name, rows, columns) for name in names]
        with _naming(names if len(names) <= 3 else [names[0], "...", names[-1]]):
            return joined(layers, stacked=not isinstance(names[0], str))

    def layer(
        self,
        names: str | Sequence[str] | Sequence[Sequence[str]],
        *,
        rows: Shard = (0, 1),
        columns: Shard = (0, 1),
    ) -> Layer:
        """A linear layer, with weights of (N, K). A list of names joins the rows of those layers.

        A list of such lists, one for each expert, gives weights of (E, N, K). `rows=(i, n)` keeps
        the i-th of n equal parts of each named layer's N, and `columns` does so for K.
        """
        layer: Layer = map_leaves(self._read(names, rows, columns), self._on_device)
        return layer
