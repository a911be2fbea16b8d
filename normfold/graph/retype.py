"""Have nodes compute in another float type, with Casts wherever one type meets another."""

from collections.abc import Callable

import onnx


class Retyper:
    """Collects a graph's new nodes, and knows in which types each old tensor is to be had."""

    def __init__(self, type_of: Callable[[str], int | None], tag: str = "") -> None:
        """`type_of` is None for a tensor that is to stay as it is. `tag` goes into new names."""
        self.nodes: list[onnx.NodeProto] = []
        self._type_of, self._tag = type_of, tag
        self._forms: dict[str, dict[int, str]] = {}

    def forms(self, name: str) -> dict[int, str]:
        """The tensor's names so far, by type. The first is that in which it was made."""
        if name not in self._forms:
            dtype = self._type_of(name) if name else None
            self._forms[name] = {} if dtype is None else {dtype: name}
        return self._forms[name]

    def read(self, name: str, dtype: int | None = None) -> str:
        """The name of the tensor in a type, by default its own. Adds a Cast if one is needed."""
        if not (forms := self.forms(name)):
            return name
        own = self._type_of(name)
        if (wanted := dtype or own) not in forms:
            assert wanted is not None
            has_name_back = wanted == own and name not in forms.values()
            source = next(iter(forms.values()))
            forms[wanted] = result = name if has_name_back else self.name_for(name, wanted)
            cast = onnx.helper.make_node("Cast", [source], [result], f"{result}/Cast", to=wanted)
            self.nodes.append(cast)
        return forms[wanted]

    def write(self, name: str, dtype: int, *, keep_name: bool = False) -> str:
        """The name under which a node is to give the tensor in another type."""
        self._forms[name] = {dtype: name if keep_name else self.name_for(name, dtype, "made_")}
        return self._forms[name][dtype]

    def round(self, name: str) -> None:
        """From here on, whoever reads the tensor gets it as its own type holds it."""
        self.read(name)
        del self._forms[name]

    def name_for(self, name: str, dtype: int, how: str = "") -> str:
        label = onnx.helper.tensor_dtype_to_np_dtype(dtype).name
        return f"{name}/{self._tag}{how}{label}"
