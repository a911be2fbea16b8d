"""The records of ONNX's own ops. A line may name several, and an op may stand in several lines."""

import math
from functools import partial

from normfold.ops import expansions
from normfold.ops.record import EVERY_INPUT, Op, Trait

USUAL_EPSILON = 9.999999747378752e-06  # 1e-5, as float32 holds it.
NORM = partial(Op, Trait.NORM | Trait.FORGETS, epsilon=USUAL_EPSILON, weights=(1, 2))
RMS_NORM = Op(
    Trait.NORM | Trait.FORGETS | Trait.FLOAT16,
    "RMSNorm",
    USUAL_EPSILON,
    weights=(1, 2),
    expansion=partial(expansions.layer_norm, centred=False),
)
_MOVES = partial(Op, Trait.MOVES | Trait.FLOAT16)
_COMMUTES = partial(Op, Trait.FLOAT16, scaled=(0,))
_REDUCTIONS = ("Mean", "Sum", "SumSquare", "L1", "L2", "Max", "Min", "Prod", "LogSum", "LogSumExp")
_PRODUCT_OF_CODES = Trait.LINEAR | Trait.QUANTIZED

LINES = {
    "Reshape Flatten Squeeze Unsqueeze": Op(Trait.RESHAPE | Trait.LAYOUT | Trait.PICKS),
    "Transpose Identity": Op(Trait.LAYOUT | Trait.PICKS),
    "Slice Gather Split Expand Tile MaxPool ReduceMax": Op(Trait.PICKS),
    "Gather GatherND GatherElements Slice": Op(Trait.LOOKUP, size_axis=0),
    "Cast CastLike": Op(Trait.CAST),
    "Add Sub Mul Div": Op(Trait.ARITHMETIC),
    "Equal Less Greater LessOrEqual GreaterOrEqual": Op(Trait.COMPARISON | Trait.VALUE_THRESHOLD),
    " ".join(f"Reduce{name}" for name in _REDUCTIONS): Op(Trait.REDUCTION),
    "RandomNormal RandomNormalLike RandomUniform RandomUniformLike": Op(Trait.RANDOM),
    "Bernoulli Multinomial Dropout": Op(Trait.RANDOM),
    # Activations.
    "Neg Reciprocal Log Floor Ceil Not Identity": Op(Trait.UNARY),
    "LeakyRelu Elu Selu Celu HardSwish Clip": Op(Trait.UNARY),
    "Sigmoid HardSigmoid": Op(Trait.UNARY, bounds=(0, 1)),
    "Tanh Sin Cos Erf Softsign": Op(Trait.UNARY, bounds=(-1, 1)),
    "Relu Abs Exp Sqrt Softplus": Op(Trait.UNARY, bounds=(0, math.inf)),
    "Gelu": Op(Trait.UNARY, expansion=expansions.gelu),
    "Mish": Op(Trait.UNARY, expansion=expansions.mish),
    "Swish": Op(Trait.UNARY, expansion=expansions.swish),
    "Softmax": Op(bounds=(0, 1)),
    # Layers.
    "Conv ConvTranspose Gemm MatMul": Op(Trait.LINEAR),
    "Conv ConvTranspose Gemm": Op(weights=(1, 2)),
    "LSTM GRU RNN": Op(Trait.RECURRENT),
    "Attention": Op(Trait.ATTENTION | Trait.FORGETS | Trait.SATURATES, state={1: 4, 2: 5}),
    "BatchNormalization": Op(epsilon=USUAL_EPSILON),
    "InstanceNormalization": NORM("InstanceNorm", expansion=expansions.instance_normalization),
    "GroupNormalization": NORM("GroupNorm", expansion=expansions.group_normalization),
    "LayerNormalization": NORM("LayerNorm", expansion=partial(expansions.layer_norm, centred=True)),
    "RMSNormalization": RMS_NORM,
    # Quantization.
    "QuantizeLinear": Op(Trait.QUANTIZED | Trait.QUANTIZER, output_scale=1),
    "DynamicQuantizeLinear": Op(Trait.QUANTIZED | Trait.QUANTIZER),
    "DequantizeLinear": Op(Trait.QUANTIZED),
    "MatMulInteger ConvInteger": Op(_PRODUCT_OF_CODES | Trait.INTEGER_SUMS, weight_codes=(1, 3)),
    "QLinearConv QLinearMatMul": Op(_PRODUCT_OF_CODES, output_scale=6, weight_codes=(3, 5)),
    # What a factor does on its way through.
    "Reshape Flatten Squeeze Unsqueeze Transpose Identity Expand Tile Trilu": _MOVES(scaled=(0,)),
    "Slice Split Gather GatherND GatherElements DepthToSpace SpaceToDepth": _MOVES(scaled=(0,)),
    "Concat": _MOVES(scaled=EVERY_INPUT),
    "Where": _MOVES(scaled=(1, 2)),
    "Pad ScatterND ScatterElements": _MOVES(scaled=(0, 2)),
    "Cast CastLike Neg Abs Relu LeakyRelu PRelu Dropout Resize Upsample": _COMMUTES(),
    "MaxPool AveragePool GlobalMaxPool GlobalAveragePool": _COMMUTES(),
    "ReduceMean ReduceSum ReduceMax ReduceMin ReduceL1 CumSum": _COMMUTES(),
    "Add Sub Sum Mean Max Min Clip": _COMMUTES(scaled=EVERY_INPUT),
    "TopK": Op(scaled=(0,)),
    # What it hands to its next call, and looks up by position.
    "LSTM": Op(state={1: 5, 2: 6}),
    "GRU RNN": Op(state={1: 5}),
    "ScatterND ScatterElements TensorScatter": Op(state={0: 0}),
    "RotaryEmbedding": Op(tables=(1, 2)),
    # What float16 does to it.
    "Conv ConvTranspose Gemm MatMul Einsum LSTM GRU RNN Attention RotaryEmbedding": Op(
        Trait.FLOAT16
    ),
    "Mul Div Pow Exp Softmax LogSoftmax ConstantOfShape IsNaN IsInf": Op(Trait.FLOAT16),
    "Elu Selu Celu HardSwish HardSigmoid Sigmoid Tanh Erf Softsign Softplus": Op(Trait.FLOAT16),
    "Gelu Mish Swish Equal Less Greater LessOrEqual GreaterOrEqual": Op(Trait.FLOAT16),
    "BatchNormalization InstanceNormalization GroupNormalization": Op(Trait.FLOAT16),
    "LayerNormalization RMSNormalization": Op(Trait.FLOAT16),
    "ReduceSum ReduceL1 ReduceL2 ReduceSumSquare ReduceProd CumSum": Op(Trait.SUMS),
    "Log Sqrt Reciprocal ReduceLogSum": Op(Trait.MAGNIFIES),
    "Floor Ceil Round Mod ArgMax ArgMin TopK Hardmax Sin Cos Tan Range": Op(exact=EVERY_INPUT),
    "NonMaxSuppression AffineGrid Unique QuantizeLinear DynamicQuantizeLinear": Op(
        exact=EVERY_INPUT
    ),
    "GridSample RoiAlign MaxRoiPool Upsample": Op(exact=(1,)),
    "OneHot": Op(exact=(0, 1)),
    "Range ConstantOfShape": Op(sizes=EVERY_INPUT),
    "Expand Tile Pad": Op(sizes=(1,)),
    # What a difference does on its way through.
    "Softmax LogSoftmax Relu Clip Max Sub Div LpNormalization": Op(Trait.FORGETS),
    "Softmax Exp Sigmoid": Op(Trait.SATURATES),
    "Exp Log Div Reciprocal": Op(Trait.UNSAFE),
    "Min Max Clip Mod ThresholdedRelu Shrink": Op(Trait.VALUE_THRESHOLD),
    "Div Sub BitwiseAnd": Op(Trait.COUNT_THRESHOLD),
    "Slice": Op(Trait.SIZE_THRESHOLD),
    "Trilu TopK": Op(Trait.SIZE_THRESHOLD, size_axis=-1),
    "Resize": Op(exact=(1, 2), sizes=(2, 3), size_axis=-1),
    "ArgMax ArgMin TopK Hardmax Round Floor Ceil": Op(Trait.BREAKS_TIES),
}
