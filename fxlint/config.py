"""The options of a check, shared by the command line, the Python API and the backend."""

from __future__ import annotations

import math
import numbers
import os
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Literal

from fxlint.errors import UsageError
from fxlint.finding import SEVERITY_RANK, Severity
from fxlint.limits import MAX_SIZE, LimitError, check_name, check_value, limited
from fxlint.spelling import described, excerpt, suggest

FLOAT_DTYPES = ("float16", "bfloat16", "float32", "float64")
FLOAT8_DTYPES = ("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz")
INTEGER_DTYPES = ("uint8", "int8", "int16", "int32", "int64")
DTYPES = (*FLOAT_DTYPES, *INTEGER_DTYPES, "bool", "complex64", "complex128", *FLOAT8_DTYPES)
AUTOCAST_DTYPES = ("float16", "bfloat16")
CAPTURES = ("record", "dynamo")
COMMENT_RULES = ("invalid-ignore", "unused-ignore")
"""The rules about `# fxlint: ignore[...]` comments. `select` does not turn them off."""

HEADROOM = 2.0
"""How many times larger than those that were measured the values of other batches are taken to get."""
DEFAULT_STEPS, DEFAULT_SECONDS = 50, 60.0
"""How many iterations `fxlint run` follows, and for how long at most."""
_CHOICES = {"capture": CAPTURES, "dependencies": ("fail", "warn", "ignore")}

_DTYPE_ALIASES = {
    "float16": "half fp16 f16",
    "bfloat16": "bf16",
    "float32": "float fp32 f32",
    "float64": "double fp64 f64",
    "uint8": "byte u8",
    "int8": "i8",
    "int16": "short i16",
    "int32": "int i32",
    "int64": "long i64",
    "complex64": "cfloat",
    "complex128": "cdouble",
}
DTYPE_SPELLINGS = {alias: name for name in DTYPES for alias in (name, *_DTYPE_ALIASES.get(name, "").split())}


@dataclass(frozen=True)
class Options:
    """Validated options. Dtypes go by torch's own names, such as `float16`."""

    dims: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    """The inclusive range of each named size."""
    dim_examples: Mapping[str, int] = field(default_factory=dict)
    """The example values that the user chose for named sizes: the 64 of `N=1..4096@64`."""
    dtype: str | None = None
    """Check a copy of the model, and its float inputs, in this dtype."""
    autocast: str | None = None
    eval: bool = False
    capture: Literal["record", "dynamo"] = "record"
    select: frozenset[str] | None = None
    ignore: frozenset[str] = frozenset()
    strict: bool = False
    scale: float = 1000.0
    """How large an input or a learned layer's output is likely to get."""
    assume_no_overflow: bool = True
    """Take wide sums and products not to overflow unless their likely range does."""
    max_paths: int = 16
    """How many sides of data-dependent branches to record beyond the example's own path."""
    confirm: bool | None = None
    """Search for an input on which each finding really happens. By default only notes get a short search."""
    confirm_seconds: float = 5.0
    """How much CPU time that search may take for one warning."""
    severity: Mapping[str, Severity] = field(default_factory=dict)
    """The severity that each of these rules gives in place of a warning or an error."""
    dependencies: Literal["fail", "warn", "ignore"] = "fail"
    """What a finding inside an installed package does to the check."""
    per_file_ignores: Mapping[str, frozenset[str]] = field(default_factory=dict)
    """The rules to skip in the files that match each pattern."""
    baseline: Path | None = None
    root: Path | None = None
    """The directory from which `per_file_ignores` and the baseline name files."""

    def selects(self, rule: str) -> bool:
        return rule not in self.ignore and (
            self.select is None or rule in self.select or rule in COMMENT_RULES
        )


_DERIVED = ("dim_examples", "per_file_ignores", "baseline", "root")
OPTION_NAMES = tuple(option.name for option in fields(Options) if option.name not in _DERIVED)
"""The options that a call may give."""


def make_options(settings: Mapping[str, Any], rules: Collection[str], base: Options | None = None) -> Options:
    """Validate options as a user spells them, and lay them over `base`. A value of None changes nothing.

    `rules` names every rule. As in ruff, `ignore` adds to that of `base`, and `select` starts afresh.
    """
    base = base or Options()
    values: dict[str, Any] = {}
    for name, value in settings.items():
        if name not in OPTION_NAMES:
            raise UsageError(f"unknown option `{excerpt(name)}`{suggest(name, OPTION_NAMES)}")
        if value is None:
            continue
        check_value(value, f"`{name}`")
        if name == "dims":
            ranges, examples = _dims(value)
            kept = {size: example for size, example in base.dim_examples.items() if size not in ranges}
            values["dims"], values["dim_examples"] = {**base.dims, **ranges}, kept | examples
        else:
            values[name] = _validated(name, value, rules)
    inherited = frozenset[str]() if "select" in values else base.ignore
    values["ignore"] = inherited | values.get("ignore", frozenset())
    values["severity"] = {**base.severity, **values.get("severity", {})}
    return replace(base, **values)


def with_sizes(options: Options, names: Collection[str]) -> Options:
    """Without the other named sizes."""
    dims = {name: span for name, span in options.dims.items() if name in names}
    examples = {name: size for name, size in options.dim_examples.items() if name in names}
    return replace(options, dims=dims, dim_examples=examples)


def dtype_name(spelling: object, allowed: Collection[str] = DTYPES) -> str:
    """Torch's own name for a dtype given as `fp16`, `half`, `torch.float16` or the dtype itself."""
    text = str(spelling).strip()
    key = text.lower().removeprefix("torch.")
    name = DTYPE_SPELLINGS.get(key)
    if name is None:
        spellings = [alias for alias, meaning in DTYPE_SPELLINGS.items() if meaning in allowed]
        hint = suggest(key, spellings) or f"; choose from {', '.join(allowed)}"
        raise UsageError(f"unknown dtype `{excerpt(text)}`{hint}")
    if name not in allowed:
        raise UsageError(f"`{text}` cannot be used here; choose from {', '.join(allowed)}")
    return name


def rule_name(spelling: str, rules: Collection[str]) -> str:
    """The rule that is meant, whatever the letter case and with `_` for `-`."""
    name = spelling.strip().lower().replace("_", "-")
    known = [*rules, *COMMENT_RULES]
    if name not in known:
        hint = suggest(name, known) or "; `fxlint explain` lists the rules"
        raise UsageError(f"unknown rule `{excerpt(spelling.strip())}`{hint}")
    return name


def writable_directory(given: object, purpose: str) -> Path:
    """A directory that exists or can be made. It is checked early, since its first use may be days away."""
    if not isinstance(given, str | os.PathLike) or not str(given):
        raise UsageError(f"cannot {purpose} to {given!r}: it is not the path of a directory")
    path = Path(given).expanduser().absolute()
    existing = next(each for each in (path, *path.parents) if os.path.exists(each))
    if not existing.is_dir():
        raise UsageError(f"cannot {purpose} to `{given}`: `{existing}` is not a directory")
    if not os.access(existing, os.W_OK):
        raise UsageError(f"cannot {purpose} to `{given}`: permission denied")
    return path


def _validated(name: str, value: Any, rules: Collection[str]) -> Any:
    if name in ("select", "ignore"):
        return rule_names(name, value, rules)
    if name == "severity":
        return _severities(value, rules)
    if name in ("dtype", "autocast"):
        try:
            return dtype_name(value, FLOAT_DTYPES if name == "dtype" else AUTOCAST_DTYPES)
        except UsageError as error:
            raise UsageError(f"{name}: {error}") from None
    if name in _CHOICES:
        return _choice(f"`{name}`", value, _CHOICES[name])
    if name in ("scale", "confirm_seconds"):
        if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 < float(value) < math.inf:
            what = "the scale" if name == "scale" else "the seconds for each search"
            raise UsageError(f"{what} must be a positive, finite number, not {described(value)}")
        return float(value)
    if name == "max_paths":
        if not _is_count(value):
            raise UsageError(f"the number of paths must be a whole number from 0 up, not {described(value)}")
        return int(value)
    if not isinstance(value, bool):
        raise UsageError(f"`{name}` must be true or false, not {described(value)}")
    return value


def _choice(what: str, value: Any, choices: Collection[str]) -> Any:
    word = str(value).strip().lower()
    if word not in choices:
        raise UsageError(f"{what} cannot be `{excerpt(value)}`{suggest(word, choices, 'there are')}")
    return word


def _severities(value: Any, rules: Collection[str]) -> dict[str, Severity]:
    if not isinstance(value, Mapping):
        raise UsageError(
            f"`severity` maps each rule to `error`, `warning` or `note`, and is not {excerpt(repr(value))}"
        )
    return {
        rule_name(str(rule), rules): _choice(f"the severity of `{excerpt(rule)}`", level, SEVERITY_RANK)
        for rule, level in value.items()
    }


def rule_names(option: str, value: Any, rules: Collection[str]) -> frozenset[str]:
    """The rules in a list, or in one string with commas."""
    is_list = isinstance(value, Iterable) and not isinstance(value, str | Mapping)
    items = limited(value, "rules in one list") if is_list else [value]
    if not all(isinstance(item, str) for item in items):
        raise UsageError(f"`{excerpt(option)}` takes rule names, not {excerpt(repr(value))}")
    names = frozenset(rule_name(word, rules) for item in items for word in item.replace(",", " ").split())
    if option == "select" and not names:
        # Most often an unset shell variable. Checking nothing would pass for a clean result.
        raise UsageError("`select` names no rule, so nothing would be checked")
    return names


def _dims(value: Any) -> tuple[dict[str, tuple[int, int]], dict[str, int]]:
    if not isinstance(value, Mapping):
        raise UsageError(
            f"`dims` maps each name to its range, as in {{'N': (1, 4096)}}, not {excerpt(repr(value))}"
        )
    ranges, examples = {}, {}
    for name, given in limited(value.items(), "named sizes"):
        if not isinstance(name, str) or not name.isidentifier():
            raise UsageError(f"`{excerpt(name)}` cannot name a size; use a name such as N")
        check_name(name)
        low, high, example = _dim(name, given)
        if max(low, high, example or 0) > MAX_SIZE:
            raise LimitError(f"the size {name} cannot be over 2**63 - 1, which is the most that torch holds")
        if low > high:
            raise UsageError(f"the range of {name}, {low}..{high}, is empty")
        ranges[name] = (low, high)
        if example is not None:
            if not low <= example <= high:
                raise UsageError(f"the example {name}={example} is outside its range, {low}..{high}")
            examples[name] = example
    return ranges, examples


def _dim(name: str, given: Any) -> tuple[int, int, int | None]:
    """The two ends of a size's range, and its example value if one is given."""
    if isinstance(given, str):
        span, at, example = given.partition("@")
        low, dots, high = span.partition("..")
        try:
            return _count(low), _count(high if dots else low), _count(example) if at else None
        except ValueError:
            raise UsageError(
                f"cannot read the size `{name}={excerpt(given)}`; write {name}=1..4096, "
                f"or {name}=1..4096@64 to run the example with 64"
            ) from None
    ends = given if isinstance(given, tuple | list) else (given, given)
    if len(ends) != 2 or not all(_is_count(end) for end in ends):
        raise UsageError(
            f"the range of {name} must be two whole numbers such as (1, 4096), not {excerpt(repr(given))}"
        )
    return int(ends[0]), int(ends[1]), None


def _count(text: str) -> int:
    """A whole number written as `4096`, `100_000`, `1e5` or `2**20`."""
    match = re.fullmatch(r"(\d[\d_]*)(?:(e|\*\*|\^)(\d\d?))?", text.replace(" ", "").lower())
    if match is None:
        raise ValueError(text)
    base, power = min(int(match[1]), MAX_SIZE + 1), int(match[3] or 0)
    return int(base * 10**power if match[2] in (None, "e") else base**power)


def _is_count(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) >= 0
