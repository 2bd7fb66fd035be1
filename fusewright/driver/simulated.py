"""A scheduled Program on the CPU: the real launcher, with the reference in place of each kernel."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from fusewright.backends.reference import ReferenceKernel
from fusewright.driver.lowered import Lowered
from fusewright.ir.backend import Function
from fusewright.ir.kernels import Kernel, Variant
from fusewright.runtime.call import Call
from fusewright.runtime.dispatch import Dispatcher, Runner
from fusewright.runtime.guards import match
from fusewright.runtime.launcher import bind
from fusewright.runtime.plan import make_plan


class Simulated(Dispatcher):
    def __init__(self, lowered: Lowered) -> None:
        super().__init__()
        self.functions: dict[str, Function] = {}
        self.plan = make_plan(lowered._interface, lowered._program, "cpu", self._build)

    def _build(self, kernel: Kernel, variant: Variant) -> str:
        name = str(len(self.functions))
        self.functions[name] = ReferenceKernel(kernel, variant)
        return name

    def _prepare(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Runner:
        interface = self.plan.interface
        call = Call(interface.name, interface.signature, args, kwargs)
        assert call.device().type == "cpu"
        return bind(self.plan, self.functions, call, match(call, interface))
