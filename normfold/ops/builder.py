"""What an op's expansion may ask about its node, and how it makes new ones."""

from collections.abc import Sequence
from typing import Any, Protocol

import onnx_ir as ir


class Builder(Protocol):
    """Its tensors are opaque. A question that has no answer raises `Refusal`."""

    @property
    def opset(self) -> int: ...

    @property
    def epsilon(self) -> float: ...

    def input(self, index: int) -> Any:
        """None if it is absent."""

    def attribute(self, name: str, default: Any = None) -> Any: ...

    def dtype(self, index: int = 0) -> ir.DataType: ...

    def result_type(self) -> ir.DataType: ...

    def rank(self, index: int = 0) -> int: ...

    def make(self, op_type: str, *inputs: Any, **attributes: Any) -> Any: ...

    def constant(self, values: float | Sequence[float], dtype: ir.DataType) -> Any: ...

    def mean(self, x: Any, axes: Sequence[int]) -> Any: ...
