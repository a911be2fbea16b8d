"""The rules by name, as `--skip` takes them and reports show them."""

BATCH_NORM = "batchnorm"
DROPOUT = "dropout"
CONSTANTS = "constants"
FUSE = "fuse"
TRANSPOSES = "transposes"
FOLD = "fold"

RULES = {
    BATCH_NORM: "switch training-mode BatchNormalization to its running statistics",
    DROPOUT: "remove Dropout, channel dropout and stochastic depth",
    CONSTANTS: "evaluate norms of constants, and parameters hidden behind CastLike",
    FUSE: "fuse decomposed norms into single ops",
    TRANSPOSES: "cancel the Transposes that a fusion added against their neighbours",
    FOLD: "fold BatchNorm and constant scales and shifts into linear ops",
}
