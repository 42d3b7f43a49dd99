"""Everyday float32 layers are proven finite, forward and backward, and so get not even a note."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxlint

LABELS = torch.tensor([0, 3, 1, 2])
SLOTS = torch.tensor([[0], [0], [2], [2]]).expand(4, 8)
ROWS, SEQUENCE, IMAGE = (4, 8), (4, 6, 8), (2, 4, 6, 6)
ACTIVATIONS = (
    "ReLU", "ReLU6", "LeakyReLU", "PReLU", "RReLU", "ELU", "SELU", "CELU", "GELU", "SiLU", "Mish", "Softplus",
    "Sigmoid", "LogSigmoid", "Tanh", "Softsign", "Tanhshrink", "Hardtanh", "Hardsigmoid", "Hardswish",
    "Hardshrink", "Softshrink", "GLU", "Dropout", "AlphaDropout",
)  # fmt: skip


def attention(**options):
    return lambda x: F.scaled_dot_product_attention(x, x, x, **options)


class SelfAttention(nn.MultiheadAttention):
    def forward(self, x):
        return super().forward(x, x, x)


class Lookup(nn.Module):
    def __init__(self, table):
        super().__init__()
        self.table = table

    def forward(self, x):
        return self.table(LABELS.view(4, 1)).view_as(x) + x


LAYERS = {
    **{name: (getattr(nn, name), ROWS) for name in ACTIVATIONS},
    "tanh GELU": (lambda: nn.GELU("tanh"), ROWS),
    "Linear": (lambda: nn.Linear(8, 8), ROWS),
    "Conv1d": (lambda: nn.Conv1d(6, 4, 3), SEQUENCE),
    "Conv2d": (lambda: nn.Conv2d(4, 4, 3, padding=1, padding_mode="reflect"), IMAGE),
    "ConvTranspose2d": (lambda: nn.ConvTranspose2d(4, 4, 3), IMAGE),
    "LayerNorm": (lambda: nn.LayerNorm(8), SEQUENCE),
    "RMSNorm": (lambda: nn.RMSNorm(8), SEQUENCE),
    "GroupNorm": (lambda: nn.GroupNorm(2, 4), IMAGE),
    "BatchNorm1d": (lambda: nn.BatchNorm1d(6), SEQUENCE),
    "BatchNorm2d": (lambda: nn.BatchNorm2d(4), IMAGE),
    "BatchNorm2d in eval": (lambda: nn.BatchNorm2d(4).eval(), IMAGE),
    "InstanceNorm2d": (lambda: nn.InstanceNorm2d(4, affine=True), IMAGE),
    "LocalResponseNorm": (lambda: nn.LocalResponseNorm(2), IMAGE),
    "Softmax": (lambda: nn.Softmax(-1), ROWS),
    "LogSoftmax": (lambda: nn.LogSoftmax(-1), ROWS),
    "MultiheadAttention": (lambda: SelfAttention(8, 2), SEQUENCE),
    "TransformerEncoderLayer": (lambda: nn.TransformerEncoderLayer(8, 2, 16), SEQUENCE),
    "Transformer": (
        lambda: nn.Sequential(*(nn.TransformerEncoderLayer(8, 2, 16, norm_first=True) for _ in range(6))),
        SEQUENCE,
    ),
    "post-norm Transformer": (
        lambda: nn.Sequential(*(nn.TransformerEncoderLayer(8, 2, 16) for _ in range(4))),
        SEQUENCE,
    ),
    "LayerNorm with BERT's epsilon": (lambda: nn.LayerNorm(768, eps=1e-12), (2, 16, 768)),
    "MaxPool2d": (lambda: nn.MaxPool2d(2), IMAGE),
    "AvgPool2d": (lambda: nn.AvgPool2d(2), IMAGE),
    "AdaptiveAvgPool2d": (lambda: nn.AdaptiveAvgPool2d(4), IMAGE),
    "AdaptiveMaxPool2d": (lambda: nn.AdaptiveMaxPool2d(4), IMAGE),
    "Embedding": (lambda: Lookup(nn.Embedding(4, 8)), ROWS),
    "EmbeddingBag": (lambda: Lookup(nn.EmbeddingBag(4, 8)), ROWS),
    "RNN": (lambda: nn.RNN(8, 8), SEQUENCE),
    "GRU": (lambda: nn.GRU(8, 8), SEQUENCE),
    "LSTM": (lambda: nn.LSTM(8, 8), SEQUENCE),
    "long GRU": (lambda: nn.GRU(8, 8), (100, 2, 8)),
    "long LSTM": (lambda: nn.LSTM(8, 8), (100, 2, 8)),
    **{
        f"{mode} upsampling": (lambda mode=mode: nn.Upsample(scale_factor=2, mode=mode), IMAGE)
        for mode in ("nearest", "bilinear", "bicubic")
    },
}
FUNCTIONS = {
    "attention": (attention(), IMAGE),
    "causal attention": (attention(is_causal=True), IMAGE),
    "attention with dropout": (attention(dropout_p=0.1), IMAGE),
    "cross entropy": (lambda x: F.cross_entropy(x, LABELS), ROWS),
    "smoothed cross entropy": (lambda x: F.cross_entropy(x, LABELS, label_smoothing=0.1), ROWS),
    "weighted cross entropy": (lambda x: F.cross_entropy(x, LABELS, torch.arange(1.0, 9)), ROWS),
    "soft cross entropy": (lambda x: F.cross_entropy(x[:2], x[2:].softmax(-1)), ROWS),
    "BCE with logits": (lambda x: F.binary_cross_entropy_with_logits(x[:2], x[2:].sigmoid()), ROWS),
    "BCE": (lambda x: F.binary_cross_entropy(x.sigmoid(), torch.eye(4, 8)), ROWS),
    "MSE": (lambda x: F.mse_loss(x[:2], x[2:]), ROWS),
    "L1": (lambda x: F.l1_loss(x[:2], x[2:]), ROWS),
    "smooth L1": (lambda x: F.smooth_l1_loss(x[:2], x[2:]), ROWS),
    "Huber": (lambda x: F.huber_loss(x[:2], x[2:]), ROWS),
    "KL": (lambda x: F.kl_div(*x.log_softmax(-1).chunk(2), log_target=True, reduction="batchmean"), ROWS),
    "triplet margin": (lambda x: F.triplet_margin_loss(x[:1], x[1:2], x[2:3]), ROWS),
    "logsumexp": (lambda x: x.logsumexp(-1), ROWS),
    "logaddexp": (lambda x: torch.logaddexp(x[:2], x[2:]), ROWS),
    "normalize": (F.normalize, ROWS),
    "cosine similarity": (lambda x: F.cosine_similarity(x[:2], x[2:]), ROWS),
    "pairwise distance": (lambda x: F.pairwise_distance(x[:2], x[2:]), ROWS),
    "cdist": (lambda x: torch.cdist(x[:2], x[2:]), ROWS),
    "large cdist": (lambda x: torch.cdist(x[:30], x[30:]), (60, 8)),
    "norm": (lambda x: x.norm(dim=1), ROWS),
    "1-norm": (lambda x: x.norm(p=1, dim=1), ROWS),
    "largest magnitude": (lambda x: x.norm(p=torch.inf, dim=1), ROWS),
    "amax": (lambda x: x.amax(1), ROWS),
    "max": (lambda x: x.max(), ROWS),
    "median": (lambda x: x.median(), ROWS),
    "var": (lambda x: x.var(1), ROWS),
    "segment max": (
        lambda x: torch.zeros(4, 8).scatter_reduce(0, SLOTS, x, "amax", include_self=False),
        ROWS,
    ),
    "RMS by hand": (lambda x: x * (x.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt(), ROWS),
    "root with an epsilon": (lambda x: (x.pow(2).sum(-1) + 1e-8).sqrt(), ROWS),
    "cumsum": (lambda x: x.cumsum(1), ROWS),
    "cumprod": (lambda x: (1 - x.sigmoid() + 1e-10).cumprod(1), ROWS),
    "grid_sample": (lambda x: F.grid_sample(x, x[..., :2].tanh(), align_corners=False), IMAGE),
}


def assert_silent(model, shape):
    report = fxlint.check(model, (torch.randn(shape, requires_grad=True),))
    assert report.status == "complete"
    assert [finding.message for finding in report.findings] == []


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_is_silent(name):
    build, shape = LAYERS[name]
    assert_silent(build(), shape)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_is_silent(name):
    assert_silent(*FUNCTIONS[name])
