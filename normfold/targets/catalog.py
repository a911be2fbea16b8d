"""The targets by name, as `--target` takes them."""

from normfold.targets.onnxruntime import ONNXRUNTIME
from normfold.targets.target import Target

GENERIC = Target("generic")
TARGETS = {target.name: target for target in (ONNXRUNTIME, GENERIC)}
