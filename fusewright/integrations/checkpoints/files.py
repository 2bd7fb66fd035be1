"""The files of a checkpoint's folder: its quantisation config, and which file has each tensor."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import safetensors
import torch

from fusewright.ir.errors import FusewrightError

_T = TypeVar("_T")
_Settings = TypeVar("_Settings", bound=msgspec.Struct)
_Object = dict[str, Any]

_OWN_FILES = {
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "hf_quant_config.json": "modelopt",
}
"""The file in which each tool may keep its settings, beside config.json or in place of it."""
_AWQ_NAMES = {"w_bit": "bits", "q_group_size": "group_size"}


class _ModelConfig(msgspec.Struct):
    quantization_config: _Object | None = None
    compression_config: _Object | None = None
    text_config: _ModelConfig | None = None

    def settings(self) -> _Object:
        inner = self.text_config.settings() if self.text_config else {}
        return self.quantization_config or self.compression_config or inner


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, safetensors.SafetensorError) as problem:
        raise FusewrightError(f"{path} cannot be read: {problem}. Restore the file.") from None


def _read_json(path: Path, schema: type[_T]) -> _T:
    with _reading(path):
        return msgspec.convert(json.loads(path.read_bytes()), schema)


class Config:
    """The quantisation settings of all of a folder's config files."""

    def __init__(self, folder: Path) -> None:
        self._files: dict[str, _Object] = {}
        methods = []
        if (path := folder / "config.json").exists():
            self._files[path.name] = _read_json(path, _ModelConfig).settings()
        for name, method in _OWN_FILES.items():
            if (path := folder / name).exists():
                found = _read_json(path, _Object)
                found = inner if isinstance(inner := found.get("quantization"), dict) else found
                self._files[name] = {_AWQ_NAMES.get(key, key): item for key, item in found.items()}
                methods.append(method)
        self._implied = methods[0] if len(methods) == 1 else None

    def _setting(self, key: str) -> Any:
        given = {name: found[key] for name, found in self._files.items() if key in found}
        given = {name: value for name, value in given.items() if value is not None}
        if len({json.dumps(value, sort_keys=True).lower() for value in given.values()}) > 1:
            raise FusewrightError(f"The config files disagree on `{key}`: {given}. Correct one.")
        return next(iter(given.values()), None)

    @property
    def method(self) -> str:
        return str(self._setting("quant_method") or self._implied).lower()

    def read(self, schema: type[_Settings]) -> _Settings:
        """The settings that `schema` names. Its types list the values that we know."""
        fields = schema.__struct_fields__
        given = {key: value for key in fields if (value := self._setting(key)) is not None}
        return known(given, schema, " and ".join(self._files))


def known(settings: Mapping[str, Any], schema: type[_T], where: str) -> _T:
    try:
        return msgspec.convert(settings, schema)
    except msgspec.ValidationError as problem:
        raise FusewrightError(
            f"The settings in {where} are not those of a layout that Fusewright reads: {problem}."
        ) from None


class TensorFiles:
    """The tensors that the folder's index lists, or without one those of all its files."""

    def __init__(self, folder: Path) -> None:
        self.paths: dict[str, list[Path]] = {}
        if (index := folder / "model.safetensors.index.json").exists():
            names = _read_json(index, _Index).weight_map
            self.paths = {name: [folder / file] for name, file in names.items()}
        else:
            for path in sorted(folder.glob("[!.]*.safetensors")):
                with _reading(path), safetensors.safe_open(path, "pt") as file:
                    for name in file.keys():  # noqa: SIM118
                        self.paths.setdefault(name, []).append(path)
        if not self.paths:
            raise FusewrightError(f"{folder} has no safetensors files. Give a checkpoint's folder.")

    def read(self, name: str) -> torch.Tensor:
        if name not in self.paths:
            raise FusewrightError(f"The checkpoint has no tensor `{name}`.")
        path, *others = self.paths[name]
        if others:
            raise FusewrightError(f"`{name}` is in {path} and in {others[0]}. Remove one file.")
        with _reading(path), safetensors.safe_open(path, "pt") as file:
            tensor: torch.Tensor = file.get_tensor(name)
        return tensor
