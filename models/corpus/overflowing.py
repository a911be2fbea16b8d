"""Models whose streams pass float16's range: published ones, and ones scaled to do so."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from models.corpus.entry import Entry, Feeds, Net
from models.corpus.exporting import randomised, script, tensors, wrap
from models.corpus.inputs import image, tokens
from models.corpus.transformers_nets import pretrained, tiny_llm

SMALL, BASE = "google/flan-t5-small", "google/flan-t5-base"


def t5_encoder(repo: str) -> Net:
    feeds = tokens(repo, "input_ids", "attention_mask")
    return wrap(pretrained(repo, "T5EncoderModel"), feeds, "last_hidden_state")


def t5_decoder(repo: str) -> Net:
    """With its head, and without a cache."""
    import torch

    whole = pretrained(repo, "T5ForConditionalGeneration").eval()
    text = tokens(repo, "input_ids", "attention_mask")

    class Decoder(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.decoder, self.head = whole.decoder, whole.lm_head

        def forward(self, ids: Any, encoded: Any) -> Any:
            return self.head(self.decoder(ids, encoder_hidden_states=encoded, use_cache=False)[0])

    with torch.no_grad():
        encoded = whole.encoder(*tensors(text))[0].numpy()
    feeds: Feeds = {"ids": np.pad(text["input_ids"][:, :-3], ((0, 0), (1, 0))), "encoded": encoded}
    return Decoder(), feeds


def _multiply(factor: float, *modules: Any) -> None:
    for module in modules:
        for parameter in module.parameters():
            parameter.data *= factor


def loud_gemma() -> Net:
    """Sandwich norms, whose gains write the stream."""
    net, feeds = tiny_llm("gemma3_text")
    net.model.embed_tokens.embed_scale *= 50_000
    for layer in net.model.layers:
        for norm in (layer.post_attention_layernorm, layer.post_feedforward_layernorm):
            norm.weight.data = (norm.weight.data + 1) * 30_000 - 1
    return net, feeds


def loud_gpt2() -> Net:
    """Pre-norm blocks, and a head that is tied to the embeddings."""
    repo = "distilbert/distilgpt2"
    model = pretrained(repo, "AutoModelForCausalLM")
    body = model.transformer
    writers = (part.c_proj for block in body.h for part in (block.attn, block.mlp))
    _multiply(200, body.wte, body.wpe, *writers)
    _multiply(1 / 200, body.ln_f)
    return wrap(model, tokens(repo, "input_ids", "attention_mask"), "logits", use_cache=False)


def loud_group_norm_decoder() -> Net:
    """Residual GroupNorm blocks with upsampling, as in a VAE's decoder."""
    from torch import nn

    def unit(width: int, out: int) -> nn.Sequential:
        return nn.Sequential(nn.GroupNorm(8, width), nn.SiLU(), nn.Conv2d(width, out, 3, padding=1))

    class Residual(nn.Sequential):
        def forward(self, x: Any) -> Any:
            return x + super().forward(x)

    first = nn.Conv2d(4, 64, 3, padding=1)
    blocks = [Residual(unit(width, width), unit(width, width)) for width in (64, 64, 32, 32)]
    up = nn.Sequential(nn.Upsample(scale_factor=2), nn.Conv2d(64, 32, 3, padding=1))
    net = nn.Sequential(first, *blocks[:2], up, *blocks[2:], unit(32, 3))
    _multiply(100_000, first, *(block[1][2] for block in blocks))
    return randomised(net, {"x": image(1, 32, 32, channels=4)})


OVERFLOWING: dict[str, Callable[[], Entry]] = {
    "flan_t5_small_encoder": script(partial(t5_encoder, SMALL), 17, dynamic=True),
    "flan_t5_small_decoder": script(partial(t5_decoder, SMALL), 17, dynamic=True),
    "flan_t5_base_encoder": script(partial(t5_encoder, BASE), 17, dynamic=True),
    "flan_t5_base_decoder": script(partial(t5_decoder, BASE), 17, dynamic=True),
    "loud_gemma": script(loud_gemma, 17),
    "loud_gpt2": script(loud_gpt2, 17),
    "loud_group_norm_decoder": script(loud_group_norm_decoder, 17),
}
