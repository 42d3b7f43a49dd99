import re

import pytest
import torch

from fxlint.config import Options, make_options
from fxlint.errors import UsageError

RULES = ("div-by-zero", "domain", "int-overflow")


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"dtype": None}, Options()),
        ({"dtype": "FP16", "autocast": torch.bfloat16}, Options(dtype="float16", autocast="bfloat16")),
        ({"select": "Div_By_Zero, domain"}, Options(select=frozenset(RULES[:2]))),
        ({"ignore": ["div-by-zero,domain", "int-overflow"]}, Options(ignore=frozenset(RULES))),
        ({"dims": {"N": (1, 9), "B": 8, "T": "64"}}, Options(dims={"N": (1, 9), "B": (8, 8), "T": (64, 64)})),
        ({"dims": {"N": "1_0..1e5@2**6"}}, Options(dims={"N": (10, 100_000)}, dim_examples={"N": 64})),
        ({"scale": 10, "max_paths": 0}, Options(scale=10.0, max_paths=0)),
    ],
)
def test_spellings(settings, expected):
    assert make_options(settings, RULES) == expected


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"stirct": True}, "did you mean `strict`?"),
        ({"select": "div-by-0"}, "did you mean `div-by-zero`?"),
        ({"select": ""}, "nothing would be checked"),
        ({"ignore": 3}, "takes rule names"),
        ({"dtype": "flaot16"}, "did you mean `float16`?"),
        ({"dtype": "int8"}, "choose from float16"),
        ({"autocast": "float32"}, "choose from float16, bfloat16"),
        ({"capture": "dinamo"}, "did you mean `dynamo`?"),
        ({"scale": float("nan")}, "positive, finite"),
        ({"max_paths": -1}, "from 0 up"),
        ({"strict": "no"}, "true or false, not the string 'no'"),
        ({"dims": ["N"]}, "maps each name"),
        ({"dims": {"N": "1-9"}}, "write N=1..4096"),
        ({"dims": {"N": (9, 1)}}, "is empty"),
        ({"dims": {"N": (1, 2.5)}}, "two whole numbers"),
        ({"dims": {"N": "1..9@10"}}, "outside its range"),
    ],
)
def test_mistakes(settings, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        make_options(settings, RULES)
