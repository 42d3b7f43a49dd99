"""How often fxlint finds inputs that a model accepts, when it is told nothing.

    python benchmarks/inference.py cases nn pyg transformers vision

`cases` also checks each program of tests/cases on its inferred inputs. The others need their libraries.
"""

import importlib.util
import sys
import time
import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path

from torch import nn

from fxlint.capture.eager.construction import watch_allocations
from fxlint.config import Options
from fxlint.errors import FxlintError
from fxlint.linter import lint
from fxlint.targets.inputs import make_program
from fxlint.targets.request import InputRequest
from fxlint.targets.signatures import Call

LAYERS = """
Linear(7,3) Bilinear(5,6,3) Conv1d(4,8,3) Conv2d(4,8,3) Conv3d(2,8,3) ConvTranspose2d(8,4,3,2) BatchNorm1d(9)
BatchNorm2d(9) BatchNorm3d(9) InstanceNorm2d(5,affine=True) GroupNorm(2,10) LayerNorm([5,7]) RMSNorm(11)
Embedding(10,4) EmbeddingBag(10,4) LSTM(10,20,2) GRU(10,20,batch_first=True) RNN(5,6) LSTMCell(5,6)
GRUCell(5,6) MultiheadAttention(32,4) MultiheadAttention(32,4,kdim=10,vdim=12,batch_first=True)
TransformerEncoderLayer(32,4) TransformerDecoderLayer(32,4) Transformer(32,4,1,1) MaxPool2d(2) AvgPool3d(2)
AdaptiveAvgPool2d(2) PixelShuffle(2) Unfold(3) Fold((4,5),2) Upsample(scale_factor=2,mode='bilinear')
CrossEntropyLoss() NLLLoss() BCELoss() BCEWithLogitsLoss() MSELoss() KLDivLoss() CTCLoss() TripletMarginLoss()
CosineEmbeddingLoss() GaussianNLLLoss() MarginRankingLoss() MultiMarginLoss() PoissonNLLLoss()
CosineSimilarity() PReLU(7) GLU() LazyLinear(4) LazyConv2d(4,3) LazyBatchNorm2d()
AdaptiveLogSoftmaxWithLoss(16,20,[5,10]) Softmax2d() LocalResponseNorm(2) Unflatten(1,(3,5))
"""
GRAPH_LAYERS = """
GCNConv(8,4) GATConv(8,4,2) GATv2Conv(8,4) SAGEConv(8,4) GINConv(nn.Linear(8,4)) ChebConv(8,4,2)
GINEConv(nn.Linear(8,4),edge_dim=3) GraphConv(8,4) TransformerConv(8,4,edge_dim=5) RGCNConv(8,4,3)
EdgeConv(nn.Linear(16,4)) NNConv(8,4,nn.Linear(3,32)) APPNP(2,.1) SGConv(8,4) TAGConv(8,4) ARMAConv(8,4)
GatedGraphConv(32,2) CGConv(8,3) PointNetConv(nn.Linear(11,4)) GCN2Conv(8,.1) GMMConv(8,4,2,3)
DenseGCNConv(8,4) DenseSAGEConv(8,4) TopKPooling(8) SAGPooling(8) GraphNorm(8) GCN(8,16,2) GAT(8,16,2)
GraphUNet(8,16,4,2) SAGEConv(-1,4) LightGCN(30,8,2) Set2Set(8,2) HypergraphConv(8,4) FiLMConv(8,4)
MLP([8,16,2])
"""
ENCODERS = """
roberta albert electra deberta-v2 gpt_neox phi vit_mae deit beit dinov2 wav2vec2 hubert videomae yolos
audio-spectrogram-transformer clip_vision_model siglip_vision_model layoutlm mpnet timesformer vilt
"""
TORCHVISION = """
alexnet vgg11 resnet18 squeezenet1_0 densenet121 inception_v3 googlenet mobilenet_v3_small shufflenet_v2_x0_5
efficientnet_b0 convnext_tiny vit_b_32 swin_t maxvit_t lraspp_mobilenet_v3_large r3d_18 s3d raft_small
ssdlite320_mobilenet_v3_large
"""
TIMM = "vit_tiny_patch16_224 resnet10t mixer_s32_224 levit_128s mobilevit_xxs test_vit"


def torch_layers():
    return {text: partial(eval, text, dict(vars(nn))) for text in LAYERS.split()}


def graph_layers():
    import torch_geometric.nn

    return {text: partial(eval, text, vars(torch_geometric.nn) | {"nn": nn}) for text in GRAPH_LAYERS.split()}


def transformers_models():
    from transformers import AutoConfig, AutoModel

    small = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4}
    half = {"layers": 1, "attention_heads": 4, "ffn_dim": 32}
    both = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in half.items()}
    configs = {
        **dict.fromkeys(ENCODERS.split(), small),
        **dict.fromkeys(("bart", "whisper", "speech_to_text", "pegasus"), both | {"d_model": 32}),
        **{kind: {"text_config": small, "vision_config": small} for kind in ("clip", "siglip")},
        **{kind: {} for kind in ("segformer", "mobilenet_v2", "patchtst", "encodec")},
        "qwen2": small | {"num_key_value_heads": 2, "vocab_size": 99},
        "mamba": {"hidden_size": 32, "num_hidden_layers": 1},
    }

    def build(kind):
        return AutoModel.from_config(AutoConfig.for_model(kind, **configs[kind])).train()

    return {kind: partial(build, kind) for kind in configs}


def vision_models():
    import timm
    import torchvision

    def build(name):
        options = {"weights_backbone": None} if name.endswith("large") else {}
        return torchvision.models.get_model(name, weights=None, **options)

    models = {name: partial(build, name) for name in TORCHVISION.split()}
    return models | {name: partial(timm.create_model, name) for name in TIMM.split()}


def infer(model):
    return make_program(model, Call(), InputRequest(), source="")


def measure(group, models):
    seconds = []
    for name, build in models.items():
        model, start = build(), time.process_time()
        try:
            print(f"  {name}: {' '.join(infer(model).inferred)}")
            seconds.append(time.process_time() - start)
        except FxlintError:
            print(f"  {name}: NOT INFERRED")
    median = sorted(seconds)[len(seconds) // 2]
    print(f"{group}: {len(seconds)} of {len(models)} inferred, median {median:.2f} s of CPU time")


def warned_lines(module, name):
    """None if no inputs were found."""
    with watch_allocations() as allocations:
        model = getattr(module, name)(*getattr(module, "get_init_inputs", list)())
    unwritten = allocations.unwritten(model)
    try:
        return {each.line for each in lint(replace(infer(model), unwritten=unwritten), Options()).shown}
    except FxlintError:
        return None


def measure_cases():
    files = sorted((Path(__file__).parents[1] / "tests" / "cases").glob("[!_]*.py"))
    inferred = quiet = found = 0
    for file in files:
        spec = importlib.util.spec_from_file_location(file.stem, file)
        module = sys.modules[file.stem] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        marked = {
            number for number, line in enumerate(file.read_text().splitlines(), 1) if "# hazard" in line
        }
        repaired, faulty = warned_lines(module, "Fixed"), warned_lines(module, "Model")
        results = (None not in (repaired, faulty), repaired == set(), bool(marked & (faulty or set())))
        inferred, quiet, found = (
            count + each for count, each in zip((inferred, quiet, found), results, strict=True)
        )
        if not all(results):
            print(f"  {file.stem}: inferred, quiet, found = {results}")
    print(f"cases: of {len(files)}, {inferred} inferred, {quiet} repairs quiet, {found} faults found")


GROUPS = {
    "nn": torch_layers,
    "pyg": graph_layers,
    "transformers": transformers_models,
    "vision": vision_models,
}

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for group in sys.argv[1:] or ["cases", "nn"]:
        if group == "cases":
            measure_cases()
        else:
            measure(group, GROUPS[group]())
