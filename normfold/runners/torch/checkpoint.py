"""A folder that transformers has saved. Only safetensors are read, and none of its code is run."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from normfold.errors import InputError
from normfold.runners.torch.export import first_line, quiet

_CONFIG = "config.json"
_HEADS = ("AutoModel", "AutoModelForCausalLM", "AutoModelForMaskedLM", "AutoModelForSeq2SeqLM")
_LOCAL = {"trust_remote_code": False, "local_files_only": True}


@dataclass
class Checkpoint:
    """It holds one set of weights, which suits several classes."""

    folder: Path

    @staticmethod
    def is_in(folder: Path) -> bool:
        return (folder / _CONFIG).is_file()

    def weights(self) -> list[Path]:
        if not (found := sorted(self.folder.glob("*.safetensors"))):
            raise InputError(
                f"{self.folder} holds no .safetensors file, and normfold never loads a pickle; "
                "save the model again with save_pretrained, or give an .onnx file"
            )
        return found

    def modules(self) -> Iterator[tuple[Any, list[str]]]:
        """Those that may have been exported, each with the weights that the folder lacks for it."""
        try:
            with quiet():
                import torch
                import transformers
        except ImportError:
            raise InputError(
                "a checkpoint needs normfold's `checkpoint` extra; install it"
            ) from None
        config, loaded = self._read(transformers.AutoConfig), set()
        if getattr(config, "quantization_config", None):
            raise InputError(
                f"{self.folder} is quantized; give the checkpoint that it was made from"
            )
        for name in (*(config.architectures or ()), *_HEADS):
            head = getattr(transformers, str(name), None)
            if name in _HEADS:
                head = getattr(transformers, name)._model_mapping.get(type(config), None)
            if isinstance(head, type) and issubclass(head, transformers.PreTrainedModel):
                if head in loaded:
                    continue
                loaded.add(head)
                # A configuration may name any other attention, also one to download.
                options = {"attn_implementation": "eager", "dtype": torch.float32}
                module, facts = self._read(
                    head, use_safetensors=True, output_loading_info=True, **options
                )
                yield module, sorted(facts["missing_keys"])
                if config.is_encoder_decoder:
                    yield module.get_encoder(), []

    def _read(self, kind: Any, **options: Any) -> Any:
        try:
            with quiet():
                return kind.from_pretrained(str(self.folder.absolute()), **_LOCAL, **options)
        except Exception as error:  # Its errors share no narrower class.
            if "trust_remote_code" in str(error):
                raise InputError(
                    f"{self.folder} needs code of its own, which normfold never runs; "
                    "load the module yourself, and pass it to normfold.check"
                ) from None
            raise InputError(f"cannot load {self.folder}: {first_line(error)}") from None
