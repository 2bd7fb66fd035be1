"""Fine-tune a small language model under FSDP2, with fused blocks and a fused head.

Only the forward functions are written here. FSDP2 gathers each module's weights before its call, so
a fused function sees plain tensors. With two GPUs the ranks run kernels. Otherwise, or with
`--cpu`, they run the reference.
"""

import copy
import sys
import tempfile

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn import functional

import fusewright as fw

RANKS, TOKENS, VOCABULARY, HIDDEN, FFN, STEPS = 2, 64, 512, 64, 128, 12


def block(x, gain, gate_up, down):
    normed = functional.rms_norm(x, x.shape[-1:], gain, eps=1e-6).to(x.dtype)
    gate, up = (normed @ gate_up.T).chunk(2, dim=-1)
    return (x + (functional.silu(gate) * up).to(x.dtype) @ down.T).to(x.dtype)


def head(x, weight, targets):
    return functional.cross_entropy((x @ weight.T).float(), targets)


class Layer(nn.Module):
    def __init__(self, fn, *weights):
        super().__init__()
        self.fn, self.weights = fn, nn.ParameterList(weights)

    def forward(self, x, *rest):
        return self.fn(x, *self.weights, *rest)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        shapes = (2 * FFN, HIDDEN), (HIDDEN, FFN)
        self.embedding = nn.Embedding(VOCABULARY, HIDDEN)
        self.blocks = nn.Sequential(
            *(
                Layer(block, torch.ones(HIDDEN), *(torch.randn(n) / 12 for n in shapes))
                for _ in "ab"
            )
        )
        self.head = Layer(head, torch.randn(VOCABULARY, HIDDEN) / 12)

    def forward(self, tokens, targets):
        return self.head(self.blocks(self.embedding(tokens)), targets)


def losses(model, tokens):
    """The model learns to name the token that is seven times its input."""
    optimiser = torch.optim.AdamW(model.parameters(), lr=5e-3)
    for _ in range(STEPS):
        optimiser.zero_grad()
        loss = model(tokens, tokens * 7 % VOCABULARY)
        loss.backward()
        optimiser.step()
        yield loss.detach()


def run(rank, device, meeting):
    if device == "cuda":
        torch.cuda.set_device(rank)
    backend = "nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, f"file://{meeting}", rank=rank, world_size=RANKS)
    mesh = init_device_mesh(device, (RANKS,))

    torch.manual_seed(0)
    model, tokens = Model().to(device), torch.arange(TOKENS, device=device)
    expected = torch.stack(list(losses(copy.deepcopy(model), tokens)))

    fused = {fn: fw.fuse(fn) for fn in (block, head)}
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    for layer in (*model.blocks, model.head):
        layer.fn = fused[layer.fn]
        fully_shard(layer, mesh=mesh, mp_policy=policy)
    fully_shard(model, mesh=mesh, mp_policy=policy)

    curve = torch.stack(list(losses(model, tokens.chunk(RANKS)[rank]))) / RANKS
    dist.all_reduce(curve)
    if rank == 0:
        gap = (curve - expected).abs().max()
        print(f"loss {curve[0]:.3f} to {curve[-1]:.3f}; largest gap to fp32 PyTorch {gap:.1e}")
    dist.destroy_process_group()


if __name__ == "__main__":
    on_gpus = torch.cuda.device_count() >= RANKS and "--cpu" not in sys.argv
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run, ("cuda" if on_gpus else "cpu", f"{folder}/meet"), RANKS)
