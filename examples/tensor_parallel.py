"""A SwiGLU MLP whose weights are sharded over two ranks, with DTensor.

Kernels only see one device, so `local_map` hands the fused function each rank's shards. With two
GPUs the ranks run kernels. Otherwise, or with `--cpu`, they compile those and run the reference.
"""

import sys
import tempfile

import torch
import torch.distributed as dist
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.experimental import local_map

import fusewright as fw

RANKS, TOKENS, HIDDEN, FFN = 2, 48, 64, 128


@fw.fuse(batch_invariant=True)
def mlp(x, gate, up, down):
    """The result stays in fp32, so that it is rounded only after the ranks have added theirs."""
    return (fw.silu(x @ gate.T) * (x @ up.T)).to(x.dtype) @ down.T


PLACEMENTS = [Replicate()], [Shard(0)], [Shard(0)], [Shard(1)]
sharded_mlp = local_map(mlp, out_placements=[Partial()], in_placements=PLACEMENTS)


def run(rank, device, meeting):
    if device == "cuda":
        torch.cuda.set_device(rank)
    backend = "nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, f"file://{meeting}", rank=rank, world_size=RANKS)
    mesh = init_device_mesh(device, (RANKS,))

    torch.manual_seed(0)
    shapes = (TOKENS, HIDDEN), (FFN, HIDDEN), (FFN, HIDDEN), (HIDDEN, FFN)
    whole = [(torch.randn(shape) / 4).to(device, torch.bfloat16) for shape in shapes]
    shards = [distribute_tensor(t, mesh, at) for t, at in zip(whole, PLACEMENTS, strict=True)]

    # The ranks share one cache: whichever comes first builds a kernel, and the other waits for it.
    mlp.lower(*(shard.to_local() for shard in shards)).compile()
    y = sharded_mlp(*shards).full_tensor().to(torch.bfloat16)

    x, gate, up, down = (t.double() for t in whole)
    exact = (torch.nn.functional.silu(x @ gate.T) * (x @ up.T)) @ down.T
    print(f"rank {rank} on {device}: error {(y - exact).norm() / exact.norm():.1e}\n", end="")
    dist.destroy_process_group()


if __name__ == "__main__":
    on_gpus = torch.cuda.device_count() >= RANKS and "--cpu" not in sys.argv
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run, ("cuda" if on_gpus else "cpu", f"{folder}/meet"), RANKS)
