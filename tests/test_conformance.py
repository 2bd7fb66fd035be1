"""The shipped cases: on the reference, compiled, and run where there is a GPU."""

import contextlib
import dataclasses
import os
import time

import pytest
import torch
from support import NOT_RUN, sampled

from fusewright.conformance.case import assert_close
from fusewright.conformance.cases import CASES
from fusewright.conformance.isolation import Isolated, NoResult
from fusewright.conformance.suite import Job, gpu_target, run_case
from fusewright.driver.simulated import Simulated


@pytest.mark.parametrize("name", [name for name in CASES if not CASES[name].reassociate])
def test_on_cpu_tensors(name):
    case = CASES[name]
    case.check(case.fused(), "cpu")


@pytest.mark.parametrize("name", sampled(CASES, 12))
def test_the_program_on_the_reference(name):
    CASES[name].check(Simulated(CASES[name].lower("sm90")), "cpu")


@pytest.mark.parametrize("name", sampled(CASES, 41))
def test_on_sm90(name):
    outcome = run_case(CASES[name], Job())
    if gpu_target() != "sm90":
        assert outcome == "compiled, not run"
        pytest.skip(NOT_RUN)
    assert outcome == "passed on the GPU"


def test_a_call_that_hangs_or_dies_costs_only_its_process():
    with contextlib.closing(Isolated()) as process:
        assert process.call(60, divmod, 7, 2) == (3, 1)
        assert process.call(60, os.getpid) == process.call(60, os.getpid) != os.getpid()
        with pytest.raises(NoResult, match=r"no result in 0\.2 s"):
            process.call(0.2, time.sleep, 60)
        with pytest.raises(NoResult, match="died"):
            process.call(60, os._exit, 1)


def test_a_wrong_result_fails():
    case = CASES["long-k"]
    slightly_off = dataclasses.replace(case, fn=lambda x, w: x @ w.T * 1.001)
    with pytest.raises(AssertionError, match="result 0 is wrong"):
        run_case(slightly_off, Job(backend="reference"))


def test_an_unwritten_result_fails():
    with pytest.raises(AssertionError, match="nan for"):
        CASES["long-k"].check(lambda x, w: torch.empty(len(x), len(w)), "cpu")


def test_one_rounding_is_allowed_and_two_are_not():
    exact = torch.tensor([1 + 2**-8], dtype=torch.float64)
    assert_close(torch.tensor([1.0]).bfloat16(), exact)
    with pytest.raises(AssertionError):
        assert_close(torch.tensor([1 + 2**-6]).bfloat16(), exact)
