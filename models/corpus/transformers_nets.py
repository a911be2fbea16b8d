"""Architectures from transformers, pretrained where the weights are at hand."""

from typing import Any

import numpy as np

from models.corpus.entry import Module, Net
from models.corpus.exporting import randomised, wrap
from models.corpus.inputs import MINILM, SMOLLM, image, random_ids, tokens, waveform


def pretrained(repo: str, auto: str = "AutoModel", **options: Any) -> Module:
    import transformers

    options = {"dtype": "float32", "attn_implementation": "eager", **options}
    return getattr(transformers, auto).from_pretrained(repo, **options)


def resnet50() -> Net:
    model = pretrained("microsoft/resnet-50", "AutoModelForImageClassification")
    return wrap(model, {"pixel_values": image(1, 224, 224)}, "logits")


def mobilenetv2() -> Net:
    from transformers import MobileNetV2Config, MobileNetV2ForImageClassification

    config = MobileNetV2Config(num_labels=100, tf_padding=False, classifier_dropout_prob=0.2)
    model = MobileNetV2ForImageClassification(config)
    return randomised(*wrap(model, {"pixel_values": image(2, 128, 128)}, "logits"))


def detr() -> Net:
    """The published DETR-R50, with its timm backbone's weights moved into transformers' ResNet."""
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file
    from transformers import DetrConfig, ResNetConfig

    repo = "facebook/detr-resnet-50"
    config = DetrConfig(backbone_config=ResNetConfig(out_features=["stage4"]), num_labels=91)
    model = pretrained(repo, "DetrForObjectDetection", config=config)
    trained = load_file(hf_hub_download(repo, "model.safetensors"))
    for name, value in model.state_dict().items():
        if key := name.partition("backbone.model.")[2]:
            value.copy_(trained["model.backbone.conv_encoder.model." + timm_name(key)])
    return wrap(model, {"pixel_values": image(1, 256, 256)}, "logits", "pred_boxes")


def timm_name(key: str) -> str:
    *path, part, leaf = key.split(".")
    is_norm = part == "normalization"
    if path[0] == "embedder":
        return f"{'bn' if is_norm else 'conv'}1.{leaf}"
    block = f"layer{int(path[2]) + 1}.{path[4]}"
    if path[5] == "shortcut":
        return f"{block}.downsample.{int(is_norm)}.{leaf}"
    return f"{block}.{'bn' if is_norm else 'conv'}{int(path[6]) + 1}.{leaf}"


def convnext() -> Net:
    from transformers import ConvNextConfig, ConvNextForImageClassification

    config = ConvNextConfig(
        hidden_sizes=[40, 80, 160, 320],
        depths=[2, 2, 6, 2],
        layer_scale_init_value=0.5,
        num_labels=100,
    )
    model = ConvNextForImageClassification(config)
    return randomised(*wrap(model, {"pixel_values": image(1, 224, 224)}, "logits"))


def minilm() -> Net:
    return wrap(
        pretrained(MINILM), tokens(MINILM, "input_ids", "attention_mask"), "last_hidden_state"
    )


def distilgpt2() -> Net:
    repo = "distilbert/distilgpt2"
    feeds = tokens(repo, "input_ids", "attention_mask")
    return wrap(pretrained(repo), feeds, "last_hidden_state", use_cache=False)


def t5_encoder() -> Net:
    repo = "google-t5/t5-small"
    feeds = tokens(repo, "input_ids", "attention_mask")
    return wrap(pretrained(repo, "T5EncoderModel"), feeds, "last_hidden_state")


def smollm2(dtype: str) -> Net:
    """The first 6 of SmolLM2-135M's 30 layers, which keeps the file under 200 MB."""
    model = pretrained(SMOLLM, dtype=dtype, num_hidden_layers=6)
    feeds = tokens(SMOLLM, "input_ids", "attention_mask")
    return wrap(model, feeds, "last_hidden_state", use_cache=False)


def tiny_llm(model_type: str) -> Net:
    from transformers import AutoConfig, AutoModel

    config = AutoConfig.for_model(
        model_type, vocab_size=1000, hidden_size=256, intermediate_size=512, num_hidden_layers=2,
        num_attention_heads=4, num_key_value_heads=2, head_dim=64,
    )  # fmt: skip
    model = AutoModel.from_config(config, attn_implementation="eager")
    feeds = {"input_ids": random_ids(1000, 32), "attention_mask": np.ones((1, 32), np.int64)}
    return randomised(*wrap(model, feeds, "last_hidden_state", use_cache=False))


def whisper_encoder() -> Net:
    from transformers import AutoFeatureExtractor

    repo = "openai/whisper-tiny"
    mel = AutoFeatureExtractor.from_pretrained(repo)(waveform(48000), sampling_rate=16000)
    feeds = {"input_features": np.asarray(mel["input_features"], np.float32)}
    return wrap(pretrained(repo).encoder, feeds, "last_hidden_state")


def wav2vec2() -> Net:
    """The convolutional feature encoder and the first 2 of 12 transformer layers."""
    model = pretrained("facebook/wav2vec2-base-960h", num_hidden_layers=2)
    return wrap(model, {"input_values": waveform(16000)}, "last_hidden_state")
