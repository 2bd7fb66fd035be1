"""Trigonometry, rounding and powers, each element against PyTorch in float64."""

import math
import re

import pytest
import torch
from eager import function
from emulator import Emulated
from support import on_reference, output_of, python

import fusewright as fw
from fusewright.conformance.cases import CASES
from fusewright.conformance.cases.primitives import SPECIAL, every_float

UNARY = "sin", "cos", "log1p", "expm1", "floor", "ceil", "round"


def assert_within_ulps(got, exact, ulps):
    """Each element is held to its own size. Zeros must have the right sign."""
    want, tiny = exact.float(), torch.finfo(torch.float32).tiny
    assert got.dtype == torch.float32
    error = ulps * 2**-23
    torch.testing.assert_close(got, want, rtol=error, atol=error * tiny, equal_nan=True)
    assert torch.equal(got[exact == 0].signbit(), want[exact == 0].signbit())


def test_functions_of_one_argument_over_all_floats(run):
    x = every_float([8, 256], torch.default_generator)
    results = run(lambda x: [getattr(fw, name)(x) for name in UNARY], x)
    for name, got in zip(UNARY, results, strict=True):
        assert_within_ulps(got, getattr(x.double(), name)(), 2 if name in UNARY[:4] else 0)


def test_an_erf_beside_a_constant_is_exact_to_the_digits_of_that_constant(run):
    x = torch.cat(
        [SPECIAL, torch.linspace(-7, 7, 8191), every_float([1, 256], torch.default_generator)[0]]
    )
    got = run(lambda x: (0.5 + 0.5 * x.erf(), x.erf() - 1, x.erf() + 1e-9), x)
    exact = x.double().erf()
    for own, want in zip(got, (0.5 + 0.5 * exact, exact - 1), strict=False):
        torch.testing.assert_close(own.double(), want, rtol=0, atol=2**-21, equal_nan=True)
    assert_within_ulps(got[2][x > 0], exact[x > 0] + 1e-9, 4)


def test_sines_next_to_multiples_of_a_right_angle(run):
    # No float is nearer to a multiple of pi / 2 than the first of these.
    hardest = 16367173 * 2.0 ** torch.arange(72.0, 80)
    x = torch.cat([hardest, (torch.arange(4096, dtype=torch.float64) * math.pi / 2).float()])
    sine, cosine = run(lambda x: (x.sin(), x.cos()), x)
    assert_within_ulps(sine, x.double().sin(), 2)
    assert_within_ulps(cosine, x.double().cos(), 2)


def test_powers_over_the_whole_range_of_results(run):
    anywhere = every_float([1, 4096], torch.default_generator)[0]
    base = torch.cat([anywhere, torch.rand(4096) * 2, 1 + torch.randn(4096) * 1e-5])
    exponent = (torch.rand_like(base) * 320 - 160) / base.abs().log2()
    exponent[::2] = exponent[::2].round()
    got = run(lambda x, y: x**y, base, exponent)
    assert_within_ulps(got, base.double() ** exponent.double(), 4)


def test_every_pair_of_special_values_as_a_power(run):
    got = run(lambda x, y: x[:, None] ** y, SPECIAL, SPECIAL)
    assert_within_ulps(got, SPECIAL.double()[:, None] ** SPECIAL.double(), 4)


@pytest.mark.parametrize("number", [1.25, -2.75, 65, -101, 1e4, -2.0, 0.0, math.inf, math.nan])
def test_a_number_as_the_exponent_or_the_base(number):
    x = torch.cat([SPECIAL, torch.randn(100) * 3, torch.arange(-9.0, 9)])
    exact, wide = x.double(), torch.tensor(number, dtype=torch.float64)
    constants = on_reference(lambda x: (x.pow(number), fw.pow(number, x)), x)
    arguments = on_reference(lambda x, n: (x**n, n**x), x, float(number))
    for got in (constants, arguments):
        assert_within_ulps(got[0], exact**wide, 4)
        assert_within_ulps(got[1], wide**exact, 4)


@pytest.mark.parametrize("base", [-2, -0.75, math.inf, math.nan])
def test_a_constant_base_that_has_no_logarithm(base):
    assert_within_ulps(on_reference(lambda x: base**x, SPECIAL), base ** SPECIAL.double(), 4)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_integer_powers_wrap_as_in_pytorch(dtype):
    limits = torch.iinfo(dtype)
    small = torch.tensor([*range(-4, 70), 1 << 9, 1 << 20, limits.min, limits.max], dtype=dtype)
    x = torch.cat([small, torch.randint(limits.min, limits.max, (40,), dtype=dtype)])
    fn = function("return x[:, None] ** x, x ** 67, x ** x.clamp(0, 99).to(torch.uint8)")
    for got, want in zip(on_reference(fn, x), fn(x), strict=True):
        torch.testing.assert_close(got, want, rtol=0, atol=0)


@pytest.mark.parametrize(
    "body",
    [
        "x.round(decimals=2)",
        "(x * 500).round(decimals=-1)",
        "x.round(decimals=400)",
        "n.floor(), n.to(torch.int8).ceil(), n.round()",
        "n.sin(), n.abs().log1p(), n.abs() ** 1.5, x ** n, n ** x",
    ],
)
def test_types_and_decimals_are_pytorchs(body):
    fn = function(f"return [{body}]", "x, n")
    x, n = torch.arange(-40, 40) / 8, torch.arange(-40, 40)
    torch.testing.assert_close(on_reference(fn, x, n), fn(x, n), equal_nan=True)


def test_rounding_an_integer_makes_a_copy():
    def fn(n):
        n.floor().copy_(0)
        return n + 0

    assert on_reference(fn, torch.arange(3)).tolist() == [0, 1, 2]


@pytest.mark.parametrize("name", ["primitive-floor-ceil-round", "primitive-pow-special"])
def test_the_cpp_kernels_in_the_emulator(name):
    CASES[name].check(Emulated(CASES[name].lower("sm120")), "cpu")


@pytest.mark.exhaustive
def test_triton_compiles_them_without_approximations(tmp_path, monkeypatch):
    """Its interpreter never calls libdevice, so only a build shows that the calls are right."""
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    script = """
        import torch, fusewright as fw
        fn = lambda x: (x.sin().floor() + x.cos().ceil() + x.log1p().round() + x.expm1()) ** 1.5
        fw.fuse(fn).lower(torch.ones(()), target="sm89").compile()
    """
    output_of(python(script))
    code = "".join(path.read_text() for path in tmp_path.glob("*/fused.ptx"))
    assert "cvt.rpi.f32.f32" in code
    assert not re.search(r"(sin|cos|lg2)\.approx|cvt\.r.i\.ftz", code)
