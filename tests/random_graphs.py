"""A Hypothesis generator of functions as a PyTorch user writes them, and of their arguments.

Each function also runs in eager PyTorch, in float64 and with the same strides. It branches on its
sizes as it goes, so calls with other sizes test the guards too.
"""

import itertools
from dataclasses import dataclass, replace

import torch
from hypothesis import strategies as st

import fusewright as fw
from fusewright.conformance.case import assert_close, poisoned

LAYOUTS = {
    "dense": lambda t: t.clone(),
    "transposed": lambda t: t.mT.contiguous().mT,
    "misaligned": lambda t: torch.cat([t.flatten()[:1], t.flatten()])[1:].view(t.shape),
    "padded": lambda t: torch.cat([t, t[..., :3]], -1)[..., : t.shape[-1]],
    "stepped": lambda t: t.repeat_interleave(2, -1)[..., ::2],
}


@dataclass(frozen=True)
class Step:
    """Each method makes a value from `x`, or gives None where it does not suit `x`."""

    x: object
    earlier: list
    axis: int
    choice: int
    lib: object

    def along(self, key):
        return (slice(None),) * self.axis + (key,)

    def wide(self, x):
        return x.to(torch.float32 if self.lib is fw else torch.float64)

    def transpose(self):
        return self.x.transpose(self.axis, self.choice % self.x.ndim)

    def flatten(self):
        return self.x.flatten(self.axis) if self.choice % 2 else self.x.flatten(0, self.axis)

    def unflatten(self):
        if (length := self.x.shape[self.axis]) % 2 == 0:
            return self.x.unflatten(
                self.axis, (2, length // 2) if self.choice % 2 else (length // 2, 2)
            )

    def slice(self):
        return self.x[self.along(slice(self.choice % 2, None, 1 + self.choice % 3))]

    def tail(self):
        """Its length is a difference of two sizes, and may be 0."""
        other = self.earlier[0].shape[self.choice % 2]
        return self.x[self.along(slice(other, None))]

    def gate(self):
        x = self.x
        if x.shape[-1] % 2 == 0:
            a, b = x.chunk(2, -1) if self.choice % 2 else (x[..., ::2], x[..., 1::2])
            return self.lib.maximum(a, b + 1)

    def reduce(self):
        x = self.x
        fold = x.sum if self.choice % 3 or x.shape[self.axis] == 0 else x.amax
        return fold(self.axis, keepdim=self.choice % 2 == 0) * 1

    def centre(self):
        if self.x.shape[self.axis] > 0:
            return self.x - self.x.amin(self.axis, keepdim=True)

    def reduce_twice(self):
        x = self.x
        first = tuple({self.axis, self.choice % x.ndim})
        return (x.clamp(-3, 3) - x.clamp(-1, 1).sum(first, keepdim=True)).sum(
            self.choice // 2 % x.ndim
        )

    def blocks(self):
        if (width := self.x.shape[-1]) % (block := 2 ** (1 + self.choice)) == 0:
            blocks = self.x.unflatten(-1, (width // block, block))
            return (blocks - blocks.amax(-1, keepdim=True)).flatten(-2)

    def turn(self):
        if (width := self.x.shape[-1]) % (head := 4 << self.choice) == 0:
            a, b = self.x.unflatten(-1, (width // head, head)).chunk(2, -1)
            return self.lib.cat([a - b, a + 2 * b], -1).flatten(-2)

    def turn_a_part(self):
        if (width := self.x.shape[-1]) % (head := 8 << self.choice) == 0:
            parts = self.x.unflatten(-1, (width // head, head)).split([2, 2, head - 4], -1)
            return self.lib.cat([parts[0] - parts[1], parts[0] * 2, parts[2]], -1).flatten(-2)

    def ranges(self):
        x, lib = self.x, self.lib
        if (width := x.shape[-1]) > (seam := 32 << self.choice % 3):
            return lib.cat([x[..., :seam] * 2, x[..., seam:] + lib.arange(width - seam)], -1)

    def join(self):
        if self.x.ndim < 4 and self.x.shape.numel() < 50_000:
            join = self.lib.cat if self.choice % 2 else self.lib.stack
            return join([self.x * 1, -self.x], self.axis)

    def gather(self):
        if self.x.shape[0] > 0:
            return self.x[(self.lib.arange(3) * self.choice) % self.x.shape[0]]

    def take(self):
        if (length := self.x.shape[self.axis]) > 0:
            if self.choice % 2:
                return self.x[self.along((self.lib.arange(3) * self.choice) % length)]
            return self.x.gather(self.axis, self.x.clamp(0, 99).to(torch.int64) % length)

    def search(self):
        x, axis = self.x, self.axis
        if x.shape[axis] > 0:
            values, at = (x.max if self.choice % 2 else x.min)(axis, keepdim=True)
            return values + x.gather(axis, at) + at if self.choice % 3 else self.wide(at)

    def best(self):
        x, axis = self.x, self.axis
        if x.shape[axis] >= (k := 1 + self.choice % 3):
            if self.lib is fw:
                values, at = x.topk(k, axis, largest=self.choice % 2 == 0)
            else:  # PyTorch's own `topk` breaks ties in no stated order.
                ordered = x.sort(dim=axis, descending=self.choice % 2 == 0, stable=True)
                values, at = (each.narrow(axis, 0, k) * 1 for each in ordered)
            return values + x.gather(axis, at)

    def running_total(self):
        return self.x.clamp(-3, 3).cumsum(self.axis)

    def truth(self):
        test = (self.x > 0).any if self.choice % 2 else self.x.all
        return self.wide(test(self.axis, keepdim=self.choice < 3))

    def rounding(self):
        quarters = self.x / 4
        return [quarters.floor, quarters.ceil, quarters.round][self.choice % 3]()

    def matmul(self):
        x = self.x
        if x.ndim >= 2 and x.shape[:-1].numel() * x.shape[-2] < 50_000:
            narrow = x.clamp(-3, 3).to(torch.bfloat16 if self.lib is fw else torch.float64)
            return narrow @ narrow.mT

    def two_matmuls(self):
        if (first := self.matmul()) is not None:
            return first - replace(self, x=self.x[..., :1] + 1).matmul() * (1 + self.choice)

    def update(self):
        """A write through a view, which earlier values may share."""
        part = self.x[self.along(slice(self.choice % 2, None if self.choice < 4 else 2))]
        part *= -1
        part += self.choice
        return self.x

    def view_or_copy(self):
        """Strides decide whether this write reaches `x`."""
        y = self.x.contiguous() if self.choice % 2 else self.x.flatten(self.axis)
        y += 1
        return y

    def logic(self):
        x = self.x
        mask = (x > 0) + (x < -1) if self.choice % 2 else (x > 0) * (x < 2)
        if x.shape[self.axis] > 0:
            mask = mask ^ ~(mask.amax if self.choice % 3 else mask.amin)(self.axis, keepdim=True)
        return self.lib.where(mask, x, 1 - x)

    def integers(self):
        n = self.x.clamp(0, 15).to(torch.int32)
        byte = ~(n.to(torch.uint8) >> 1)
        choices = [2**n, 3 ** (n // 2), (n - 7) // -2, (n - 7) % 3, 1 << n, byte]
        return self.wide(choices[self.choice])

    def mix(self):
        alike = [y for y in self.earlier if y.ndim == self.x.ndim and y.shape == self.x.shape]
        return self.x + 2 * alike[self.choice % len(alike)] + self.lib.arange(self.x.shape[-1])


KINDS = [name for name in vars(Step) if name[0] != "_" and name not in ("along", "wide")]


def grouped(x, w, offsets):
    product = x.new_zeros(len(x), w.shape[-1])
    for group, (start, end) in enumerate(itertools.pairwise(offsets)):
        product[start:end] = x[start:end] @ w[group]
    return product


@dataclass(frozen=True)
class Call:
    shape: tuple[int, int, int, int]
    layouts: tuple[str, str, str]

    def arguments(self, exact=False):
        """Whole numbers keep every step exact."""
        batch, m, n, k = self.shape
        torch.manual_seed(0)
        x, w, out = (torch.randint(-2, 3, s) for s in ((batch, m, k), (3, n, k), (batch, m, n)))
        offsets = torch.randint(batch * m + 1, [4]).sort().values.int()
        types = [torch.float64] * 3 if exact else [torch.bfloat16, torch.bfloat16, torch.float32]
        placed = zip(self.layouts, (x, w, out), types, strict=True)
        return [*(LAYOUTS[name](t.to(dtype)) for name, t, dtype in placed), offsets]


@dataclass(frozen=True)
class Problem:
    calls: list[Call]
    product: str
    steps: list[tuple[str, int, int, int]]
    second: int
    writes: bool

    def multiplied(self, x, w, offsets, lib):
        if self.product == "grouped":
            multiply = fw.grouped_matmul if lib is fw else grouped
            return multiply(x.flatten(0, 1), w.mT, offsets).unflatten(0, x.shape[:2])
        return x @ (w[: x.shape[0]] if self.product == "batched" else w[0]).mT

    def compute(self, x, w, out, offsets, lib):
        values = [out, self.multiplied(x, w, offsets, lib)]
        for kind, back, axis, choice in self.steps:
            x = values[-1 - back % len(values)]
            if not x.ndim:
                values.append(-x)
                continue
            step = Step(x, values, axis % x.ndim, choice, lib)
            made = getattr(step, kind)()
            values.append(step.mix() if made is None else made)
        if self.writes:
            out.copy_(values[1] + values[-1].clamp(-1, 1).sum())
        return values[-1], values[self.second % len(values)]

    def traced(self, x, w, out, offsets):
        return self.compute(x, w, out, offsets, fw)

    def check(self, run, call):
        args, exact = call.arguments(), call.arguments(exact=True)
        with poisoned():
            results = run(*args)
        expected = self.compute(*exact, torch)
        for got, want in zip((*results, *args), (*expected, *exact), strict=True):
            assert_close(got, want)


@st.composite
def calls(draw):
    """The later calls keep N and K, so that they may share the first one's trace."""
    batch, rows = st.sampled_from([2, 1, 3, 0]), st.sampled_from([6, 1, 37, 130, 4, 0])
    fixed = draw(st.sampled_from([12, 1, 7, 64, 192])), draw(st.sampled_from([8, 1, 67]))
    layouts = st.tuples(*[st.sampled_from(list(LAYOUTS))] * 3)
    call = st.builds(Call, st.tuples(batch, rows, *map(st.just, fixed)), layouts)
    return draw(st.lists(call, min_size=1, max_size=3))


SMALL = st.integers(0, 5)
PROBLEMS = st.builds(
    Problem,
    calls(),
    st.sampled_from(["plain", "batched", "grouped"]),
    st.lists(
        st.tuples(st.sampled_from(KINDS), st.integers(0, 2), SMALL, SMALL), min_size=2, max_size=8
    ),
    st.integers(0, 9),
    st.booleans(),
)
