import pytest

from benchmarks import report, rows


@pytest.mark.parametrize("workload", rows.WORKLOADS, ids=lambda workload: workload.label)
def test_a_row_workload_is_one_kernel_without_a_workspace(workload):
    program = workload.ours.lower(*workload.inputs("meta"))._program
    (kernel,) = program.kernels
    assert not program.temporaries
    assert not any(p and p.copy for variant in kernel.variants for p in variant.packings)


def test_the_docs_show_the_stored_results():
    assert report.PAGE.read_text("utf-8") == report.current_page()
    assert report.CHART.read_text("utf-8") == report.current_chart()
