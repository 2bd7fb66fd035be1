"""What a call passes to each kernel, with made-up addresses that are the same in every run."""

import torch
from torch.overrides import TorchFunctionMode


class _MadeUpAddresses(TorchFunctionMode):
    """Storage n starts at n * 10**12. The arguments come first, then what the call allocates."""

    def __init__(self, args):
        super().__init__()
        self.tensors = list(filter(torch.is_tensor, args))

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch.Tensor.data_ptr:
            number = next(n for n, known in enumerate(self.tensors, 1) if known is args[0])
            return number * 10**12 + args[0].storage_offset() * args[0].itemsize
        result = func(*args, **(kwargs or {}))
        if func in (torch.empty, torch.empty_strided):
            self.tensors.append(result)
        return result


class Recorder(dict):
    """Stands in for a plan's functions, and notes their arguments in place of running them."""

    def __missing__(self, library):
        return lambda *arguments: self.launches.append([library, *arguments])

    def launches_of(self, op, layouts):
        """Call `op` on numbers, and on tensors given as [dtype, shape, strides, offset]."""
        args = [_tensor(*layout) if isinstance(layout, list) else layout for layout in layouts]
        self.launches = []
        with _MadeUpAddresses(args):
            op(*args)
        return self.launches


def _tensor(dtype, shape, strides, offset):
    length = offset + 1 + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
    whole = torch.empty(max(length, 1), dtype=getattr(torch, dtype))
    return whole.as_strided(shape, strides, offset)
