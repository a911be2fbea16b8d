"""The Keras and Flax models in prebuilt/.

Making them anew needs tensorflow and tf2onnx, or flax and jax2onnx, each in an environment of its
own.
"""

from typing import Any

import numpy as np

from models.corpus.entry import Entry
from models.corpus.inputs import image


def keras_mixed() -> Entry:
    import keras
    import tensorflow as tf
    import tf2onnx
    from keras import layers

    keras.utils.set_random_seed(0)
    stack = [
        layers.Conv2D(32, 3, padding="same"),
        layers.BatchNormalization(),
        layers.ReLU(),
        layers.DepthwiseConv2D(3, 2, padding="same"),
        layers.BatchNormalization(),
        layers.ReLU(),
        layers.BatchNormalization(),
        layers.Conv2D(64, 1),
        layers.GroupNormalization(8),
        layers.ReLU(),
        layers.Conv2DTranspose(32, 2, 2),
        layers.BatchNormalization(),
        layers.ReLU(),
        layers.Conv2D(64, 4, 4),
        layers.GroupNormalization(-1),
        layers.ReLU(),
        layers.Reshape((256, 64)),
        layers.LayerNormalization(),
        layers.Dense(64, "relu"),
        layers.LayerNormalization(epsilon=1e-6),
        layers.Dense(64, "relu"),
        layers.RMSNormalization(),
        layers.GlobalAveragePooling1D(),
        layers.Dense(64),
        layers.BatchNormalization(),
        layers.ReLU(),
        layers.Dense(10),
    ]
    net = keras.Sequential([keras.Input((64, 64, 3)), *stack])
    rng = np.random.default_rng(0)
    for layer in stack:
        if "Normalization" in type(layer).__name__:
            layer.set_weights([w + rng.uniform(-0.3, 0.3, w.shape) for w in layer.get_weights()])
    signature = [tf.TensorSpec((None, 64, 64, 3), tf.float32, "x")]
    function = tf.function(lambda x: net(x, training=False))
    model, _ = tf2onnx.convert.from_function(function, signature, opset=15)
    feeds = {"x": image(2, 64, 64).transpose(0, 2, 3, 1).copy()}
    return Entry(model, feeds, "tf2onnx", {"BN": 5, "GN": 1, "IN": 1, "LN": 2, "RMS": 1})


def flax_mixed() -> Entry:
    import jax
    from flax import nnx
    from jax2onnx import to_onnx

    rngs = nnx.Rngs(0)
    net = nnx.Sequential(
        nnx.Conv(3, 32, (3, 3), rngs=rngs),
        nnx.BatchNorm(32, use_running_average=True, rngs=rngs),
        lambda x: jax.nn.relu(x),
        nnx.Conv(32, 64, (3, 3), 2, rngs=rngs),
        nnx.GroupNorm(64, 8, rngs=rngs),
        lambda x: jax.nn.relu(x),
        nnx.Conv(64, 64, (3, 3), 2, rngs=rngs),
        nnx.InstanceNorm(64, rngs=rngs),
        lambda x: x.reshape(2, 256, 64),
        nnx.Linear(64, 64, rngs=rngs),
        nnx.LayerNorm(64, rngs=rngs),
        nnx.Linear(64, 64, rngs=rngs),
        nnx.LayerNorm(64, use_fast_variance=False, rngs=rngs),
        nnx.Linear(64, 64, rngs=rngs),
        nnx.RMSNorm(64, rngs=rngs),
        nnx.Linear(64, 10, rngs=rngs),
    )
    rng = np.random.default_rng(0)

    def perturb(x: Any) -> Any:
        return x + rng.uniform(-0.3, 0.3, x.shape).astype(np.float32) if x.ndim == 1 else x

    nnx.update(net, jax.tree.map(perturb, nnx.state(net)))
    model = to_onnx(net, [(2, 64, 64, 3)])
    feeds = {model.graph.input[0].name: image(2, 64, 64).transpose(0, 2, 3, 1).copy()}
    return Entry(model, feeds, "jax2onnx", {"BN": 1, "GN": 1, "IN": 1, "LN": 2, "RMS": 1})
