"""The seconds of a model's first call with empty caches, under Inductor and under our backend.

Each is timed in a process of its own, with the machine to itself.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import torch

from benchmarks import measure, models

_CACHES = "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "FUSEWRIGHT_CACHE"
_BATCH = 8


def _first_call(model: models.Architecture, is_ours: bool) -> float:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as empty:
        os.environ.update({name: os.path.join(empty, name) for name in _CACHES})
        workload = models.workload(models.ROW, model, "encode", _BATCH, model.longest)
        args = workload.inputs(measure.DEVICE)
        start = time.perf_counter()
        (workload.ours if is_ours else workload.peers["Inductor"]).load()(*args)
        torch.cuda.synchronize()
        return time.perf_counter() - start


def main() -> None:
    known = {model.name: model for model in models.ARCHITECTURES}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", choices=known)
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        for name in parser.parse_args().models:
            theirs, ours = pool.map(_first_call, [known[name]] * 2, [False, True])
            print(f"{name}: Inductor {theirs:.1f} s, Fusewright {ours:.1f} s", flush=True)


if __name__ == "__main__":
    main()
