"""What a constructor parameter's name says about its value."""

from __future__ import annotations

import re

WIDTH = "width"
"""Stands for a number of features. Each name gets one of its own."""
WIDTHS = ("32", "48", "96", "80", "112", "128", "144", "160", "176", "192")
MODULES = ("torch.nn.Identity()", "torch.nn.Tanh()", "torch.nn.Linear(32, 32)", "torch.nn.Conv2d(32, 32, 1)")
LAYER_CLASSES = ("torch.nn.Identity", "torch.nn.Conv2d", "torch.nn.Linear")
_COUNT = r"(n|nb|num|number_of|no_of)_?"

# The first pattern that matches decides. The second value is far from the first, so that a finding which
# rests on either shows by going away.
_VALUES: tuple[tuple[str, tuple[str, ...]], ...] = (
    (r"(use|is|has|with|do|add|apply|return|learn|enable|include|share|no)_(?!of_).*", ("False", "True")),
    (
        r"(.*_)?(bias|affine|causal|residual|normali[sz]e|training|trainable|inplace|first|last)",
        ("False", "True"),
    ),
    (r"pretrained|verbose|download|debug|distributed|cuda", ("False",)),
    (r"device", ("cpu",)),
    (r"dtype", ("torch.float32",)),
    (r"reduction", ("mean", "sum", "none")),
    (r"(.*_)?(eps|epsilon|tol|tolerance)(_.*)?", ("1e-05", "0.01")),
    (r"(.*_)?(drop|dropout|droppath|pdrop|prob|probability|smoothing)s?(_.*)?|dropout\w*", ("0.1", "0.3")),
    (r"(.*_)?(momentum|decay|discount|quantile)(_.*)?", ("0.9", "0.5")),
    (r"(.*_)?(spatial_dims?|ndims?|dimensions|n_dims|rank|dims)", ("2", "3", "[32, 48]", "32")),
    (r"axis", ("1", "-1")),
    (r"(.*_)?(head_?(dim|size|channels)|dim_?heads?|d_?head|d_?k|d_?v)", ("8", "16")),
    (rf"(.*_)?({_COUNT})?heads?(_num|_count)?|h", ("4", "2")),
    (r"(.*_)?(groups?|cardinality|experts|codebooks)", ("4", "2", "1")),
    (r"(.*_)?(kernel|filter_size|ksize|ks)(_size)?s?", ("3", "5", "1")),
    (r"(.*_)?(strides?|dilations?|padding|pad)", ("1", "2", "0")),
    (r"(.*_)?(patch|window|win|pool|block|chunk|grid)_?(size|len|length)s?|ws", ("4", "8", "16", "7", "64")),
    (
        r"(.*_)?(image|img|input|in|feat|fmap|out|output)_?(shape|res|resolution)",
        ("(32, 32)", "32", "(3, 32, 32)"),
    ),
    (r"(.*_)?(image|img|sample|spatial)_?size|(.*_)?resolution|height", ("32", "64", "(32, 32)", "224")),
    (r"(.*_)?(shape)", ("(32,)", "(32, 32)", "(3, 32, 32)")),
    (
        rf"(.*_)?(vocab\w*|{_COUNT}(tokens?|embeddings|words|items|users|nodes|codes)|codebook_size)",
        ("50", "70"),
    ),
    (
        rf"(.*_)?({_COUNT})?(class(es)?|labels|outputs|actions|bins|clusters|categories|tags)(_num)?",
        ("5", "7"),
    ),
    (r"(.*_)?(len|length|positions?|position_embeddings|ctx|n_fft|timesteps)", ("64", "128", "16")),
    (r"(.*_)?(sample_?rate|sampling_rate)|sr|fs", ("16000", "8000")),
    (r"(.*_)?(index|idx|id)", ("0", "1")),
    (r"(.*_)?(top_?k|k|order|degree|levels?|steps?|iters?|iterations)", ("2", "3", "1")),
    (rf"(.*_)?(depth|{_COUNT}(layers?|blocks?|stages?|repeats?)|layers|blocks)", ("2", "3", "[2, 2, 2, 2]")),
    (r"(.*_)?(mult|multiplier|expansion|expand|ratio|factor|upscale|rate)(_.*)?", ("2", "4", "0.5", "1")),
    (r"(.*_)?(p|power|exponent|gamma)", ("2.0", "0.5", "2")),
    (r"(.*_)?(temp|temperature|tau|sigma|std|scale|radius|cutoff)", ("1.0", "4.0", "2")),
    (r"(.*_)?(min|low|lower|start)(_.*)?", ("0.1", "1.0", "0")),
    (
        r"(.*_)?(margin|alpha|beta|lamb?da?|lamb|weight|coeff?|thresh(old)?|delta|lr|slope)(_.*)?\d?",
        ("0.5", "2.0"),
    ),
    (r"(.*_)?(act|activation|nonlinearity)(_.*)?", ("torch.nn.ReLU", "torch.nn.ReLU()", "relu")),
    (
        r"(.*_)?norm(_layer|_cls|_type|_fn|_name)?",
        ("torch.nn.Identity", "torch.nn.BatchNorm2d", "batch", "None"),
    ),
    (r"(.*_)?(loss|criterion)(_fn|_func|_function)?", ("torch.nn.MSELoss()", "torch.nn.L1Loss()")),
    (
        r"(?!d_|dim_|n_|num_)(.*_)?(model|modules?|net|network|backbone|encoder|decoder|fn|func|layer|body|transform)",
        MODULES,
    ),
    (r"in_?chans|(image|img)_channels|nc", ("3", WIDTH)),
    (
        r".*(dim|size|chan|feat|width|hid|emb|plane|filter|unit).*|(.*_)?(in|out|chs?)(_.*)?|d(_.*)?"
        r"|[cn]_?(in|out|\d)|c|inp|oup|n[dg]?f|nz",
        (WIDTH, "64", "4"),
    ),
    (rf"{_COUNT}_.*|n|.*_(num|count)", ("6", "3", "32")),
    (r"(.*_)?(max|high|upper|end|range)(_.*)?", ("4.0", "10.0", "8")),
)


def values_for(word: str) -> tuple[str, ...]:
    """The likeliest first. Empty if the name says nothing."""
    return next((values for pattern, values in _VALUES if re.fullmatch(pattern, word)), ())


def is_plural(word: str) -> bool:
    return re.search(r"(dims|sizes|depths|widths|strides|ratios|rates|scales|mults|_list)$", word) is not None


def names_a_resource(word: str) -> bool:
    """Nothing can stand in for a file, an address or a tokenizer."""
    pattern = r"(.*_)?(path|file(name)?|dir(ectory)?|folder|url|checkpoint|ckpt|tokenizer|loader|dataset)s?"
    return re.fullmatch(pattern, word) is not None
