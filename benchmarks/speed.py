"""The CPU time of a whole check, against that of `torch.export` for the forward pass alone.

python benchmarks/speed.py zoo      the models of zoo.py; needs transformers and torch_geometric
python benchmarks/speed.py llama    a 70B Llama at 4,096 tokens, and the same with a tenth of the layers
python benchmarks/speed.py start    the wall time of `fxlint check` on a small file, against `import torch`
"""

import argparse
import gc
import inspect
import json
import logging
import resource
import statistics
import subprocess
import sys
import time
import warnings
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from io import StringIO
from pathlib import Path

import torch

import fxlint
from fxlint.sandbox.environment import environment

LLAMA_70B = {
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
    "use_cache": False,
}
TOKENS = 4096


def seconds_for(function, *args):
    gc.collect()
    start = time.process_time()
    function(*args)
    return time.process_time() - start


def export(model, args, kwargs):
    with redirect_stderr(StringIO()), redirect_stdout(StringIO()):
        torch.export.export(model, args, kwargs)


def check(model, args, kwargs):
    report = fxlint.check(model, args, kwargs)
    assert report.status == "complete", report.unchecked


def zoo_models():
    import zoo

    for name, factory in vars(zoo).items():
        if inspect.isfunction(factory) and not name.startswith("_"):
            torch.manual_seed(0)
            model, inputs = factory()
            yield name, (model, (), inputs) if isinstance(inputs, dict) else (model, inputs, {})


def compare_on_zoo(repeats):
    """Both are warmed up on a model from outside the zoo, so that neither pays for its imports."""
    warm_up = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.LayerNorm(4)), (torch.randn(2, 4),), {}
    export(*warm_up), check(*warm_up)
    models = dict(zoo_models())
    for number in range(repeats):
        print(f"\npass {number + 1:<8} check  export")
        totals = [0, 0]
        for name, call in models.items():
            checking = seconds_for(check, *call)
            try:
                exporting = seconds_for(export, *call)
            except Exception:
                print(f"{name:12} {checking:6.2f}  cannot trace it")
                continue
            print(f"{name:12} {checking:6.2f} {exporting:7.2f}")
            totals = [totals[0] + checking, totals[1] + exporting]
        print(f"{'total':12} {totals[0]:6.2f} {totals[1]:7.2f}   ratio {totals[0] / totals[1]:.2f}")


def llama(layers, is_masked=True):
    import transformers

    config = transformers.AutoConfig.for_model("llama", num_hidden_layers=layers, **LLAMA_70B)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()
    ids = torch.randint(3, config.vocab_size, (1, TOKENS))
    mask = {"attention_mask": (torch.arange(TOKENS) < TOKENS - 96).long()[None]} if is_masked else {}
    return model, (), {"input_ids": ids, "labels": ids.clone(), **mask}


def measure_llama(tool, layers, is_masked):
    """The best of three, after a warm-up. Each figure has a process, and so a peak, of its own."""
    run = check if tool == "check" else export
    with ExitStack() as building_in:
        building_in.enter_context(environment() if run is check else torch.device("meta"))
        small = llama(1, is_masked)
        start = time.process_time()
        call = llama(layers, is_masked)
        building = time.process_time() - start
        if run is export:
            building_in.close()
        run(*small)
        seconds = min(seconds_for(run, *call) for _ in range(3))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    size = sum(each.numel() for each in call[0].parameters())
    print(json.dumps({"seconds": seconds, "building": building, "peak": peak, "size": size}))


def compare_on_llama(flags):
    def measured(tool, layers):
        command = [sys.executable, __file__, "llama", "--only", tool, "--layers", str(layers), *flags]
        found = json.loads(
            subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.splitlines()[-1]
        )
        print(
            f"{tool:6} {layers} layers, {found['size'] / 1e9:.1f}B weights: {found['seconds']:.1f} s "
            f"after {found['building']:.1f} s to build, {found['peak']:.2f} GB at the peak"
        )
        return found["seconds"]

    tenth, whole, exporting = measured("check", 8), measured("check", 80), measured("export", 80)
    print(
        f"check / export: {whole / exporting:.2f}; ten times the layers: {whole / tenth:.1f} times the time"
    )


def compare_start(rounds=15):
    target = f"{Path(__file__).parents[1] / 'examples' / 'scatter_mean.py'}:VoxelPool"
    commands = {
        "import torch": ["-c", "import torch"],
        "fxlint check": ["-m", "fxlint", "check", target, "--no-cache", "--exit-zero"],
    }
    times = {name: [] for name in commands}
    for _ in range(rounds):
        for name, command in commands.items():
            start = time.perf_counter()
            subprocess.run([sys.executable, *command], capture_output=True, check=True)
            times[name].append(time.perf_counter() - start)
    importing, checking = map(statistics.median, times.values())
    print(f"import torch {importing:.2f} s, fxlint check {checking:.2f} s, ratio {checking / importing:.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("benchmark", choices=["zoo", "llama", "start"])
    parser.add_argument("--repeats", type=int, default=2, help="passes over the zoo")
    parser.add_argument("--only", choices=["check", "export"], help="measure one tool on the Llama")
    parser.add_argument("--layers", type=int, default=80, help="with --only")
    parser.add_argument("--no-mask", action="store_true", help="give the Llama no attention_mask")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    if arguments.benchmark == "zoo":
        compare_on_zoo(arguments.repeats)
    elif arguments.benchmark == "start":
        compare_start()
    elif arguments.only:
        measure_llama(arguments.only, arguments.layers, not arguments.no_mask)
    else:
        compare_on_llama(["--no-mask"] * arguments.no_mask)


if __name__ == "__main__":
    main()
