"""The passes, in the order in which they run.

`--skip`, the help and the manual's table all come from this list. It imports no pass until that
runs, so that `--help` is instant.
"""

from dataclasses import dataclass
from enum import Enum, auto


class Relation(Enum):
    """How the model's outputs after a pass relate to those before it. Passes run in this order."""

    OTHER = auto()  # On purpose, so its patches cannot be checked.
    EQUAL = auto()
    ROUNDED = auto()
    LOWERED = auto()  # Equal again, in the target's own ops.


@dataclass(frozen=True)
class Pass:
    """One step of `optimize`. Passes may share a name, and are then skipped together."""

    name: str
    home: str  # Where its function is, as MODULE:NAME below `normfold.passes`.
    summary: str = ""  # Without one, it is not for users to skip.
    relation: Relation = Relation.EQUAL
    at_home: bool = False  # Its input may not load on the providers, so our own runtime checks it.
    until_stable: bool = False  # One of its patches can open the way for another.


# onnxruntime does not run the model before this pass, so there is nothing to check it against.
MAKE_RUNNABLE = Pass("raise-opset", "fuse.choose_opset:make_runnable", relation=Relation.OTHER)

# fmt: off
PASSES = (
    MAKE_RUNNABLE,
    Pass("dropout", "eval_mode.dropout:remove_dropouts", "remove Dropout, channel dropout and stochastic depth", relation=Relation.OTHER),
    Pass("batchnorm", "eval_mode.calibrate:calibrate", relation=Relation.OTHER),
    Pass("batchnorm", "eval_mode.batch_norm:freeze_batch_norms", "switch training-mode BatchNormalization to its running statistics", relation=Relation.OTHER),
    Pass("clamps", "half.clamps:remove_clamps", relation=Relation.OTHER),
    Pass("simplify", "simplify.jobs:simplify"),
    Pass("tables", "lower.tied_tables:share_tables", "store a tied embedding table once"),
    Pass("expand", "fit.expand:expand_norms", at_home=True),
    Pass("fit", "fit.limits:fit_limits", at_home=True),
    Pass("constants", "cleanup.constant_norms:evaluate_constant_norms", "evaluate norms of constants, and store parameters hidden behind CastLike"),
    Pass("fuse", "fuse.unread:drop_unread_statistics"),
    Pass("raise-opset", "fuse.choose_opset:choose_opset"),
    Pass("fuse", "fuse.jobs:fuse_norms", "fuse decomposed norms into single ops"),
    Pass("transposes", "fuse.transposes:cancel_transposes", "cancel the Transposes that a fusion added against their neighbours"),
    Pass("lower", "lower.activations:fuse_activations", "write the target's own ops"),
    Pass("fold", "fold.hard_swish:fuse_hard_activations"),
    Pass("fold", "fold.untile:untile_batch_norms"),
    Pass("fold", "cleanup.scaler:respell_scaler"),
    Pass("branches", "fold.branches:merge_branches", "merge parallel linear branches of one tensor into one layer"),
    Pass("fold", "fold.jobs:fold_affines", "fold BatchNorm and constant scales and shifts into linear ops", until_stable=True),
    Pass("constants", "cleanup.hidden_constants:store_hidden_constants"),
    Pass("centring", "lower.centring:centre_streams", "move a LayerNorm's centring and shift into weights on CUDA"),
    Pass("unsqueeze", "half.transposed_batches:hide_transposed_batches"),
    Pass("rescale", "half.wide_rows:even_out_rows"),
    Pass("rescale", "half.rescale:rescale"),
    Pass("convert", "half.convert:convert", relation=Relation.ROUNDED),
    Pass("lower", "lower.products:unflatten_products", relation=Relation.LOWERED),
    Pass("rotary", "lower.rotary:norm_heads_first", relation=Relation.LOWERED),
    Pass("rotary", "lower.rotary:write_rotations", "write rotary positions as one op", relation=Relation.LOWERED),
    Pass("attention", "lower.mask_cuts:fill_before_cuts", relation=Relation.LOWERED),
    Pass("raise-opset", "lower.attention:raise_opset", relation=Relation.LOWERED),
    Pass("attention", "lower.attention:write_attention", "write attention as one op", relation=Relation.LOWERED),
    Pass("lower", "lower.products:unflatten_products", relation=Relation.LOWERED),
    Pass("projections", "lower.projections:part_projections", "split or join the MatMuls that read one tensor", relation=Relation.LOWERED),
    Pass("attention", "lower.attention_biases:drop_biases", relation=Relation.LOWERED),
    Pass("projections", "lower.projections:join_projections", relation=Relation.LOWERED),
    Pass("lower", "lower.measures:measure_elsewhere", relation=Relation.LOWERED),
    Pass("lower", "lower.group_norms:write_group_norms", relation=Relation.LOWERED),
    Pass("biases", "lower.biases:move_biases", "give each Conv's bias its cheapest form on CUDA", relation=Relation.LOWERED),
    Pass("lower", "lower.large_sets:spread_large_sets", relation=Relation.LOWERED),
    Pass("layout", "lower.channels_last:carry_channels_last", "carry the channels last on CUDA", relation=Relation.LOWERED),
    Pass("layout", "lower.layout_gaps:close_gaps", relation=Relation.LOWERED),
    Pass("lower", "lower.narrow_rows:group_narrow_rows", relation=Relation.LOWERED),
    Pass("lower", "lower.skip_norms:write_skip_norms", relation=Relation.LOWERED),
    Pass("lower", "lower.epilogues:fuse_biases", relation=Relation.LOWERED),
    Pass("biases", "lower.biases:keep_adds_apart", relation=Relation.LOWERED),
    Pass("lower", "lower.slow_fusions:hide_adds", relation=Relation.LOWERED),
    Pass("device", "lower.on_device:lower_opset", relation=Relation.LOWERED),
    Pass("device", "lower.on_device:find_kernels", "keep all work on the GPU, so that it can be captured as a CUDA graph", relation=Relation.LOWERED),
    Pass("device", "lower.on_device:send_sizes", relation=Relation.LOWERED, until_stable=True),
    Pass("device", "lower.on_device:note_capture", relation=Relation.LOWERED),
)
# fmt: on

FOR_FLOAT16 = tuple(item for item in PASSES if item.home.startswith("half."))
RULES = {item.name: item.summary for item in PASSES if item.summary}
