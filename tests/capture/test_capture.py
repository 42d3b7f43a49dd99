"""Capture follows unmodified code, and leaves everything as it was."""

import copy
import math
import random
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fxlint
from fxlint.capture.core.graph import info_of
from fxlint.capture.core.program import Program
from fxlint.capture.eager.tracer import Tracer
from fxlint.config import Options
from fxlint.errors import TargetError
from fxlint.ops.table import has_model
from tests.checking import line_of, only_warning, proven, warnings_in

torch.manual_seed(0)
X = torch.randn(4, 6)


def recorded(function, *args):
    recording = Tracer(Program(function, args), Options(), has_model).record_example()
    recording.graph.lint()
    return [info_of(node) for node in recording.graph.nodes if node.op == "call_function"]


class Root(nn.Module):
    def forward(self, x):
        return (x - x.flip(0)).abs().sqrt()


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(6, 6), Root(), nn.Linear(6, 6), Root())

    def forward(self, x):
        return self.layers(x)


def test_nodes_of_both_passes_have_their_line_and_module():
    nodes = recorded(Stack(), X)
    roots = [node for node in nodes if node.name == "sqrt"]
    assert [node.site.module for node in roots] == ["layers.1", "layers.3"]
    slopes = [node for node in nodes if node.phase == "backward" and info_of(node.forward).name == "sqrt"]
    assert slopes
    assert {node.site.location.line for node in roots + slopes} == {line_of(Root, "sqrt")}


def test_a_line_met_in_many_layers_is_reported_once_with_its_callers():
    finding = only_warning(Stack(), X)
    # The example fails, and the backward pass comes to the last layer first.
    assert (finding.line, finding.module, finding.phase) == (line_of(Root, "sqrt"), "layers.3", "backward")
    assert finding.stack[0].line == line_of(Stack, "return")


def test_attention_with_dropout_stays_one_node():
    nodes = recorded(lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.1), X[None])
    assert [node.name for node in nodes if "attention" in node.name or "softmax" in node.name] == [
        "fxlint::attention",
        "fxlint::attention_backward",
    ]


def through_slice(x):
    out = torch.zeros(4, 6)
    out[:, :3].add_(2)
    return out


def through_transpose(x):
    out = torch.zeros(4, 6)
    out.t()[1] = 2
    return out[:, 1]


def seen_by_an_older_view(x):
    out = torch.zeros(4, 6)
    row = out[0]
    out.fill_(2)
    return row


def through_data(x):
    out = torch.zeros(4, 6)
    out.data.add_(2)
    return out


def through_a_chunk(x):
    out = torch.zeros(4, 6)
    out.chunk(2, dim=1)[1].fill_(2)
    return out[:, :3]


def through_out(x):
    out = torch.zeros(4, 6)
    torch.sigmoid(x.detach(), out=out)
    return out


def reshaped_in_place(x):
    out = x.detach().sigmoid()
    out.unsqueeze_(0)
    return out.mul_(2)


def by_foreach(x):
    outs = [torch.ones(3), torch.ones(2)]
    torch._foreach_mul_(outs, 2)
    return outs[1]


@pytest.mark.parametrize(
    ("function", "low", "high"),
    [
        (through_slice, 0, 2),
        (through_transpose, 2, 2),
        (seen_by_an_older_view, 2, 2),
        (through_data, 2, 2),
        (through_a_chunk, 0, 0),
        (through_out, 0, 1),
        (reshaped_in_place, 0, 2),
        (by_foreach, 2, 2),
    ],
)
def test_a_write_shows_in_every_alias(function, low, high):
    assert proven(function, X) == fxlint.Bounds(low, high)


@pytest.mark.parametrize(
    "read",
    [
        lambda t: t.item(),
        lambda t: float(t),
        lambda t: int(t * 8) / 8,
        lambda t: math.sqrt(t.item()),
        lambda t: torch.tensor([t, t])[0],
        lambda t: torch.tensor(t.item()),
    ],
)
def test_a_number_read_from_a_tensor_is_not_baked_in(read):
    report = fxlint.check(lambda x: torch.ones(2) * read(x.detach().sigmoid().max()), (X,))
    assert report.status == "complete"
    assert report.outputs[0].min == 0
    assert report.outputs[0].max == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize(
    "escape", [lambda t: t.tolist()[0], lambda t: t.numpy().max(), lambda t: math.exp(t.max().item())]
)
def test_a_value_that_cannot_be_followed_is_listed_and_proves_nothing(escape):
    report = fxlint.check(lambda x: torch.ones(2) * float(escape(x.detach()[0])), (X,))
    assert [gap.kind for gap in report.unchecked] == ["scalar"]
    assert report.outputs == (fxlint.Bounds(None, None, nan=True, inf=True),)


def test_after_an_escape_only_a_tensor_of_unknown_data_is_an_input():
    def spelled_out(x):
        x.detach().numpy()
        return x / torch.tensor(-2.0) / torch.as_tensor(x.shape[1:]).prod() / x.new_tensor([x.size(0) + 1])

    def counted(x):
        count = torch.tensor((x.detach().numpy() > -9).sum())
        return x / count

    assert warnings_in(spelled_out, X) == []
    assert only_warning(counted, X).steps[0].message.startswith("`count` can be")


def test_printing_a_value_is_not_an_escape(capsys):
    def logged(x):
        loss = x.square().mean()
        print(f"{loss.item():.3f} {loss:.3f}", loss, x[x > 0])
        return loss

    assert fxlint.check(logged, (X,)).status == "complete"
    assert capsys.readouterr().out.startswith(f"{X.square().mean():.3f}")


def test_shadowed_builtins_are_removed_again():
    fxlint.check(lambda x: x / int(x.max() + 100), (X,))
    assert not {"int", "float", "len"} & globals().keys()
    assert globals()["math"] is math


class Restless(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(6, 6), nn.BatchNorm1d(6)
        self.register_buffer("seen", torch.zeros(()))
        self.register_buffer("average", torch.zeros(6))
        self.history, self.calls, self.generator = [], 0, torch.Generator()

    def forward(self, x):
        x.mul_(2)
        h = F.dropout(self.norm(self.linear(x)))
        self.seen += 1
        self.average = 0.9 * self.average + 0.1 * h.detach().mean(0)
        self.linear.weight.data = self.linear.weight.data.clamp(-0.1, 0.1)
        self.linear.bias.data.zero_()
        self.history.append(random.random() + np.random.rand())
        self.calls += 1
        self.cache = h
        torch.set_default_dtype(torch.float64)
        return h + torch.rand(6, generator=self.generator) if h.sum() > 0 else h


@pytest.mark.parametrize("options", [{}, {"eval": True}, {"dtype": "bfloat16"}, {"autocast": "float16"}])
def test_the_model_its_inputs_and_all_settings_are_unchanged(options):
    model, x = Restless(), X.clone()
    weights, average = copy.deepcopy(model.state_dict()), model.average

    def generators():
        return torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()

    before, own_generator = generators(), model.generator.get_state()
    with torch.no_grad():
        fxlint.check(model, (x,), **options)
        assert not torch.is_grad_enabled()
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    assert all(each.grad is None for each in model.parameters())
    assert (model.history, model.calls, hasattr(model, "cache"), model.training) == ([], 0, False, True)
    assert model.average is average
    assert torch.equal(x, X)
    assert not x.requires_grad
    assert generators() == before
    assert torch.equal(model.generator.get_state(), own_generator)
    assert torch.get_default_dtype() is torch.float32
    assert not torch.is_autocast_enabled("cpu")


def test_a_graph_built_before_the_check_can_still_be_differentiated():
    model = nn.Sequential(nn.Embedding(5, 3, max_norm=1.0), nn.Linear(3, 1))
    loss = (model[0].weight ** 2).sum()
    fxlint.check(model, (torch.arange(5),))
    loss.backward()
    assert torch.equal(model[0].weight.grad, 2 * model[0].weight)


def test_findings_are_the_same_on_every_run():
    def coin(x):
        return x.log() if random.random() < 0.5 or torch.rand(()) < 0.5 else 1 / x

    first = fxlint.check(coin, (X,))
    assert first.findings
    assert all(fxlint.check(coin, (X,)) == first for _ in range(3))


class Rooted(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        root = x.abs().sqrt()
        ctx.save_for_backward(root)
        return root

    @staticmethod
    def backward(ctx, gradient):
        (root,) = ctx.saved_tensors
        return gradient / (2 * root)


def test_a_custom_backward_is_judged_at_its_own_line():
    finding = only_warning(Rooted.apply, X)
    assert (finding.rule, finding.phase, finding.line) == (
        "div-by-zero",
        "backward",
        line_of(Rooted, "2 * root"),
    )


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_hides_nothing(reentrant):
    finding = only_warning(lambda x: checkpoint(Root(), x, use_reentrant=reentrant), X)
    assert (finding.rule, finding.line) == ("singular-gradient", line_of(Root, "sqrt"))


def test_a_gradient_penalty_is_followed_through_both_backward_passes():
    critic = nn.Sequential(nn.Linear(6, 4), nn.ReLU(), nn.Linear(4, 1))

    def penalty(x):
        x = x.detach().requires_grad_()
        (slope,) = torch.autograd.grad(critic(x).sum(), x, create_graph=True)
        return (slope.norm(dim=1) - 1).square().mean()

    assert warnings_in(penalty, X) == []


def test_inference_mode_inside_the_program():
    @torch.inference_mode()
    def predict(x):
        weights = F.scaled_dot_product_attention(x[None], x[None], x[None])
        return F.linear(x, x) / weights.relu().sum() + F.one_hot(x.argmax(1) % 4, 4)

    assert warnings_in(predict, X) == ["div-by-zero"]


@dataclass
class Batch:
    values: torch.Tensor


def test_tensors_inside_objects_are_inputs_and_outputs():
    report = fxlint.check(lambda batch: Batch(1 / batch.values), (Batch(X),))
    assert [finding.rule for finding in report.shown] == ["div-by-zero"]
    assert report.outputs[0].inf


def test_a_model_that_raises_is_an_error_with_its_line():
    def broken(x):
        return x @ x

    with pytest.raises(TargetError, match="RuntimeError") as raised:
        fxlint.check(broken, (X,))
    assert raised.value.location.line == line_of(broken, "x @ x")


@torch.library.custom_op("fxlint_tests::mystery", mutates_args=())
def mystery(x: torch.Tensor) -> torch.Tensor:
    return x.tanh()


@torch.library.custom_op("fxlint_tests::softcap", mutates_args=())
def softcap(x: torch.Tensor, cap: float) -> torch.Tensor:
    return cap * (x / cap).tanh()


def test_an_op_without_a_model_is_unchecked_and_gives_anything():
    report = fxlint.check(lambda x: mystery(x.detach()).exp(), (X,))
    assert [(gap.kind, gap.detail) for gap in report.unchecked] == [("op", "fxlint_tests.mystery")]
    assert (report.status, report.shown, report.outputs[0].nan) == ("partial", (), True)


def test_a_registered_model_is_used():
    @fxlint.register_op("fxlint_tests::softcap")
    def softcap_range(x, cap):
        return fxlint.Bounds(min=-cap, max=cap, nan=x.nan)

    assert proven(lambda x: softcap(x.detach(), 30.0), X) == fxlint.Bounds(-30, 30)
    assert warnings_in(lambda x: softcap(x.detach(), 30.0).exp(), X) == []
    assert warnings_in(lambda x: softcap(x.detach(), 100.0).exp(), X) == ["exp-overflow"]


def test_a_registered_model_that_fails_is_unchecked():
    fxlint.register_op("fxlint_tests::softcap")(lambda x, cap: (1, 2, 3))
    (gap,) = fxlint.check(lambda x: softcap(x.detach(), 30.0), (X,)).unchecked
    assert "3 results" in gap.detail
    with pytest.raises(fxlint.FxlintError, match="custom op"):
        fxlint.register_op("softcap")


def test_lazy_layers_are_built_on_a_copy():
    model = nn.Sequential(nn.LazyLinear(3), Root())
    assert warnings_in(model, X) == ["singular-gradient"]
    assert model[0].has_uninitialized_params()


def test_a_compiled_model_is_recorded_as_it_was_written():
    def never(graph, inputs):
        raise AssertionError("a check compiles nothing")

    finding = only_warning(torch.compile(Stack(), backend=never), X)
    assert (finding.rule, finding.line) == ("singular-gradient", line_of(Root, "sqrt"))


def test_an_op_that_is_kept_whole_still_rejects_what_torch_rejects():
    with pytest.raises(TargetError, match="one_hot"):
        fxlint.check(lambda x: F.one_hot(x.abs(), 9), (X,))


class Rounded(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, gradient):
        return gradient


def test_gradient_flows_through_a_custom_function_but_not_through_no_grad():
    linear = nn.Linear(6, 6)

    def frozen_rounding(x):
        with torch.no_grad():
            h = linear(x).round()
        return h * linear.bias

    assert warnings_in(lambda x: Rounded.apply(linear(x)) * linear.bias, X) == []
    assert warnings_in(lambda x: Rounded.apply(linear(x)).round() * linear.bias, X) == ["blocked-gradient"]
    assert warnings_in(frozen_rounding, X) == []


def test_a_write_through_numpy_is_listed_and_a_read_is_not():
    def through_numpy(x, write):
        table = torch.zeros(6)
        table.numpy()[:] = 2 * write
        return table

    assert fxlint.check(through_numpy, (X, False)).outputs == (fxlint.Bounds(0, 0),)
    report = fxlint.check(through_numpy, (X, True))
    assert (report.status, report.outputs[0].max) == ("partial", None)
