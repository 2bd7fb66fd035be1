"""Programs from `torch.export` that call fused functions."""

import pytest
import torch
from support import ROOT, bf16, output_of, python
from torch.export import Dim, export

import fusewright as fw
from fusewright.conformance.case import assert_close


@fw.fuse(reassociate=True)
def project(x, w, scale):
    return (fw.rms_norm(x, eps=scale).to(x.dtype) @ w.T).to(x.dtype)


@fw.fuse
def add_and_quantise(total, x):
    total += x
    return fw.quantize(total, fw.FP8_1x128, layout="column"), total.sum(0)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.w = torch.nn.Parameter(bf16(256, 64))

    def forward(self, x, total):
        codes, sums = add_and_quantise(total, project(x, self.w, 0.5))
        return codes.data.view(torch.uint8), codes.scale, sums


def exported(strict):
    model, rows = Model(), {0: Dim("rows", min=2)}
    example = bf16(8, 64), torch.ones(8, 256)
    return model, export(model, example, dynamic_shapes=(rows, rows), strict=strict)


@pytest.mark.usefixtures("as_programs")
@pytest.mark.parametrize("strict", [False, True])
def test_it_runs_at_other_sizes_and_keeps_its_writes_when_made_functional(strict):
    model, program = exported(strict)
    x, totals = bf16(133, 64), torch.randn(133, 256).repeat(3, 1, 1)
    with torch.no_grad():
        want = model(x, totals[0])
        for each, total in zip((program, program.run_decompositions({})), totals[1:], strict=True):
            assert all(map(torch.equal, each.module()(x, total), want)) and total.equal(totals[0])


def test_it_loads_in_a_process_without_its_source(tmp_path):
    model, program = exported(strict=False)
    x, total = bf16(5, 64), torch.zeros(5, 256)
    with torch.no_grad():
        torch.save((x, model(x, total), total), tmp_path / "expected")
    torch.export.save(program, tmp_path / "model.pt2")
    script = """
        import sys, torch, fusewright

        x, results, after = torch.load(sys.argv[1] + "/expected")
        module, total = torch.export.load(sys.argv[1] + "/model.pt2").module(), after * 0
        with torch.no_grad():
            print(all(map(torch.equal, module(x, total), results)), total.equal(after))
    """
    assert output_of(python(script, tmp_path)) == "True True"


def test_a_backward_pass_through_it_is_an_error():
    _, program = exported(strict=False)
    with pytest.raises(RuntimeError, match="grad"):
        program.module()(bf16(8, 64), torch.ones(8, 256))[2].sum().backward()


def test_the_schemas_that_stored_programs_use():
    rest = "Tensor[] read, float[] scalars, str graph, "
    rest += "bool batch_invariant, bool reassociate, str? backend)"
    ops = torch.ops.fusewright.graph.default, torch.ops.fusewright.graph_.default
    assert [str(op._schema) for op in ops] == [
        f"fusewright::graph({rest} -> Tensor[]",
        f"fusewright::graph_(Tensor(a!)[] written, {rest} -> ()",
    ]
    text, q = (ROOT / "tests/fixtures/graph-v3-attention.txt").read_text("utf-8"), bf16(2, 1, 32)
    assert_close(ops[0]([q, q, q], [], text, False, False, None)[0], q.double())
