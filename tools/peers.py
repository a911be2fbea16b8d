"""Run normfold or another optimizer as its users would: one command, in a fresh process."""

import sys
from pathlib import Path

_ONNXSCRIPT = """
import sys, onnx_ir, onnxscript.optimizer
model = onnx_ir.load(sys.argv[1])
onnxscript.optimizer.optimize(model)
onnx_ir.save(model, sys.argv[2])
"""
_ONNXRUNTIME = """
import sys, onnxruntime as ort
options = ort.SessionOptions()
options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
options.optimized_model_filepath = sys.argv[2]
ort.InferenceSession(sys.argv[1], options, ["CPUExecutionProvider"])
"""
ONNXSIM_OPSETS = (17, 21, 23)


def _program(name: str) -> str:
    return str(Path(sys.executable).with_name(name))


def command(tool: str, source: Path, output: Path, *flags: str) -> list[str]:
    start = {
        "normfold": [_program("normfold"), "optimize", "--quiet"],
        "onnxsim": [_program("onnxsim")],
        "onnxslim": [_program("onnxslim")],
        "onnxscript": [sys.executable, "-c", _ONNXSCRIPT],
        "onnxruntime": [sys.executable, "-c", _ONNXRUNTIME],
    }[tool]
    return [*start, str(source), str(output), *flags]
