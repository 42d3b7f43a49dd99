"""A program that torch runs gets a report, and what the report did not look at is listed."""

import math
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import func, nn
from torch._higher_order_ops import associative_scan, scan
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops.out_dtype import out_dtype
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.utils.checkpoint import checkpoint

import fxlint
from tests.checking import line_of, only_warning, proven, warnings_in

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")

NESTED = "operations on a nested tensor"


@pytest.fixture
def x():
    return torch.randn(4, 4, generator=torch.Generator().manual_seed(0), requires_grad=True)


def safe(x):
    return x.tanh()


def risky(x):
    return x.relu().log()


def gaps(report):
    return {gap.detail for gap in report.unchecked}


def watched(function, *args):
    with fxlint.watch() as report:
        result = function(*args)
        if result.requires_grad:
            result.sum().backward()
    return report


def heads(x):
    return x.detach().repeat(1, 4).view(1, 1, 4, 16)


def jagged(x):
    return torch.nested.nested_tensor_from_jagged(x, torch.tensor([0, 1, 4]))


class OnlyCall(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.layer, self.step = nn.Linear(4, 4), step

    def __call__(self, x):
        return self.step(self.layer(x))


class Labelled(torch.Tensor):
    """A subclass that leaves every op to torch."""


class Wrapped(torch.Tensor):
    """A subclass that runs each op on the tensor that it holds."""

    def __new__(cls, inner):
        wrapper = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
        wrapper.inner = inner
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return cls(op(*(getattr(each, "inner", each) for each in args), **(kwargs or {})))


def with_tangent(step, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(step(forward_ad.make_dual(x, torch.ones_like(x)))).primal


def sorted_into(step, x):
    values, order, both = torch.empty(0), torch.empty(0, dtype=torch.int64), torch.empty(8, 4)
    torch.sort(x.detach(), out=(values, order))
    torch.sin(values, out=both[:4])
    torch.cos(values, out=both[4:])
    return step(both)


def ensemble(step, x):
    weights = torch.stack([x, -x])
    return func.vmap(lambda each: step(func.functional_call(LAYER, {"weight": each}, (x,))))(weights)


def twice_differentiable_attention(x):
    with sdpa_kernel(SDPBackend.MATH):
        return F.scaled_dot_product_attention(x, x, x).sum()


def scripted(function):
    if not hasattr(torch.jit, "script"):
        pytest.skip("this torch has no TorchScript")
    return torch.jit.script(function)


LAYER = nn.Linear(4, 4)
FOLLOWED = {
    "while_loop": lambda step, x: torch.while_loop(
        lambda i, y: i < 3, lambda i, y: (i + 1, step(y)), (torch.tensor(0), x)
    )[1],
    "scan": lambda step, x: scan(lambda h, row: (h + step(row), h.sin()), torch.zeros(4), x)[0],
    "scan in reverse": lambda step, x: scan(
        lambda h, row: ({"h": h["h"] + step(row)}, row.sin()), {"h": torch.zeros(4)}, x, dim=1, reverse=True
    )[0]["h"],
    "associative_scan": lambda step, x: associative_scan(
        lambda a, b: a + step(b), x, 0, combine_mode="generic"
    ),
    "map": lambda step, x: map_rows(step, x),
    "cond under vmap": lambda step, x: torch.vmap(
        lambda row: torch.cond(row.sum() > 30, step, torch.cos, (row,))
    )(x),
    "score_mod": lambda step, x: flex_attention(*[heads(x)] * 3, score_mod=lambda score, *_: -step(score)),
    "out=": sorted_into,
    "__call__ with no forward": lambda step, x: OnlyCall(step)(x),
    "grad": lambda step, x: func.grad(lambda y: (y * step(y)).sum())(x),
    "jacrev": lambda step, x: func.jacrev(lambda y: y * step(y))(x[0]),
    "jacfwd": lambda step, x: func.jacfwd(lambda y: y * step(y))(x[0]),
    "attention under grad": lambda step, x: step(func.grad(twice_differentiable_attention)(x[None])),
    "functional_call": ensemble,
    "forward AD": with_tangent,
    "sparse product": lambda step, x: step(torch.sparse.mm(torch.eye(4).to_sparse(), x)),
    "subclass": lambda step, x: step(x.as_subclass(Labelled)),
    "script": lambda step, x: scripted(step)(x),
    "checkpoint": lambda step, x: checkpoint(step, x, use_reentrant=False),
    "inference_mode": lambda step, x: torch.inference_mode()(step)(x * 2),
    "compile": lambda step, x: torch.compile(step, backend="aot_eager")(x),
    "new_tensor": lambda step, x: step(x.new_tensor([x[0, 0].abs(), x[0, 1].abs()])),
}


@pytest.mark.parametrize(
    "way", [lambda function, x: fxlint.check(function, (x,)), watched], ids=["check", "watch"]
)
@pytest.mark.parametrize("name", FOLLOWED)
def test_the_code_inside_is_analysed(name, way, x):
    quiet, loud = (way(lambda x, step=step: FOLLOWED[name](step, x * 1), x) for step in (safe, risky))
    assert (quiet.status, quiet.shown) == ("complete", ())
    assert "domain" in [each.rule for each in loud.shown]


# torch.cond


def rarely(step):
    return lambda x: torch.cond(x.sum() > 30, step, torch.cos, (x,))


def test_the_side_that_the_example_does_not_take_is_analysed(x):
    assert rarely(risky)(x).isfinite().all()
    assert not rarely(risky)(torch.tensor([40.0, 0.0])).isfinite().all()
    assert only_warning(rarely(risky), x).line == line_of(risky, "log")
    assert fxlint.check(rarely(safe), (x,)).status == "complete"


def test_so_is_its_backward_pass(x):
    finding = only_warning(rarely(lambda x: x.abs().sqrt()), x, confirm=True)
    assert (finding.rule, finding.phase, finding.confirmed) == ("singular-gradient", "backward", True)


def test_the_bounds_cover_both_sides(x):
    bounds = proven(rarely(lambda x: x.sigmoid() + 3), x)
    assert bounds == fxlint.Bounds(-1, 4)


def test_the_predicate_guards_its_side(x):
    report = fxlint.check(lambda x: torch.cond(x.min() > 1e-3, torch.log, torch.zeros_like, (x,)), (x,))
    assert (report.status, report.findings, report.proven_safe) == ("complete", (), 1)


def test_a_predicate_on_a_named_size(x):
    def by_length(x):
        return torch.cond(x.shape[0] > 6, risky, safe, (x,))

    assert warnings_in(by_length, x, inputs="x=float32[N,4]", dims={"N": (2, 10)}) == ["domain"]


def test_each_cond_of_an_exported_program_is_a_branch_of_its_own(x):
    class Gates(nn.Module):
        def forward(self, x):
            y = 0
            for limit in range(5):
                y = y + torch.cond(
                    x[0, 0] * limit + x.sum() > 30, risky if limit == 4 else torch.sin, torch.cos, (x,)
                )
            return y

    assert warnings_in(torch.export.export(Gates(), (x,)), x) == ["domain"]


def test_a_watched_cond_trains_as_it_would_unwatched(x):
    (expected,) = torch.autograd.grad(rarely(safe)(x).sum(), x)
    report = watched(rarely(safe), x * 1)
    assert torch.equal(x.grad, expected)
    assert gaps(report) == {"the side where this is True, which did not run"}


def test_a_loop_that_data_ends_is_never_silent(x):
    def doubled(x):
        return torch.while_loop(lambda y: y.abs().min() < 1, lambda y: (y * 2,), (x,))[0]

    assert doubled(torch.tensor([1e-30, 1e30])).isinf().any()
    report = fxlint.check(doubled, (x,))
    assert report.findings
    assert report.outputs[0].inf


def test_a_first_cond_compiles_nothing_and_leaves_torch_compile_working():
    script = """if True:
        import sys, torch, fxlint
        gate = lambda x: torch.cond(x.sum() > 30, torch.log, torch.cos, (x,))
        assert "torch._dynamo" not in sys.modules
        assert [each.rule for each in fxlint.check(gate, (torch.arange(4.0) - 1,)).shown] == ["domain"]
        graphs = []
        keep = lambda graph, _: graphs.append(graph) or graph
        torch.compile(gate, backend=keep, fullgraph=True)(torch.ones(4))
        assert "higher_order.cond" in graphs[0].code
    """
    subprocess.run([sys.executable, "-c", script], check=True)


# flex_attention


def by_distance(score, batch, head, query, key):
    return score / (query - key)


def test_a_block_mask_hides_scores_from_the_analysis_too(x):
    earlier = create_block_mask(lambda batch, head, query, key: query > key, None, None, 4, 4, device="cpu")
    assert warnings_in(lambda q: flex_attention(q, q, q, by_distance), heads(x)) == ["div-by-zero"]
    report = fxlint.check(lambda q: flex_attention(q, q, q, by_distance, earlier), (heads(x),))
    assert (report.status, report.findings) == ("complete", ())


def test_a_learned_bias_gets_its_gradient_checked(x):
    def attend(q, bias):
        return flex_attention(q, q, q, lambda score, b, h, query, key: score + bias[query, key].abs().sqrt())

    finding = only_warning(attend, heads(x), x)
    assert (finding.rule, finding.phase) == ("singular-gradient", "backward")


@pytest.mark.parametrize("autocast", [False, True])
def test_watched_attention_gives_what_torch_gives(autocast):
    query, key = torch.randn(2, 4, 8, 16), torch.randn(2, 2, 8, 16)
    mask = create_block_mask(lambda batch, head, query, key: query > key, None, None, 8, 8, device="cpu")

    def attend():
        with torch.autocast("cpu", enabled=autocast):
            return flex_attention(query, key, key, by_distance, mask, enable_gqa=True, return_lse=True)

    with fxlint.watch():
        seen = attend()
    torch.testing.assert_close(seen, attend())
    assert seen[1][0, 0, 0] == -math.inf


# What is listed.


def in_thread(x):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(safe, x).result()


def from_list(x):
    row: list[float] = x[0].tolist()
    return torch.tensor(row)


@torch.library.custom_op("fxlint_tests::fill", mutates_args=("out",))
def fill(x: torch.Tensor, out: torch.Tensor) -> None:
    out.copy_(x.tanh())


def filled(x):
    out = torch.zeros(4, 4)
    fill(x.detach(), out)
    return x + out


def integer_product(x):
    codes = x.tanh().detach().to(torch.int8)
    return x + out_dtype(torch.ops.aten.mm.default, torch.int32, codes, codes)


LISTED = {
    "nested": (lambda x: torch.nested.as_nested_tensor([x[:2], x]).to_padded_tensor(0.0), NESTED),
    "jagged": (lambda x: jagged(x).tanh().values(), NESTED),
    "jagged from a list": (
        lambda x: LAYER(torch.nested.as_nested_tensor([x[:2], x], layout=torch.jagged)).values(),
        NESTED,
    ),
    "jagged attention": (
        lambda x: F.scaled_dot_product_attention(
            *[jagged(x.repeat(1, 4)).unflatten(-1, (2, 8)).transpose(1, 2)] * 3
        ).transpose(1, 2).values(),
        NESTED,
    ),
    "wrapper subclass": (lambda x: x + Wrapped(x.detach()).tanh().inner, "operations on a Wrapped"),
    "unknown higher-order op": (integer_product, "the higher-order op out_dtype"),
    "custom op that only writes": (filled, "fxlint_tests.fill"),
    "apply_": (lambda x: x + x.detach().clone().apply_(abs), "the values that `apply_` computes in Python"),
}  # fmt: skip


@pytest.mark.parametrize("name", LISTED)
def test_what_has_no_model_is_listed(name, x):
    function, detail = LISTED[name]
    function(x).sum().backward()
    for report in (fxlint.check(function, (x,)), watched(lambda x: function(x * 1), x)):
        assert (report.shown, gaps(report)) == ((), {detail})


@pytest.mark.parametrize(
    ("function", "detail"),
    [
        (in_thread, "what runs in another thread"),
        (lambda x: scripted(from_list)(x), "`tolist` in TorchScript"),
        (
            lambda x: torch.from_dlpack(torch.utils.dlpack.to_dlpack(x.detach())),
            "a tensor that came in through DLPack",
        ),
    ],
    ids=["thread", "tolist", "DLPack"],
)
def test_values_that_no_op_carries_are_not_taken_for_constants(function, detail, x):
    report = fxlint.check(function, (x,))
    assert detail in gaps(report)
    assert (report.shown, report.outputs[0].max) == ((), None)


@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
@pytest.mark.parametrize("options", [{}, {"confirm": True}, {"dtype": torch.float16}], ids=str)
def test_a_nested_input_leaves_the_rest_checked(layout, options, x):
    rows = torch.nested.nested_tensor([x[:2], x], layout=layout)
    report = fxlint.check(lambda rows, y: (rows.relu(), risky(y)), (rows, x.abs()), **options)
    assert ([each.rule for each in report.shown], gaps(report)) == (["domain"], {NESTED})


def test_a_write_to_a_jagged_tensor_reaches_its_values(x):
    def cleared(x):
        values = x.detach().sigmoid() + 1
        jagged(values).mul_(0)
        return values

    assert not cleared(x).any()
    assert proven(cleared, x).min is None


def test_a_sparse_buffer_is_cast_with_its_model(x):
    class Smooth(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("edges", torch.eye(4).to_sparse_csr())

        def forward(self, x):
            return risky(self.edges @ x)

    assert "domain" in [each.rule for each in fxlint.check(Smooth(), (x,), dtype=torch.float64).shown]


def test_a_draw_into_a_tensor_is_a_draw(x):
    assert proven(lambda x: torch.rand(4, out=torch.empty(0)), x).max <= 1
    assert warnings_in(lambda x: x + torch.randn(4, 4, out=torch.empty(4, 4)).sqrt(), x) == ["domain"]


def test_a_resized_buffer_is_put_back(x):
    class Noisy(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("noise", torch.empty(0))

        def forward(self, x):
            return x + torch.randn(x.shape, out=self.noise)

    model = Noisy()
    assert not fxlint.check(model, (x,)).shown
    assert model.noise.shape == (0,)


def test_a_fused_script_is_still_seen(x):
    def scaled(x):
        return x.relu().log() * 2

    with torch.jit.fuser("fuser1"):
        needed_llvm = torch._C._jit_get_te_must_use_llvm_cpu()
        torch._C._jit_set_te_must_use_llvm_cpu(False)
        try:
            script = scripted(scaled)
            for _ in range(4):
                script(x)
            assert warnings_in(script, x.abs()) == ["domain"]
        finally:
            torch._C._jit_set_te_must_use_llvm_cpu(needed_llvm)


def test_a_lazy_layer_is_built_under_watch(x):
    report = watched(nn.Sequential(nn.LazyLinear(4), nn.Tanh()), x)
    assert (report.status, report.shown) == ("complete", ())


# NumPy


class ThroughNumPy(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x.tanh())
    backward = staticmethod(lambda _, gradient: torch.as_tensor(np.sqrt(np.asarray(gradient))))


def hooked(x):
    y = x * 2
    y.register_hook(lambda gradient: torch.from_numpy(np.sqrt(gradient.numpy())))
    return y


@pytest.mark.parametrize("function", [ThroughNumPy.apply, hooked], ids=["function", "hook"])
def test_a_gradient_that_leaves_for_numpy_is_listed(function, x):
    for report in (fxlint.check(function, (x,)), watched(function, x)):
        assert gaps(report) == {"the tensor passed to .numpy() is fixed to the example's"}


class MeanOfSome(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.count = count

    def forward(self, x):
        rows = x[: self.count(x)]
        return rows.sigmoid().sum(0) / len(rows)


@pytest.mark.parametrize(
    "way",
    [
        lambda model, x: fxlint.check(model, (x,)),
        lambda model, x: fxlint.check(model, (x,), capture="dynamo"),
        watched,
    ],
    ids=["check", "dynamo", "watch"],
)
def test_nothing_is_proven_on_a_size_from_numpy(way, x):
    counted = MeanOfSome(torch.compiler.disable(lambda x: np.count_nonzero(x.detach().numpy()[:, 0] < 9)))
    assert counted(x + 20).isnan().all()
    assert way(MeanOfSome(lambda x: 4), x).proven_safe
    report = way(counted, x)
    assert (report.status, report.proven_safe) == ("partial", 0)


# Dynamo's graphs


def test_a_compiled_result_of_a_subclass_is_followed(x):
    assert warnings_in(lambda x: risky(x.as_subclass(Labelled)), x.abs(), capture="dynamo") == ["domain"]


def test_a_compiled_jagged_tensor_is_listed(x):
    report = fxlint.check(LISTED["jagged"][0], (x,), capture="dynamo")
    assert (report.shown, gaps(report)) == ((), {NESTED})
