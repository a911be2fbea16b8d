"""Build corpus models (1.9 GB in all) into models/built, or into $NORMFOLD_CORPUS.

Each becomes NAME.onnx, NAME.inputs.npz and NAME.json. Needs the `corpus` extra and the network;
the branched nets also need `pip install --no-deps timm pillow`.
"""

import argparse

from models.corpus.catalog import MODELS, built

parser = argparse.ArgumentParser(prog="python -m models.corpus", description=__doc__)
parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: all of {' '.join(MODELS)}")
names = parser.parse_args().names or MODELS
if unknown := set(names) - MODELS.keys():
    parser.error(f"no such model: {', '.join(sorted(unknown))}")
for name in names:
    print(built(name), flush=True)
