"""Inputs made of the ids at both ends of a vocabulary, and of those with the largest rows.

Punctuation and the marks for a text's start and end lie there. A language model's largest
activations arise at those, and are hundreds of times what random ids give.
"""

from collections.abc import Iterator

import numpy as np

from normfold.graph.dataflow import Dataflow
from normfold.inputs import roles
from normfold.io import tensors
from normfold.options import Feeds

_VOCABULARY = 256  # Rows from which a table holds tokens, not their types or the like.
_COMMON = 128  # The first ids, which tokenizers give to their marks and their commonest pieces.
# The first and the last id of a text, for T5, Llama, Gemma, RoBERTa, BERT, GPT-2 and CLIP.
_MARKS = ((0, 1), (1, 2), (2, 1), (0, 2), (101, 102), (-1, -1), (-2, -1))


def variations(feeds: Feeds, flow: Dataflow, seed: int) -> Iterator[Feeds]:
    uses = {name: roles.use_of(name, flow) for name in feeds}
    tokens = {n: u.rows for n, u in uses.items() if u.rows >= _VOCABULARY and np.ndim(feeds[n])}
    tokens = {name: rows for name, rows in tokens.items() if feeds[name].size}
    rng = np.random.default_rng(seed)
    for first, last in _MARKS if tokens else ():
        changed = dict(feeds)
        for name, rows in tokens.items():
            ids = rng.integers(3, _COMMON, feeds[name].shape)
            ids[..., -1], ids[..., 0] = last % rows, first % rows
            texts = ids.reshape(-1, ids.shape[-1])
            texts[1:2, 0] = rng.integers(3, _COMMON)  # Many texts start with no mark.
            changed[name] = ids.astype(feeds[name].dtype)
        yield changed
    tables = {name: table for name in tokens if (table := uses[name].table) is not None}
    if tables:
        loudest = {n: _loudest(flow.model.tensor(table), tokens[n]) for n, table in tables.items()}
        yield feeds | {
            name: np.resize(ids, feeds[name].shape).astype(feeds[name].dtype)
            for name, ids in loudest.items()
        }


def _loudest(table: tensors.Tensor, rows: int) -> tensors.Array:
    """The first so many ids, by the largest number in their rows."""
    parts = (piece.reshape(len(piece), -1) for _, piece in tensors.pieces(table))
    peaks = np.concatenate([np.abs(part.astype(np.float32)).max(1, initial=0) for part in parts])
    return np.argsort(-peaks[:rows], kind="stable")
