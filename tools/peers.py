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
_OPTIMIZER = """
import sys
from onnxruntime.transformers.optimizer import optimize_model
optimize_model(sys.argv[1], sys.argv[3], opt_level=0).save_model_to_file(sys.argv[2])
"""
_OPTIMIZE_FOR_ORT = """
import sys, onnx_ir
from onnxscript.rewriter.ort_fusions import optimize_for_ort
onnx_ir.save(optimize_for_ort(onnx_ir.load(sys.argv[1]))[0], sys.argv[2])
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
        "optimizer": [sys.executable, "-c", _OPTIMIZER],
        "optimize_for_ort": [sys.executable, "-c", _OPTIMIZE_FOR_ORT],
    }[tool]
    return [*start, str(source), str(output), *flags]
