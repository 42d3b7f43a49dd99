"""Small, randomly initialised copies of widely used architectures, in training mode.

Each public function is a target that returns (module, inputs). Nothing is downloaded.
"""

import torch
import transformers
from monai.networks import nets
from torch import nn
from torch_geometric.nn import models as graph_models

SMALL = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4}
ENCODER = SMALL | {"vocab_size": 128}
DECODER = ENCODER | {"num_key_value_heads": 2, "pad_token_id": 0, "use_cache": False}
VISION = SMALL | {"image_size": 16, "patch_size": 8}
SEQ2SEQ = {
    "vocab_size": 128,
    "d_model": 32,
    "encoder_layers": 1,
    "decoder_layers": 1,
    "encoder_attention_heads": 4,
    "decoder_attention_heads": 4,
    "encoder_ffn_dim": 64,
    "decoder_ffn_dim": 64,
    "use_cache": False,
}
WAVEFORM = SMALL | {
    "conv_dim": (8, 8),
    "conv_stride": (5, 2),
    "conv_kernel": (10, 3),
    "num_conv_pos_embeddings": 8,
    "num_conv_pos_embedding_groups": 2,
    "layerdrop": 0.0,
}


def _model(auto_class, model_type, **config):
    config = transformers.AutoConfig.for_model(model_type, **config)
    return getattr(transformers, auto_class).from_config(config).train()


def _tokens():
    mask = torch.ones(2, 16, dtype=torch.long)
    mask[1, 12:] = 0
    return {"input_ids": torch.randint(3, 128, (2, 16)), "attention_mask": mask}


def _text():
    tokens = _tokens()
    return tokens | {"labels": tokens["input_ids"].clone()}


def _sentences():
    return _tokens() | {"labels": torch.tensor([0, 1])}


def _pixels(size=16):
    return {"pixel_values": torch.randn(2, 3, size, size)}


def _images(size=16):
    return _pixels(size) | {"labels": torch.tensor([0, 1])}


def _scan(size=16):
    return (torch.randn(2, 1, size, size),)


def _graph():
    return torch.randn(12, 8), torch.randint(12, (2, 40))


def text_roberta():
    return _model("AutoModelForSequenceClassification", "roberta", **ENCODER), _sentences()


def text_distilbert():
    config = {"vocab_size": 128, "dim": 32, "hidden_dim": 64, "n_layers": 1, "n_heads": 4}
    spans = {"start_positions": torch.tensor([2, 3]), "end_positions": torch.tensor([4, 7])}
    return _model("AutoModelForQuestionAnswering", "distilbert", **config), _tokens() | spans


def text_albert():
    return _model("AutoModelForMaskedLM", "albert", embedding_size=16, **ENCODER), _text()


def text_deberta_v2():
    config = {"relative_attention": True, "position_buckets": 8, "pos_att_type": ["p2c", "c2p"]}
    return _model("AutoModelForMaskedLM", "deberta-v2", **config, **ENCODER), _text()


def text_mpnet():
    return _model("AutoModelForMaskedLM", "mpnet", **ENCODER), _text()


def text_modernbert():
    return _model("AutoModelForMaskedLM", "modernbert", pad_token_id=0, **ENCODER), _text()


def text_bart():
    return _model("AutoModelForSeq2SeqLM", "bart", **SEQ2SEQ), _text()


def text_qwen3():
    return _model("AutoModelForCausalLM", "qwen3", head_dim=8, **DECODER), _text()


def text_mistral():
    return _model("AutoModelForCausalLM", "mistral", sliding_window=8, **DECODER), _text()


def text_phi3():
    return _model("AutoModelForCausalLM", "phi3", **DECODER), _text()


def text_gpt_neox():
    return _model("AutoModelForCausalLM", "gpt_neox", use_cache=False, **ENCODER), _text()


def text_opt():
    return _model("AutoModelForCausalLM", "opt", ffn_dim=64, use_cache=False, **ENCODER), _text()


def text_bloom():
    config = {"vocab_size": 128, "hidden_size": 32, "n_layer": 1, "n_head": 4, "use_cache": False}
    return _model("AutoModelForCausalLM", "bloom", **config), _text()


def text_mamba():
    config = {"vocab_size": 128, "hidden_size": 16, "state_size": 4, "num_hidden_layers": 1}
    return _model("AutoModelForCausalLM", "mamba", use_cache=False, **config), _text()


def vision_clip():
    model = _model("AutoModel", "clip", text_config=ENCODER, vision_config=VISION, projection_dim=16)
    return model, _tokens() | _pixels() | {"return_loss": True}


def vision_siglip():
    model = _model("AutoModel", "siglip", text_config=ENCODER, vision_config=VISION)
    return model, _tokens() | _pixels() | {"return_loss": True}


def vision_dinov2():
    return _model("AutoModelForImageClassification", "dinov2", **VISION), _images()


def vision_vit_mae():
    decoder = {"decoder_hidden_size": 32, "decoder_intermediate_size": 64, "decoder_num_hidden_layers": 1}
    return _model("AutoModelForPreTraining", "vit_mae", **decoder, **VISION), _pixels()


def vision_swinv2():
    config = {"embed_dim": 8, "depths": [2], "num_heads": [2], "window_size": 2, "image_size": 16}
    return _model("AutoModelForImageClassification", "swinv2", **config), _images()


def vision_convnextv2():
    config = {"num_stages": 2, "hidden_sizes": [8, 16], "depths": [1, 1]}
    return _model("AutoModelForImageClassification", "convnextv2", **config), _images()


def vision_mobilenet_v2():
    return _model("AutoModelForImageClassification", "mobilenet_v2", depth_multiplier=0.25), _images(32)


def vision_segformer():
    config = {"hidden_sizes": [8, 8, 10, 16], "depths": [1, 1, 1, 1], "decoder_hidden_size": 8}
    model = _model("AutoModelForSemanticSegmentation", "segformer", num_labels=3, **config)
    return model, _pixels(32) | {"labels": torch.randint(3, (2, 32, 32))}


def audio_whisper():
    config = {"num_mel_bins": 8, "max_source_positions": 8, "pad_token_id": 0, "decoder_start_token_id": 1}
    model = _model("AutoModelForSpeechSeq2Seq", "whisper", **config, **SEQ2SEQ)
    return model, {"input_features": torch.randn(2, 8, 16), "labels": torch.randint(3, 128, (2, 6))}


def audio_hubert():
    inputs = {"input_values": torch.randn(2, 400), "labels": torch.randint(1, 32, (2, 5))}
    return _model("AutoModelForCTC", "hubert", **WAVEFORM), inputs


def audio_wavlm():
    inputs = {"input_values": torch.randn(2, 400), "labels": torch.tensor([0, 1])}
    return _model("AutoModelForAudioClassification", "wavlm", **WAVEFORM), inputs


def audio_spectrogram_transformer():
    config = SMALL | {"num_mel_bins": 32, "max_length": 32}
    inputs = {"input_values": torch.randn(2, 32, 32), "labels": torch.tensor([0, 1])}
    return _model("AutoModelForAudioClassification", "audio-spectrogram-transformer", **config), inputs


def monai_unet():
    return nets.UNet(2, 1, 2, channels=(4, 8, 16), strides=(2, 2), num_res_units=2), _scan()


def monai_attention_unet():
    return nets.AttentionUnet(2, 1, 2, channels=(4, 8, 16), strides=(2, 2)), _scan()


def monai_segresnet():
    return nets.SegResNet(spatial_dims=2, blocks_down=(1, 1), blocks_up=(1,)), _scan()


def monai_densenet():
    return nets.DenseNet(2, 1, 2, init_features=8, growth_rate=4, block_config=(2, 2)), _scan()


def monai_unetr():
    return nets.UNETR(
        1, 2, 32, feature_size=4, hidden_size=16, mlp_dim=16, num_heads=2, spatial_dims=2
    ), _scan(32)


def monai_variational_autoencoder():
    return nets.VarAutoEncoder(2, (1, 16, 16), 1, latent_size=4, channels=(4, 8), strides=(2, 2)), _scan()


def graph_gin():
    return graph_models.GIN(8, 8, num_layers=2), _graph()


def graph_pna():
    config = {
        "aggregators": ["mean", "min", "max", "std"],
        "scalers": ["identity", "amplification", "attenuation"],
        "deg": torch.tensor([1, 2, 3, 4, 2]),
    }
    return graph_models.PNA(8, 8, num_layers=2, **config), _graph()


def graph_edge_cnn():
    return graph_models.EdgeCNN(8, 8, num_layers=2), _graph()


def graph_attentive_fp():
    model = graph_models.AttentiveFP(8, 8, 1, edge_dim=3, num_layers=2, num_timesteps=2)
    return model, (*_graph(), torch.randn(40, 3), torch.arange(12) // 4)


def graph_light_gcn():
    return graph_models.LightGCN(12, 8, num_layers=2), (_graph()[1],)


def torch_gru():
    return nn.GRU(8, 8, num_layers=2, batch_first=True, bidirectional=True), (torch.randn(2, 5, 8),)


def torch_multihead_attention():
    tokens = torch.randn(2, 6, 8)
    padding = torch.arange(6) >= torch.tensor([[6], [4]])
    return nn.MultiheadAttention(8, 2, batch_first=True), (tokens, tokens, tokens, padding)


def torch_spectral_norm_discriminator():
    normalized = nn.utils.parametrizations.spectral_norm
    layers = normalized(nn.Conv2d(1, 4, 4, 2)), nn.LeakyReLU(0.2), normalized(nn.Conv2d(4, 1, 4))
    return nn.Sequential(*layers), _scan()
