"""Runs a model in a runtime that normfold has no engine for. A script for any Python.

Each line of its input names a folder with model.onnx and inputs.npz. It writes outputs.npz there,
and answers with a line that is empty or says what went wrong.
"""

import os
import re
import subprocess
import sys
from importlib import util
from pathlib import Path

import numpy as np
import onnx


def _output_names(model):
    return [output.name for output in onnx.load(model).graph.output]


def tensorrt(model, feeds):
    """Only the parser and the builder, which need no GPU."""
    import tensorrt_rtx_libs  # noqa: F401, I001
    import tensorrt_rtx_bindings as trt

    log = trt.Logger(trt.Logger.INTERNAL_ERROR)
    builder = trt.Builder(log)
    network, config = builder.create_network(0), builder.create_builder_config()
    parser = trt.OnnxParser(network, log)
    if not parser.parse_from_file(model):
        raise RuntimeError(parser.get_error(0))
    profile = builder.create_optimization_profile()
    for name, array in feeds.items():
        profile.set_shape(name, *[array.shape] * 3)
    config.add_optimization_profile(profile)
    config.num_compute_capabilities, config.builder_optimization_level = 1, 0
    config.set_compute_capability(trt.ComputeCapability.SM89, 0)
    if builder.build_serialized_network(network, config) is None:
        raise RuntimeError("the builder failed")
    return []


def mnn(model, feeds):
    import _tools  # The converter without its command, which reports its use.
    from MNN import expr, nn

    _tools.mnnconvert(
        ["x", "-f", "ONNX", "--modelFile", model, "--MNNModel", "m", "--bizCode", "x"]
    )
    net = nn.load_module_from_file("m", list(feeds), _output_names(model))
    given = [
        expr.const(x, x.shape, expr.NCHW, expr.float)
        if x.dtype.kind == "f"
        else expr.const(x.astype(np.int32), x.shape, expr.NCHW, expr.int)
        for x in feeds.values()
    ]
    return [np.array(expr.convert(y, expr.NCHW).read()) for y in net.forward(given)]


def ncnn(model, feeds):
    import ncnn

    pnnx = Path(util.find_spec("pnnx").origin).with_name("pnnx")
    kinds = {"float32": "f32", "int64": "i64"}
    shapes = ",".join(
        f"{list(x.shape)}{kinds[x.dtype.name]}".replace(" ", "") for x in feeds.values()
    )
    subprocess.run([pnnx, model, f"inputshape={shapes}", "fp16=0"], check=True, timeout=120)
    net = ncnn.Net()
    net.opt.use_fp16_storage = net.opt.use_bf16_storage = False
    if net.load_param("model.ncnn.param") or net.load_model("model.ncnn.bin"):
        raise RuntimeError("it does not load what pnnx wrote")
    # The script that pnnx writes tells which axis of each input and output it took for the batch.
    axes = map(int, re.findall(r"batch_index=(\d+)", Path("model_ncnn.py").read_text("utf-8")))
    run = net.create_extractor()
    for index, x in enumerate(feeds.values()):
        x = x if x.dtype.kind == "f" else x.astype(np.int32)
        run.input(f"in{index}", ncnn.Mat(x, batch_index=next(axes)).clone())
    results = [run.extract(f"out{index}") for index in range(len(_output_names(model)))]
    if any(status for status, _ in results):
        raise RuntimeError("it does not run")
    return [np.array(y.numpy(batch_index=next(axes))) for _, y in results]


def rknn(model, feeds):
    from rknn.api import RKNN

    kit = RKNN(verbose=False)
    kit.config(target_platform="rk3588")
    if kit.load_onnx(model=model) or kit.build(do_quantization=False) or kit.init_runtime():
        raise RuntimeError("it does not build")
    return kit.inference(list(feeds.values()), data_format=["nchw"] * len(feeds))


def opencv(model, feeds):
    import cv2

    net = cv2.dnn.readNetFromONNX(model)
    for name, x in feeds.items():
        net.setInput(cv2.Mat(x, wrap_channels=False), name)
    return net.forward(_output_names(model))


def tract(model, feeds):
    import tract

    net = tract.onnx().load(model).into_model().into_runnable()
    return [y.to_numpy() for y in net.run(list(feeds.values()))]


def serve(run):
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # These libraries print.
    for line in sys.stdin:
        os.chdir(line.strip())
        try:
            np.savez("outputs.npz", *run("model.onnx", dict(np.load("inputs.npz"))))
            print(file=replies)
        except Exception as error:  # They share no narrower base class.
            print(*repr(error).split(), file=replies)


if __name__ == "__main__":
    serve(globals()[sys.argv[1]])
