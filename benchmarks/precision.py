"""`plan_precision` on real checkpoints, which are downloaded from the Hugging Face hub.

python benchmarks/precision.py [NAME...]
"""

import copy
import sys
import time

import torch
import transformers as hf
from torch import nn

import fxlint

CHECKPOINTS = {
    "distilgpt2": ("distilbert/distilgpt2", hf.AutoModelForCausalLM),
    "gpt2": ("openai-community/gpt2", hf.AutoModelForCausalLM),
    "t5-small": ("google-t5/t5-small", hf.AutoModelForSeq2SeqLM),
    "flan-t5-small": ("google/flan-t5-small", hf.AutoModelForSeq2SeqLM),
    "bert": ("google-bert/bert-base-uncased", hf.AutoModel),
    "vit": ("google/vit-base-patch16-224", hf.AutoModelForImageClassification),
    "whisper-tiny": ("openai/whisper-tiny", hf.AutoModelForSpeechSeq2Seq),
}
PROMPTS = [
    "Translate to German: The house by the river has been empty for years.",
    "Answer the question: which planet is closest to the sun, and why is it so hot?",
    "Summarize: The committee met on Tuesday, heard three witnesses, and adjourned without a vote.",
]
UNSEEN = [
    "Is this review positive or negative? The soup was cold and the waiter never came back.",
    "Write a short poem about rain in November.",
    "What is 17 times 23? Explain each step.",
]
AUTOCAST_LIMIT = 512
"""ModelOpt's AutoCast keeps in float32 whatever passes this on its calibration data."""


def batch_of(name, prompt):
    torch.manual_seed(len(prompt))
    if name == "vit":
        return {
            "pixel_values": nn.functional.interpolate(torch.rand(1, 3, 14, 14), size=224, mode="bilinear") * 2
            - 1
        }
    ids = hf.AutoTokenizer.from_pretrained(CHECKPOINTS[name][0])(prompt, return_tensors="pt").input_ids
    if name == "whisper-tiny":
        return {"input_features": torch.randn(1, 80, 3000).mul(0.3).clamp(-1, 1), "decoder_input_ids": ids}
    return {"input_ids": ids} | (
        {"decoder_input_ids": nn.functional.pad(ids, (1, -1))} if "t5" in name else {}
    )


def is_linear(module):
    return isinstance(module, nn.Linear | hf.pytorch_utils.Conv1D)


def error_of(model, exact, batches):
    return max(float((model(**each)[0].float() - exact(**each)[0]).abs().max()) for each in batches)


def share_in_float32(model):
    sizes = [(each.numel(), each.dtype is torch.float32) for each in model.parameters()]
    return sum(size for size, is_wide in sizes if is_wide) / sum(size for size, _ in sizes)


def nearest_approach(model, plan, batch):
    """How near a search gets to any linear layer's bound, by choosing the input of the norm before it."""
    bounds, shares = {each.module: each.bound for each in plan.layers if each.verdict == "proven"}, []
    norms, feeds = {}, {}

    def note(path, module, args, result):
        if "Norm" in type(module).__name__:
            norms[result.data_ptr()] = module, result
        elif is_linear(module) and path in bounds and args[0].data_ptr() in norms:
            feeds[path] = norms[args[0].data_ptr()][0], module

    hooks = [
        each.register_forward_hook(lambda *given, path=path: note(path, *given))
        for path, each in model.named_modules()
    ]
    model(**batch)
    for hook in hooks:
        hook.remove()
    for path, (norm, layer) in feeds.items():
        rows = layer.weight if isinstance(layer, nn.Linear) else layer.weight.T
        # For each of the longest rows, the direction that gives it the most.
        directions = (rows * norm.weight)[(rows * norm.weight).norm(dim=1).topk(32).indices]
        given = torch.cat([directions, -directions]) * 1e3
        shares.append(float(layer(norm(given)).abs().max()) / bounds[path])
    return max(shares, default=0)


@torch.no_grad()
def measure(name):
    repository, kind = CHECKPOINTS[name]
    model = kind.from_pretrained(repository, dtype=torch.float32).eval()
    batches = [batch_of(name, each) for each in PROMPTS]
    model(**batches[0])
    start = time.perf_counter()
    for each in batches:
        model(**each)
    forward, start = time.perf_counter() - start, time.perf_counter()
    plan = fxlint.plan_precision(model, batches)
    seconds = time.perf_counter() - start
    linear = [each for each in plan.layers if is_linear(model.get_submodule(each.module))]
    proven = sum(each.verdict == "proven" for each in linear)
    by_rule = [model.get_submodule(each.module) for each in plan.layers if each.peak > AUTOCAST_LIMIT]
    weights = {id(each): each.numel() for module in by_rule for each in module.parameters(recurse=False)}
    print(
        f"{name}: {proven}/{len(linear)} linear layers proven, "
        f"a search gets to {nearest_approach(model, plan, batches[0]):.3f} of a bound; "
        f"keeps {len(plan.keep)} modules, {plan.kept_share:.1%} of the weights "
        f"(the rule of {AUTOCAST_LIMIT}: {len(by_rule)}, "
        f"{sum(weights.values()) / model.num_parameters():.1%}); "
        f"error {plan.relative_error:.2%}; {seconds / (10 * forward + 5):.2f} of 10 passes plus 5 s",
        flush=True,
    )
    if name == "flan-t5-small":
        unseen = [batch_of(name, each) for each in UNSEEN]
        others = {
            "planned": plan.apply(copy.deepcopy(model)),
            "as transformers loads it": kind.from_pretrained(repository, dtype=torch.float16),
            "half()": copy.deepcopy(model).half(),
        }
        for label, each in others.items():
            print(
                f"  {label}: error {error_of(each, model, unseen):.3f} on unseen prompts, "
                f"{share_in_float32(each):.1%} in float32"
            )
    return proven, len(linear)


def main():
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    proven, total = map(sum, zip(*map(measure, sys.argv[1:] or CHECKPOINTS), strict=True))
    print(f"in all: {proven}/{total} linear layers proven ({proven / total:.0%})")


if __name__ == "__main__":
    main()
