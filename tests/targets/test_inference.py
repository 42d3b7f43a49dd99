"""Inputs that nobody gave."""

from __future__ import annotations

import copy
import random
from dataclasses import dataclass
from typing import Literal

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fxlint
from fxlint.config import make_options
from fxlint.targets.failure import NeedsArguments
from fxlint.targets.inference.search import MAX_RUNS
from fxlint.targets.inputs import make_program
from fxlint.targets.request import Dialect, make_request
from fxlint.targets.signatures import Call


def inferred(model, *specs, args=(), **options):
    request = make_request(specs, make_options(options, ()), Dialect.COMMAND_LINE)
    program = make_program(model, Call(args), request, source="get_inputs()", target="m.py:Model")
    return " ".join(program.inferred)


def module(forward, **members):
    model = type("Model", (nn.Module,), {"forward": forward})()
    for name, member in members.items():
        setattr(model, name, member)
    return model


def conv_stack(channels, features, *layers):
    return nn.Sequential(nn.Conv2d(channels, 4, 5), *layers, nn.Flatten(), nn.Linear(features, 3))


@pytest.mark.parametrize(
    ("model", "specs"),
    [
        (nn.Linear(7, 3), "input=float32[2,7]"),
        (nn.Linear(7, 3).bfloat16(), "input=bfloat16[2,7]"),
        (nn.Bilinear(5, 6, 3), "input1=float32[2,5] input2=float32[2,6]"),
        (nn.Conv1d(4, 8, 3), "input=float32[2,4,64]"),
        (nn.Conv3d(1, 2, 3), "input=float32[2,1,32,32,32]"),
        (nn.ConvTranspose2d(100, 4, 4), "input=float32[2,100,1,1]"),
        (nn.BatchNorm2d(9), "input=float32[2,9,64,64]"),
        (nn.LayerNorm([5, 7]), "input=float32[2,5,7]"),
        (nn.Embedding(10, 4), "input=int64[2,16]"),
        (nn.LSTM(10, 4), "input=float32[2,16,10]"),
        (nn.Transformer(8, 2, 1, 1, 8, batch_first=True), "src=float32[2,16,8] tgt=float32[2,16,8]"),
        (
            nn.MultiheadAttention(8, 2, kdim=10, vdim=12, batch_first=True),
            "query=float32[2,16,8] key=float32[2,16,10] value=float32[2,16,12]",
        ),
        (nn.CrossEntropyLoss(), "input=float32[2,24] target=int64[2]"),
        (nn.BCELoss(), "input=float32[2,24] in 0..1 target=float32[2,24] in 0..1"),
        (conv_stack(1, 4 * 12 * 12, nn.MaxPool2d(2)), "input=float32[2,1,28,28]"),
        (conv_stack(4, 4 * 10 * 10, nn.MaxPool2d(8)), "input=float32[2,4,84,84]"),
        (conv_stack(3, 4 * 41 * 41), "input=float32[2,3,45,45]"),
        (nn.Sequential(nn.LazyConv2d(4, 3), nn.LazyBatchNorm2d()), "input=float32[2,3,64,64]"),
    ],
    ids=lambda value: type(value).__name__ if isinstance(value, nn.Module) else "",
)
def test_layers_say_what_they_take(model, specs):
    assert inferred(model) == specs


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_a_scripted_layer_says_what_it_takes():
    assert inferred(torch.jit.script(nn.Linear(7, 3))) == "input=float32[2,7]"


def unpacks(self, x):
    batch, steps, width = x.shape
    return self.layer(x).view(batch * steps, width)


def joins(self, state, control):
    return self.layer(torch.cat([self.embed(state), control], -1))


def asserts(self, x):
    assert x.dim() == 4
    assert x.shape[-1] == self.side
    return x


def classifies(self, x, y):
    return F.cross_entropy(self.layer(x), y)


def regresses(self, x, y):
    return (self.layer(x) - y).square().mean()


def attends(self, x, mask):
    return self.layer(x).masked_fill(~mask[..., None], 0).sum(1)


def packs(self, x, lengths):
    return self.layer(nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True))[1]


def passes_messages(self, x, edge_index):
    return torch.zeros_like(x).index_add(0, edge_index[1], self.layer(x)[edge_index[0]])


def remembers(self, x, state):
    return self.layer(x, state)[0]


def denoises(self, x, t):
    return self.layer(x) + self.embed(t)


def differentiates(self, x):
    return torch.autograd.grad(self.layer(x).sum(), x, create_graph=True)


def decodes(self, source=None, cache=None, target=None):
    if target is None:
        raise ValueError("pass a target")
    return self.embed(source) + self.embed(target)


@pytest.mark.parametrize(
    ("model", "specs"),
    [
        (module(unpacks, layer=nn.Linear(6, 6)), "x=float32[2,16,6]"),
        (
            module(joins, embed=nn.Linear(7, 8), layer=nn.Linear(13, 1)),
            "state=float32[2,7] control=float32[2,5]",
        ),
        (module(asserts, side=48), "x=float32[2,3,48,48]"),
        (module(classifies, layer=nn.Linear(6, 5)), "x=float32[2,6] y=int64[2]"),
        (module(classifies, layer=nn.Conv2d(1, 5, 1)), "x=float32[2,1,64,64] y=int64[2,64,64]"),
        (module(regresses, layer=nn.Linear(6, 5)), "x=float32[2,6] y=float32[2,5] in 0..1"),
        (module(regresses, layer=nn.Linear(6, 1)), "x=float32[2,6] y=float32[2,1] in 0..1"),
        (module(attends, layer=nn.Linear(6, 5)), "x=float32[2,16,6] mask=bool[2,16]"),
        (module(passes_messages, layer=nn.Linear(6, 6)), "x=float32[20,6] edge_index=int64[2,40] in 0..19"),
        (
            module(remembers, layer=nn.LSTM(6, 5, 3, batch_first=True)),
            "x=float32[2,16,6] state[0]=float32[3,2,5] state[1]=float32[3,2,5]",
        ),
        (module(denoises, layer=nn.Linear(6, 5), embed=nn.Embedding(9, 5)), "x=float32[2,6] t=int64[2]"),
        (
            module(denoises, layer=nn.Linear(6, 5), embed=nn.Linear(1, 5)),
            "x=float32[2,6] t=float32[2,1] in 0..1",
        ),
        (module(differentiates, layer=nn.Linear(3, 1)), "x=float32[2,3] grad"),
        (module(decodes, embed=nn.Embedding(9, 5)), "source=int64[2,16] target=int64[2,16]"),
    ],
    ids=lambda value: value.forward.__name__ if isinstance(value, nn.Module) else "",
)
def test_forward_says_what_it_takes(model, specs):
    assert inferred(model) == specs


def test_lengths_that_are_packed_are_sorted():
    model = module(packs, layer=nn.GRU(6, 5))
    assert inferred(model, "x=float32[9,12,6]") == "lengths=int64[9] in 12..12"


@dataclass
class Sample:
    features: Tensor
    labels: Tensor


def reads_keys(self, batch):
    return F.cross_entropy(self.layer(batch["features"]), batch["label"])


def hands_on(self, batch):
    return reads_keys(self, batch)


def reads_fields(self, batch: Sample):
    assert isinstance(batch, Sample)
    return F.cross_entropy(self.layer(batch.features), batch.labels)


def reads_a_pair(self, batch):
    x, y = batch
    return F.cross_entropy(self.layer(x), y)


def reads_a_list(self, parts: list[Tensor]):
    return self.layer(torch.cat(parts, 1))


@pytest.mark.parametrize(
    ("forward", "specs"),
    [
        (reads_keys, "batch['features']=float32[2,6] batch['label']=int64[2]"),
        (hands_on, "batch['features']=float32[2,6] batch['label']=int64[2]"),
        (reads_fields, "batch.features=float32[2,6] batch.labels=int64[2]"),
        (reads_a_pair, "batch[0]=float32[2,6] batch[1]=int64[2]"),
        (reads_a_list, "parts[0]=float32[2,3] parts[1]=float32[2,3]"),
    ],
)
def test_nested_inputs(forward, specs):
    assert inferred(module(forward, layer=nn.Linear(6, 5))) == specs


def test_python_values():
    def function(x, causal: bool, rate: float, mode: Literal["sum", "mean"], eps):
        return getattr(x, mode)() * rate + eps

    assert inferred(function) == "x=float32[2,24] causal=False rate=0.5 mode='sum' eps=1e-05"


def test_what_is_given_stays_and_the_rest_agrees_with_it():
    model = module(attends, layer=nn.Linear(6, 5))
    assert inferred(model, args=(torch.ones(3, 9, 6),)) == "mask=bool[3,9]"
    assert inferred(model, "x=float32[B,T,6]", dims={"T": "1..99"}) == "mask=bool[B,T]"
    assert inferred(model, "x=float32[3,9,6]", "mask=bool[3,9]") == ""
    model = module(reads_keys, layer=nn.Linear(6, 5))
    assert inferred(model, "batch['features']=float32[3,6]") == "batch['label']=int64[3]"


def test_eval_mode_may_need_less():
    def forward(self, x, target=None):
        return F.mse_loss(x, target) if self.training else x

    assert "target" in inferred(module(forward))
    assert inferred(module(forward), eval=True) == "x=float32[2,24]"


@pytest.mark.parametrize(
    ("members", "specs"),
    [
        ({"example_input_array": torch.zeros(5, 3, 9, 9)}, "x=float32[5,3,9,9]"),
        ({"example_input_array": (torch.zeros(5, 3, 9, 9), 2)}, "x=float32[5,3,9,9] mask=2"),
        (
            {"dummy_inputs": {"x": torch.ones(1, 3, 4, 4), "mask": torch.ones(1, 4, dtype=torch.long)}},
            "x=float32[1,3,4,4] mask=int64[1,4] in 0..1",
        ),
        ({"dummy_inputs": {"input_ids": torch.ones(3, 5)}, "image_size": 40}, "x=float32[2,3,40,40]"),
        ({"pretrained_cfg": {"input_size": (3, 96, 80)}}, "x=float32[2,3,96,80]"),
        ({"default_cfg": {"input_size": (1, 96, 80)}}, "x=float32[2,3,96,80]"),
    ],
)
def test_conventions(members, specs):
    model = module(lambda self, x=None, mask=None: self.layer(x), layer=nn.Conv2d(3, 1, 1), **members)
    assert inferred(model) == specs


def test_jaxtyping():
    jaxtyping = pytest.importorskip("jaxtyping")

    def forward(self, a, b, c):
        return self.layer(a) * b[..., None] + c

    forward.__annotations__ = {
        "a": jaxtyping.Float[Tensor, "*batch seq width"],
        "b": jaxtyping.Bool[Tensor, "*batch seq"],
        "c": jaxtyping.Int32[Tensor, "#seq n=5"],
    }
    assert inferred(module(forward, layer=nn.Linear(6, 5))) == "a=float32[2,16,6] b=bool[2,16] c=int32[16,5]"


@pytest.mark.parametrize(
    "function",
    [
        lambda p: (p + 1e-6).log(),
        lambda c: c.mul(0.99).acos(),
        lambda x, std: x / std,
        lambda a, b: F.binary_cross_entropy(a, b),
        lambda cost: cost.gather(1, cost.sigmoid().mul(99).clamp(0, 35).long()),
    ],
)
def test_a_guess_draws_no_warning_that_sensible_inputs_would_not(function):
    assert [each.message for each in fxlint.check(function).shown if "gradient" not in each.rule] == []


def pools(self, tokens, mask):
    return (self.embed(tokens) * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


def pools_a_batch(self, batch):
    return pools(self, batch["tokens"], batch["mask"])


@pytest.mark.parametrize("forward", [pools, pools_a_batch])
def test_the_printed_specs_repeat_the_check(forward):
    model = module(forward, embed=nn.Embedding(9, 5))
    specs = make_program(
        model, Call(), make_request((), make_options({}, ()), Dialect.PYTHON), source=""
    ).inferred
    guessed, repeated = fxlint.check(model), fxlint.check(model, inputs=specs)
    assert [each.rule for each in guessed.shown] == ["div-by-zero"]
    assert (guessed.findings, guessed.outputs) == (repeated.findings, repeated.outputs)


def test_probing_changes_nothing():
    def forward(self, x, other):
        self.calls.append(random.random())
        self.steps += 1
        self.layer.bias.data.add_(1)
        self.layer.weight.data = self.layer.weight.data * 2
        other.mul_(2)
        return self.lazy(F.dropout(self.norm(self.layer(x))))

    model = module(forward, layer=nn.Linear(6, 5), norm=nn.BatchNorm1d(5), lazy=nn.LazyLinear(2), calls=[])
    model.register_buffer("steps", torch.zeros(()))
    for _ in range(2):  # With a lazy layer, and without.
        other = torch.ones(2)
        before = {
            name: copy.deepcopy(each) for name, each in model.state_dict().items() if "lazy" not in name
        }
        states = torch.get_rng_state(), random.getstate()
        request = make_request((), make_options({}, ()), Dialect.PYTHON)
        assert make_program(model, Call((), {"other": other}), request, source="").inferred
        assert all(torch.equal(each, model.state_dict()[name]) for name, each in before.items())
        assert torch.equal(states[0], torch.get_rng_state())
        assert (states[1], model.calls, other.tolist()) == (random.getstate(), [], [1, 1])
        assert isinstance(model.lazy, nn.Identity) or model.lazy.has_uninitialized_params()
        model.lazy = nn.Identity()


def test_the_closest_guess_is_offered_when_none_fits():
    runs = []

    def forward(self, x, key):
        runs.append(self.layer(x))
        raise ValueError("no such key")

    with pytest.raises(NeedsArguments) as caught:
        inferred(module(forward, layer=nn.Linear(6, 5)))
    assert 'fxlint check m.py:Model --input "x=float32[2,6]" --input "key=' in str(caught.value)
    assert str(caught.value).endswith("note: on that guess the model raised ValueError: no such key")
    assert caught.value.location.function == "forward"
    assert len(runs) <= MAX_RUNS


def test_a_fault_of_the_model_is_reported_as_one():
    with pytest.raises(fxlint.FxlintError, match="the model raised NameError") as caught:
        fxlint.check(lambda x: undefined(x))  # noqa: F821
    assert not isinstance(caught.value, NeedsArguments)


def test_an_object_with_methods_is_not_made_up():
    def forward(self, x, tokenizer):
        return self.layer(x) + tokenizer.encode("a")

    with pytest.raises(
        NeedsArguments, match=r'(?s)cannot infer `tokenizer` .*"x=float32.2,6." .*"tokenizer=VALUE"'
    ):
        inferred(module(forward, layer=nn.Linear(6, 5)))


def test_what_only_a_branch_reads_is_not_needed():
    def function(x):
        for _ in range(2):
            if not isinstance(x, Tensor):
                x = x.densify()
        return x

    assert inferred(function) == "x=float32[2,24]"
