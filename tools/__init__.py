"""Benchmarks and studies. Run each as `python -m tools.NAME` from the repository root."""

import os

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
