"""The first half of a gated MLP as one kernel. Runs on a GPU if there is one."""

import torch

import fusewright as fw


@fw.fuse
def swiglu(x, w):
    gate, up = (x @ w.T).chunk(2, dim=-1)
    return (fw.silu(gate) * up).to(x.dtype)


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    x = torch.randn(512, 1024, dtype=torch.bfloat16, device=device)
    w = torch.randn(4096, 1024, dtype=torch.bfloat16, device=device)
    print(swiglu(x, w).shape)
    print(swiglu.lower(x, w).explain())
