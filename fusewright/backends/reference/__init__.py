"""Runs a Graph, or the kernels of a scheduled Program, on the CPU with PyTorch."""

from fusewright.backends.reference.graph import run_graph
from fusewright.backends.reference.kernel import ReferenceKernel

__all__ = ["ReferenceKernel", "run_graph"]
