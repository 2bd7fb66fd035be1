import gc
import os

import pytest
import torch
from support import (
    NOT_RUN,
    ONLY_COMPILED,
    SLOW_WITHOUT_GPU,
    on_kernels,
    on_program,
    on_reference,
    on_triton,
)

from fusewright.conformance.suite import gpu_target
from fusewright.driver.simulated import Simulated
from fusewright.driver.traced import Traced
from fusewright.passes import choose
from fusewright.runtime.launcher import bind

# Triton reads this when it is imported.
os.environ["TRITON_INTERPRET"] = "0" if torch.cuda.is_available() else "1"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and gpu_target() != "sm90":
        pytest.skip("needs a Hopper GPU")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    ONLY_COMPILED.clear()
    yield
    if ONLY_COMPILED:
        pytest.skip(NOT_RUN)


@pytest.fixture(scope="session", autouse=True)
def shared_cache(tmp_path_factory):
    """The workers of one run share a cache, unless FUSEWRIGHT_CACHE brings kernels along."""
    base = tmp_path_factory.getbasetemp()
    folder = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    os.environ.setdefault("FUSEWRIGHT_CACHE", str(folder / "kernels"))
    torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def gpu_memory_returned():
    """The workers share one GPU, and a few tests take over ten gigabytes of it."""
    yield
    if torch.cuda.memory_reserved() > 1 << 30:
        gc.collect()
        torch.cuda.empty_cache()


@pytest.fixture(
    params=["reference", "program", pytest.param("sm90", marks=SLOW_WITHOUT_GPU), "triton"]
)
def run(request):
    """Calls a function on CPU tensors: as a Graph, as a Program, and as kernels.

    Without a GPU CuTe's are only compiled, which counts as skipped. Triton's are interpreted.
    """
    ways = {"reference": on_reference, "program": on_program, "sm90": on_kernels}
    return ways.get(request.param, on_triton)


@pytest.fixture
def as_programs(monkeypatch):
    """On the CPU, a Graph runs as Hopper's scheduled Program and not node by node."""

    def simulated(traced, call, symbols):
        op = Simulated(traced.lower(symbols, "sm90"))
        return bind(op.plan, op.functions, call, symbols)

    monkeypatch.setattr(Traced, "_on_reference", simulated)


@pytest.fixture
def one_variant(monkeypatch):
    """Without a GPU, build one variant of each kernel, for a test that is not about variants."""
    if gpu_target() is None:
        monkeypatch.setattr(choose, "_BUILDS", 1)
        monkeypatch.setattr(choose, "_FEWEST_VARIANTS", 1)


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEWRIGHT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"
