"""What the tables share: the machine that they name, their reasons, and their layout."""

import ctypes
import json
import re
import subprocess
from pathlib import Path
from typing import Any

import onnxruntime as ort

from normfold.runners.process import tidied


def described() -> dict[str, str]:
    query = ["nvidia-smi", "--id=0", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    card, driver = subprocess.check_output(query, text=True).strip().split(", ")
    ort.preload_dlls()
    cuda, major = ctypes.c_int(), str(ort.cuda_version).partition(".")[0]
    ctypes.CDLL(f"libcudart.so.{major}").cudaRuntimeGetVersion(ctypes.byref(cuda))
    cudnn = ctypes.CDLL("libcudnn.so.9").cudnnGetVersion()
    return {
        "card": card,
        "driver": driver,
        "CUDA": f"{cuda.value // 1000}.{cuda.value % 1000 // 10}",
        "cuDNN": f"{cudnn // 10000}.{cudnn // 100 % 100}.{cudnn % 100}",
        "onnxruntime": ort.__version__,
    }


def reason(error: Exception) -> str:
    """Without the sizes in it, so that all refusals for one cause read alike."""
    message = tidied(str(error).rpartition("Status Message: ")[2])
    return re.sub(r", got \d.*|: n=\d.*", "", message) or repr(error)


def save(table: dict[str, Any], path: Path) -> None:
    """As JSON with each list of figures on one line."""
    flat = r'\[(?:"(?:[^"\\]|\\.)*"|[^][{}"])*\]'
    text = re.sub(flat, lambda row: json.dumps(json.loads(row[0])), json.dumps(table, indent=1))
    path.write_text(text + "\n", "utf-8")
