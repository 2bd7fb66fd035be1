"""A static check of the SM100 skeleton's synchronisation, which needs no GPU and no compiler.

`trace` lists what each warp does, and `order` finds the accesses that nothing orders.
"""

from sm100_protocol.order import Machine, Violation
from sm100_protocol.trace import trace

__all__ = ["Machine", "Violation", "trace"]
