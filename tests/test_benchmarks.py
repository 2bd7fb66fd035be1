import json
import subprocess
import sys

import pytest
from support import ROOT

from benchmarks import report, rows
from benchmarks.measure import TRITON


@pytest.mark.parametrize("workload", rows.WORKLOADS, ids=lambda workload: workload.label)
def test_a_row_workload_is_one_kernel_without_a_workspace(workload):
    program = workload.ours.lower(*workload.inputs("meta"))._program
    (kernel,) = program.kernels
    assert not program.temporaries
    assert not any(p and p.copy for variant in kernel.variants for p in variant.packings)


@pytest.mark.gpu
def test_each_workload_can_have_a_process_and_a_time_limit(tmp_path):
    def benchmark(seconds):
        flags = ["--rows", "masked-softmax", "--skip", "Inductor", TRITON, "--timeout", seconds]
        command = [
            sys.executable,
            "-m",
            "benchmarks",
            *flags,
            "--output",
            tmp_path,
            "--commit",
            "x",
        ]
        return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)

    late = benchmark("0.01")
    assert late.returncode and "did not finish" in late.stderr and not any(tmp_path.iterdir())
    assert benchmark("300").returncode == 0
    (results,) = (json.loads(path.read_bytes()) for path in tmp_path.iterdir())
    assert results["rows"]["masked-softmax"]["workloads"][0]["us"] > 0


def test_the_docs_show_the_stored_results():
    assert report.PAGE.read_text("utf-8") == report.current_page()
    assert report.CHART.read_text("utf-8") == report.current_chart()
