"""The error that the verifiers raise."""

from __future__ import annotations

from fusewright.ir.graph import Node


class InvalidIR(Exception):
    """A broken rule. In parsed text that is the author's mistake, after a pass it is ours."""

    def __init__(self, rule: str, node: Node | None = None) -> None:
        super().__init__(rule if node is None else f"{node.op}: {rule}")
        self.node = node


def require(holds: bool, rule: str, node: Node | None = None) -> None:
    if not holds:
        raise InvalidIR(rule, node)
