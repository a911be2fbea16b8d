"""Benchmarks and studies. Run each as `python -m tools.NAME` from the repository root."""
