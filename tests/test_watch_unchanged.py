"""A watched program must not notice."""

import contextlib
import copy
import gc
import json
import warnings
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from fxlint.watching import watch


class Program(nn.Module):
    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts or [nn.Linear(8, 8)])

    def forward(self, x):
        return self.function(x, *self.parts)


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.tanh() ** 3

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0].tanh()


def encoder(dropout):
    return nn.TransformerEncoderLayer(8, 2, 16, dropout, batch_first=True)


def self_attention(x, layer):
    h = layer(x)[:, None]
    return F.scaled_dot_product_attention(h, h, h, is_causal=True)


def selection(x, layer):
    chosen = layer(x)[x[..., 0] > 0]
    assert type(chosen) is torch.Tensor
    assert type(len(chosen)) is type(chosen.shape[0]) is int
    return chosen.t().reshape(-1).unsqueeze_(0) / max(len(chosen), 1) * chosen.abs().max().item()


def penalty(x, layer):
    x = x.clone().requires_grad_()
    (slope,) = torch.autograd.grad(layer(x).tanh().sum(), x, create_graph=True)
    return slope.square()


def autocast(x, layer):
    with torch.autocast("cpu", torch.bfloat16):
        return layer(x).float()


def foreach(x, layer):
    halves = list(layer(x).clone().unbind())
    copies = [each.detach().clone() for each in halves]
    torch._foreach_mul_(copies, 0.5)
    return torch.stack(torch._foreach_add(halves, copies))


def sparse(x, layer):
    return torch.sparse.mm(torch.eye(4).to_sparse(), layer(x[:, 0]))


def nested(x, layer):
    rows = torch.nested.as_nested_tensor([layer(x[0]), layer(x[1, :3])], layout=torch.jagged)
    return rows.sin().values()


PROGRAMS = {
    "norm and dropout": lambda: nn.Sequential(
        nn.Conv1d(70, 4, 3), nn.BatchNorm1d(4), nn.Dropout(), nn.RReLU()
    ),
    "fused attention": lambda: encoder(0.0),
    "attention with dropout": lambda: encoder(0.3),
    "one tensor in three roles": lambda: Program(self_attention),
    "a long GRU": lambda: Program(lambda x, gru: gru(x)[0], nn.GRU(8, 4, batch_first=True)),
    "LSTM": lambda: Program(lambda x, lstm: lstm(x)[0], nn.LSTM(8, 4, batch_first=True)),
    "checkpoint": lambda: Program(lambda x, part: checkpoint(part, x, use_reentrant=False), encoder(0.1)),
    "reentrant checkpoint": lambda: Program(
        lambda x, first, part: checkpoint(part, first(x), use_reentrant=True), nn.Linear(8, 8), encoder(0.1)
    ),
    "custom function": lambda: Program(lambda x, layer: Cube.apply(layer(x))),
    "selection": lambda: Program(selection),
    "gradient penalty": lambda: Program(penalty),
    "autocast": lambda: Program(autocast, encoder(0.0)),
    "one hot": lambda: Program(lambda x, layer: layer(x) * F.one_hot(x.argmax(-1), 8)),
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8)),
    "foreach": lambda: Program(foreach),
    "sparse": lambda: Program(sparse),
    "nested": lambda: Program(nested),
    "vmap": lambda: Program(lambda x, layer: torch.vmap(layer)(x)),
}


def train(model):
    torch.manual_seed(1)
    optimizer, losses = torch.optim.AdamW(model.parameters(), foreach=True), []
    for _ in range(3):
        optimizer.zero_grad()
        loss = model(torch.randn(4, 70, 8)).sub(0.5).abs().mean()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        losses.append(loss.item())
    gradients = [each.grad for each in model.parameters()]
    return losses, gradients, model.state_dict(), torch.get_rng_state()


@pytest.mark.parametrize("name", PROGRAMS)
def test_training_gives_the_same_bits(name):
    torch.manual_seed(0)
    model = PROGRAMS[name]()
    expected = train(copy.deepcopy(model))
    with watch() as report:
        watched = train(model)
    torch.testing.assert_close(watched, expected, rtol=0, atol=0)
    assert report.outputs
    assert report.status == "complete" or name in ("selection", "sparse", "nested"), report


def test_python_gets_plain_values():
    layer = nn.Linear(3, 3)
    with watch():
        y = layer(torch.randn(5, 3))
        positive = y[y > 0]
        values = [
            y.sum().item(),
            (y > 0).sum().item(),
            positive.numel(),
            len(positive),
            float(y.detach()[0, 0]),
        ]
        text = repr(y)
        with pytest.raises(RuntimeError, match="requires grad"):
            y.numpy()
        positive.sum().backward()
    assert [type(each) for each in values] == [float, int, int, int, float]
    assert json.loads(json.dumps(values)) == values
    assert type(positive) is torch.Tensor
    assert "grad_fn" in text


def test_the_program_gets_its_own_errors_and_warnings():
    layer = nn.Linear(3, 3)
    with watch() as report:
        y = layer(torch.randn(5, 3))
        with pytest.raises(RuntimeError, match="must match"):
            y + torch.ones(7)
        with pytest.warns(UserWarning, match="target size"):
            loss = F.mse_loss(y, torch.randn(3))
        loss.backward()
    assert report.status == "complete"


def test_tensors_are_freed_when_the_program_drops_them():
    layer = nn.Linear(3, 3)
    gc.disable()
    try:
        with watch():
            hidden = layer(torch.randn(5, 3))
            reference, loss = weakref.ref(hidden), (hidden + 1).sum()
            del hidden
            assert reference() is None
            loss.backward()
    finally:
        gc.enable()


def test_nothing_is_left_behind():
    call, layer = nn.Module.__call__, nn.Linear(3, 3)
    with contextlib.suppress(KeyboardInterrupt), watch() as report:
        layer(torch.randn(5, 3)).sum().backward()
        raise KeyboardInterrupt
    assert report.status == "failed"
    assert nn.Module.__call__ is call
    assert not torch._C._len_torch_dispatch_stack()
    assert not torch._C._len_torch_function_stack()
    assert not layer.weight._backward_hooks


def test_a_backward_pass_can_follow_the_block():
    torch.manual_seed(0)
    model, x = encoder(0.0), torch.randn(2, 5, 8)
    expected = torch.autograd.grad(model(x).square().sum(), list(model.parameters()))
    with watch():
        loss = model(x).square().sum()
    torch.testing.assert_close(torch.autograd.grad(loss, list(model.parameters())), expected, rtol=0, atol=0)


def test_a_compiled_model_runs_eagerly_and_compiles_afterwards():
    graphs = []
    model = torch.compile(nn.Linear(3, 3), backend=lambda graph, _: graphs.append(graph) or graph)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with watch() as report:
            model(torch.randn(5, 3)).relu().log().sum().backward()
    assert (graphs, [each.rule for each in report.shown]) == ([], ["domain"])
    model(torch.randn(5, 3))
    assert graphs
