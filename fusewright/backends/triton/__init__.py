"""The Triton backend, for any NVIDIA GPU. Importing it imports no compiler: only loading does."""

from __future__ import annotations

from fusewright.backends.triton import toolchain
from fusewright.backends.triton.attention import AttentionTemplate
from fusewright.backends.triton.gemm import GemmTemplate
from fusewright.backends.triton.row import RowTemplate
from fusewright.ir.backend import Function, Templates
from fusewright.ir.kernels import AttentionKernel, GemmKernel, RowKernel
from fusewright.ir.ops import OPTIONAL
from fusewright.ir.target import Target


class TritonBackend:
    name = "triton"
    source_suffix = ".py"
    optional_ops = OPTIONAL

    def serves(self, target: Target) -> bool:
        return True

    def templates(self, target: Target) -> Templates:
        return {
            RowKernel: RowTemplate,
            GemmKernel: GemmTemplate,
            AttentionKernel: AttentionTemplate,
        }

    def device(self) -> str:
        return "cpu" if toolchain.interprets() else "cuda"

    def load(self, source: str, target: Target) -> Function:
        return toolchain.load(source, target)
