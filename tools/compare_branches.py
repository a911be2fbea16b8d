"""Branched nets: normfold's merge from the file alone, beside their authors' from the source.

It needs `pip install --no-deps timm pillow`.
"""

import argparse

import normfold
from models.corpus.branched import BRANCHED, MORE_BRANCHED
from models.corpus.catalog import built, inputs_of
from tools.tables import print_table


def row(name: str, seconds: float) -> list[str]:
    source = built(name)
    result = normfold.optimize(source, strict=True)
    models = source, result.model, built(f"{name}_merged")
    _, own, authors = normfold.bench(*models, inputs=inputs_of(source), seconds=seconds).timings
    merges = sum(rewrite.rule == "branches" for rewrite in result.report.rewrites)
    speedups = (f"{timing.speedup:.2f}×" for timing in (own, authors))
    return [name, str(merges), *speedups, f"{own.speedup / authors.speedup:.2f}"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=[*BRANCHED, *MORE_BRANCHED])
    parser.add_argument("--seconds", type=float, default=3)
    arguments = parser.parse_args()
    header = ["Model", "Merges", "normfold", "Its authors", "Ratio"]
    print_table(header, (row(name, arguments.seconds) for name in arguments.models))
