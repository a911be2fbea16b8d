"""The tables in `tools/cuda` fit the code that measures them. No GPU is needed."""

import json

import pytest

from tools.cuda import costs, limits, machine
from tools.cuda.sites import SITES


def test_every_form_has_a_time_or_a_reason():
    table = json.loads(costs.TABLE.read_bytes())
    assert list(table["sites"]) == list(SITES)
    for cell in costs.cells(list(SITES), list(costs.TYPES)):
        found = costs.entry(table, cell)
        assert found in table["refusals"] or found > 0, cell


@pytest.mark.parametrize("name", SITES)
def test_forms_make_sound_graphs(name):
    shape = SITES[name].shapes[0]
    for form in SITES[name].forms(*shape):
        graph = costs.trial(costs.Cell(name, "float16", form, shape)).model.graph
        known = {"", *(value.name for value in (*graph.input, *graph.initializer))}
        for node in graph.node:
            assert known >= {*node.input} and not known & {*node.output} - {""}, form
            known.update(node.output)
        assert known >= {value.name for value in graph.output}


def test_every_probe_has_an_outcome_and_none_is_a_wrong_result():
    ops = json.loads(limits.TABLE.read_bytes())["ops"]
    for name, probe in limits.PROBES.items():
        for outcomes in (ops[name][dtype] for dtype in costs.TYPES):
            assert sum(map(len, outcomes.values())) == len(probe.shapes)
            assert all(text.startswith((limits.AGREES, "refused")) for text in outcomes)


def test_refusals_are_stored_once_and_a_row_is_one_line(tmp_path):
    table, path = {"sites": {}, "refusals": {}}, tmp_path / "costs.json"
    cells = [costs.Cell("pool", "float16", "f", shape) for shape in SITES["pool"].shapes]
    for cell, found in zip(cells, [1.234, 'no "[3]"', 123.4, 'no "[3]"']):
        costs.record(table, cell, found)
    machine.save(table, path)
    assert json.loads(path.read_bytes()) == table
    assert '"f": [1.2, "r1", 123, "r1", null' in path.read_text("utf-8")
