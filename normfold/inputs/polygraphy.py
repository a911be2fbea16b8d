"""Read the inputs that `polygraphy run --save-inputs` writes."""

import base64
import io
import json
from pathlib import Path

import numpy as np

from normfold.errors import InputError
from normfold.options import Feeds


def read(path: Path) -> list[Feeds]:
    """The file is a list of batches, in which each array is an .npy file in base64."""
    try:
        return [
            {
                name: np.load(io.BytesIO(base64.b64decode(item["array"])), allow_pickle=False)
                for name, item in batch.items()
            }
            for batch in json.loads(path.read_bytes())
        ]
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}; check the path") from None
    except (ValueError, TypeError, KeyError, AttributeError, EOFError, RecursionError):
        raise InputError(
            f"{path} is not a list of NumPy inputs as `polygraphy run --save-inputs` writes it; "
            "save them so, or as an .npz"
        ) from None
