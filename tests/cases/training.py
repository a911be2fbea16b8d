"""Training graphs. Each is built twice with one seed; `g.training` is False for the reference."""

from tests.cases.registry import train


@train({"Conv": 1})
def train_bn(g):
    """training_mode=1 with unused running-statistics outputs."""
    y = g.conv(g.input("N", 3, "H", "W"), 3, 4)
    return g.bn(y, 4, training_mode=1, out=3)[0] if g.training else g.bn(y, 4)


@train({"Conv": 1})
def train_bn_statistics_outputs(g):
    """The running statistics are graph outputs; only `y` is compared after conversion."""
    y = g.conv(g.input("N", 3, "H", "W"), 3, 4)
    y, *running = g.bn(y, 4, training_mode=1, out=3) if g.training else [g.bn(y, 4)]
    return [g.Tanh(y, out="y"), *running]


@train({"Conv": 1}, opset=12)
def train_bn_five_outputs(g):
    """Before opset 14, having five outputs is what selects training mode."""
    y = g.conv(g.input("N", 3, "H", "W"), 3, 4)
    return g.bn(y, 4, out=5)[0] if g.training else g.bn(y, 4)


@train({"Gemm": 1})
def train_dropout(g):
    """An active Dropout with an unused mask stands between Gemm and BN."""
    y = g.Gemm(g.input("N", 5), g.weight(5, 6), g.weight(6))
    return g.bn(g.Dropout(y, 0.4, g.training, seed=7, out=2)[0], 6, out="y")
