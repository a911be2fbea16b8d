"""The records of onnxruntime's own ops."""

from functools import partial

from normfold.ops import expansions, standard
from normfold.ops.record import (
    CHANNELS_LAST_DOMAIN,
    CHANNELS_LAST_POOLS,
    ONNXRUNTIME_DOMAIN,
    Op,
    Trait,
)
from normfold.ops.standard import NORM

DOMAIN = ONNXRUNTIME_DOMAIN
_BERT_EPSILON = 9.999999960041972e-13  # 1e-12, as float32 holds it.
_CUDA_ONLY = Trait.NO_CPU_KERNEL | Trait.LIKE_ITS_INPUT
_PRODUCT_OF_CODES = Trait.LINEAR | Trait.QUANTIZED
_ON_CODES = partial(Op, Trait.QUANTIZED)

# It has put this one into the standard's domain.
IN_THE_STANDARD_DOMAIN = {"SimplifiedLayerNormalization": standard.RMS_NORM}

LINES = {
    # Norms.
    "SkipLayerNormalization": NORM(
        "LayerNorm",
        epsilon=_BERT_EPSILON,
        expansion=partial(expansions.skip_layer_norm, centred=True),
    ),
    "SkipSimplifiedLayerNormalization": NORM(
        "RMSNorm",
        epsilon=_BERT_EPSILON,
        expansion=partial(expansions.skip_layer_norm, centred=False),
        bias=3,
    ),
    "SkipLayerNormalization SkipSimplifiedLayerNormalization": Op(Trait.FLOAT16, weights=(2, 3)),
    # It also makes the mask of onnxruntime's own Attention, so it has no expansion.
    "EmbedLayerNormalization": NORM("LayerNorm", epsilon=_BERT_EPSILON),
    "GroupNorm": NORM("GroupNorm", expansion=expansions.group_norm),
    "SkipGroupNorm": NORM("GroupNorm", expansion=expansions.skip_group_norm),
    "GroupNorm SkipGroupNorm": Op(_CUDA_ONLY),
    # Layers.
    "NhwcConv": Op(Trait.LINEAR | _CUDA_ONLY, expansion=expansions.nhwc_conv),
    "NhwcConv GroupNorm SkipGroupNorm": Op(Trait.CHANNELS_LAST),
    "BiasAdd": Op(_CUDA_ONLY, expansion=expansions.bias_add),
    "BiasSplitGelu": Op(_CUDA_ONLY, expansion=expansions.bias_split_gelu),
    "FusedConv FusedGemm FusedMatMul": Op(Trait.LINEAR),
    "BiasDropout": Op(_CUDA_ONLY, expansion=expansions.bias_dropout),
    "Gelu FastGelu QuickGelu": Op(Trait.UNARY),
    "Gelu BiasGelu FastGelu QuickGelu": Op(Trait.LIKE_ITS_INPUT | Trait.FLOAT16),
    "Gelu BiasGelu FastGelu QuickGelu BiasAdd BiasDropout": Op(Trait.KEEPS_SHAPE),
    "BiasGelu FastGelu BiasSplitGelu BiasAdd BiasDropout": Op(bias=1),
    "SkipLayerNormalization SkipGroupNorm": Op(bias=4),
    "Attention MultiHeadAttention GroupQueryAttention QAttention SparseAttention": Op(
        Trait.ATTENTION | Trait.FORGETS | Trait.SATURATES
    ),
    "Attention MultiHeadAttention GroupQueryAttention RotaryEmbedding FusedMatMul": Op(
        Trait.FLOAT16
    ),
    "RotaryEmbedding": Op(Trait.LIKE_ITS_INPUT | Trait.KEEPS_SHAPE, tables=(2, 3)),
    # What it hands to its next call.
    "Attention": Op(state={1: 4}),
    "QAttention": Op(state={1: 8}),
    "MultiHeadAttention": Op(state={1: 6, 2: 7}),
    "GroupQueryAttention": Op(state={1: 3, 2: 4}, tables=(7, 8)),
    "SparseAttention": Op(state={1: 3, 2: 4}, tables=(9, 10)),
    # Quantization.
    "QuantizeLinear": Op(Trait.QUANTIZED | Trait.QUANTIZER, output_scale=1),
    "DequantizeLinear QAttention QEmbedLayerNormalization": Op(Trait.QUANTIZED),
    "DynamicQuantizeLSTM": Op(
        Trait.QUANTIZED | Trait.QUANTIZER | Trait.RECURRENT, state={1: 5, 2: 6}
    ),
    "DynamicQuantizeMatMul": Op(_PRODUCT_OF_CODES | Trait.QUANTIZER),
    "MatMulIntegerToFloat MatMulNBits MatMulBnb4 QMoE": Op(_PRODUCT_OF_CODES),
    "MatMulNBits MatMulBnb4": Op(bits=4),
    "MatMulNBits": Op(weights=(2, 5)),
    "GatherBlockQuantized": Op(Trait.QUANTIZED | Trait.LOOKUP),
    "QGemm": Op(_PRODUCT_OF_CODES, output_scale=7, weight_codes=(3, 5)),
    "QLinearConv": Op(_PRODUCT_OF_CODES, output_scale=6, weight_codes=(3, 5)),
    "QLinearAdd QLinearMul": _ON_CODES(output_scale=6),
    "QLinearSigmoid QLinearLeakyRelu QLinearSoftmax": _ON_CODES(output_scale=3),
    "QLinearAveragePool QLinearGlobalAveragePool QLinearReduceMean": _ON_CODES(output_scale=3),
    "QLinearConcat": _ON_CODES(output_scale=0),
    "QLinearWhere": _ON_CODES(output_scale=7),
}

WITH_CHANNELS_LAST = {
    pool: Op(
        _CUDA_ONLY | Trait.CHANNELS_LAST,
        expansion=partial(expansions.with_channels_first, op_type=pool),
    )
    for pool in CHANNELS_LAST_POOLS
}


def version_for(domain: str, opset: int) -> int:
    """The version in which a model of that opset imports one of these domains."""
    return opset if domain == CHANNELS_LAST_DOMAIN else 1
