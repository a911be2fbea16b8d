"""Print as JSON what the installed onnxruntime has kernels for. A script for any Python."""

import json
from collections import defaultdict
from itertools import pairwise

import onnxruntime as ort
from onnxruntime.capi import _pybind_state as state

_NEWEST = 2**31 - 1
_FIRST = 14  # The lowest opset that normfold raises a model to by itself.


def serves(kernel, since: int) -> bool:
    """A kernel whose range has no end serves only the version that it was written for."""
    first, last = kernel.version_range
    return bool(first == since or first < since <= last < _NEWEST)


def main() -> None:
    kernels, versions, lost = defaultdict(list), defaultdict(list), defaultdict(list)
    for kernel in state.get_all_opkernel_def():
        kernels[kernel.provider, kernel.domain, kernel.op_name].append(kernel)
    for schema in state.get_all_operator_schema():
        if not schema.deprecated:
            versions[schema.domain, schema.name].append(schema.since_version)
    for (provider, domain, name), own in kernels.items():
        for old, new in pairwise(sorted(versions[domain, name]) if not domain else ()):
            had, has = (any(serves(kernel, since) for kernel in own) for since in (old, new))
            if had and not has and new >= _FIRST:
                lost[provider.removesuffix("ExecutionProvider")].append((new, name))
    own_ops = sorted(name for domain, name in versions if domain == "com.microsoft")
    print(json.dumps({"version": ort.__version__, "lost": lost, "own ops": own_ops}))


if __name__ == "__main__":
    main()
