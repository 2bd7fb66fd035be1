"""Random chains of views, reductions and arithmetic around a GEMM keep their value when lowered."""

import random

import pytest
import torch
from support import like_pytorch

import fusewright as fw


def random_step(rng, values, lib):
    x = rng.choice(values[-4:])
    rank = x.ndim
    if rank == 0:
        return x + rng.choice(values)
    axis = rng.randrange(rank)
    choice = rng.randrange(11)
    if choice == 0:
        return x.permute(rng.sample(range(rank), rank))
    if choice == 1:
        return x.flatten(axis) if rng.random() < 0.5 else x.flatten(0, axis)
    if choice == 2 and x.shape[axis] % 2 == 0:
        return x.unflatten(axis, rng.choice([(2, -1), (-1, 2)]))
    if choice == 3 and x.shape[axis] > 1:
        return x[(slice(None),) * axis + (slice(rng.randrange(2), None, rng.choice([1, 2, 3])),)]
    if choice == 4 and x.shape[-1] % 2 == 0:
        a, b = rng.choice([x.chunk(2, -1), (x[..., ::2], x[..., 1::2])])
        return lib.maximum(a, b + 1)
    if choice == 5:
        return rng.choice([x.sum, x.amax])(axis, keepdim=rng.random() < 0.5) * 1
    if choice == 6:
        return x - x.amin(axis, keepdim=True)
    if choice == 7 and rank < 4:
        return rng.choice([lib.cat, lib.stack])([x * 1, -x], axis)
    if choice == 8 and rank >= 2:
        narrow = x.clamp(-3, 3).to(torch.bfloat16)
        return narrow @ narrow.mT if lib is fw else narrow.double() @ narrow.double().mT
    alike = [y for y in values if y.ndim == rank and all(map(same_size, x.shape, y.shape))]
    return x + 2 * rng.choice(alike) + lib.arange(x.shape[-1])


def same_size(a, b):
    return int(repr(a).split()[0]) == int(repr(b).split()[0])


@pytest.mark.parametrize("seed", range(150))
def test_random_graph(seed):
    def fn(x, w, out, lib=fw):
        rng = random.Random(seed)
        values = [out * 1, x @ w.T]
        for _ in range(rng.randrange(2, 9)):
            values.append(random_step(rng, values, lib))
        if rng.random() < 0.3:
            out.copy_(values[1] + values[-1].amax())
        return values[-1], rng.choice(values)

    # Whole numbers keep every step exact, so the comparison is too.
    x, w, out = (torch.randint(-2, 3, shape) for shape in ((2, 6, 8), (12, 8), (2, 6, 12)))
    args = x.bfloat16(), w.bfloat16(), out.float()
    like_pytorch(lambda x, w, out: fn(x, w, out), *args, oracle=lambda *a: fn(*a, lib=torch))
