"""A transformers checkpoint, and a module's layers, as the reference."""

import copy
import json
from functools import partial

import pytest
import torch
import transformers

import normfold

SIZES = {"vocab_size": 600, "hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
pytestmark = pytest.mark.filterwarnings("ignore")


class Flat(torch.nn.Module):
    def __init__(self, call, model):
        super().__init__()
        self.call, self.model = call, model

    def forward(self, *tensors):
        return self.call(self.model, *tensors)


def export(call, model, example, axes, outputs, path):
    names = {"input_names": list(axes), "output_names": outputs}
    torch.onnx.export(
        Flat(call, model).eval(), example, path, dynamo=False, dynamic_axes=axes, **names
    )
    return path


def export_encoder(model, path):
    ids, axes = torch.ones(2, 5, dtype=torch.long), {0: "batch", 1: "length"}
    call = lambda model, ids, mask: model(input_ids=ids, attention_mask=mask)[0]  # noqa: E731
    inputs = {"input_ids": axes, "attention_mask": axes}
    return export(call, model, (ids, ids), inputs, ["y"], path)


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    torch.manual_seed(0)
    model = transformers.BertForMaskedLM(transformers.BertConfig(num_hidden_layers=1, **SIZES))
    model.save_pretrained(folder := tmp_path_factory.mktemp("bert"))
    return model.eval(), folder


def test_the_head_that_fits_the_outputs_is_picked(bert, tmp_path):
    model, folder = bert
    for part in (model, model.bert):
        report = normfold.check(folder, export_encoder(part, tmp_path / "m.onnx"))
        assert report and f"as {type(part).__name__}," in " ".join(report.notes)
        assert any(item.scope == "layer" for item in report.comparisons)


def test_the_fresh_export_has_the_models_own_dimensions(bert, tmp_path):
    model, ids = bert[0].bert, torch.ones(2, 5, dtype=torch.long)
    axes = dict.fromkeys(["input_ids", "attention_mask", "token_type_ids"], {0: "b", 1: "length"})  # noqa: RUF024
    call = lambda model, *own: model(**dict(zip(axes, own)))[0]  # noqa: E731
    path = export(call, model, (ids, ids, ids), axes, ["y"], tmp_path / "m.onnx")
    report = normfold.check(model, path, shape="length=9")
    assert report and "Only the outputs" not in report.explanation


def test_sizes_that_only_the_export_takes_are_left_out(tmp_path):
    class Strict(torch.nn.Conv1d):
        def forward(self, x):
            assert torch.jit.is_tracing() or x.shape[-1] == 8
            return super().forward(x)

    module, axes = Strict(2, 2, 3), {"x": {2: "length"}}
    path = export(Strict.forward, module, (torch.ones(1, 2, 8),), axes, ["y"], tmp_path / "m.onnx")
    assert normfold.check(module, path)


def first_step(model, ids, states, order=(0, 1)):
    caches = transformers.DynamicCache(), transformers.DynamicCache()
    past = transformers.EncoderDecoderCache(*caches)
    logits = model(decoder_input_ids=ids, encoder_outputs=(states,), past_key_values=past).logits
    own, cross = ((cache.layers[0].keys, cache.layers[0].values) for cache in caches)
    return logits, *own, *(cross[at] for at in order)


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_the_cache_that_a_first_step_gives_is_judged(order, tmp_path):
    torch.manual_seed(0)
    config = transformers.T5Config(vocab_size=99, d_model=16, d_kv=8, d_ff=16, num_layers=1)
    model = transformers.T5ForConditionalGeneration(config).eval()
    example = torch.ones(2, 3, dtype=torch.long), torch.ones(2, 4, 16)
    axes, call = (
        {"ids": {0: "b", 1: "t"}, "states": {0: "b", 1: "s"}},
        partial(first_step, order=order),
    )
    path = export(call, model, example, axes, list("yabcd"), tmp_path / "m.onnx")
    assert normfold.check(model, path).verdict == ("agree" if order == (0, 1) else "differ")


def other_rows(model):
    model.embeddings.word_embeddings.weight.data[[77, 301]] *= 1.1


def other_epsilon(model):
    model.encoder.layer[0].output.LayerNorm.eps = 1e-9


@pytest.mark.parametrize(
    ("spoil", "submodule"),
    [
        (other_rows, "embeddings.word_embeddings"),
        (other_epsilon, "encoder.layer.0.output.LayerNorm"),
    ],
)
def test_a_fault_that_no_output_shows_is_named_by_its_submodule(spoil, submodule, bert, tmp_path):
    spoil(spoiled := copy.deepcopy(bert[0].bert))
    report = normfold.check(bert[0].bert, export_encoder(spoiled, tmp_path / "m.onnx"))
    assert report.verdict == "differ" and f"'{submodule}'" in report.explanation


def step(model, ids, mask, values, keys):
    cache = transformers.DynamicCache()
    cache.update(keys, values, 0)
    logits = model(input_ids=ids, attention_mask=mask, past_key_values=cache).logits
    return logits, cache.layers[0].values, cache.layers[0].keys


def test_a_cache_needs_no_wrapper_in_any_order(tmp_path):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(num_hidden_layers=1, attn_implementation="eager", **SIZES)
    model, past = transformers.LlamaForCausalLM(config).eval(), torch.zeros(2, 2, 3, 8)
    example = torch.ones(2, 2, dtype=torch.long), torch.ones(2, 5, dtype=torch.long), past, past + 1
    axes = {"a": {0: "b", 1: "new"}, "m": {0: "b", 1: "all"}}
    axes |= {name: {0: "b", 2: "past"} for name in "vk"}
    path = export(step, model, example, axes, ["y", "nv", "nk"], tmp_path / "m.onnx")
    report = normfold.check(model, path, steps=4)
    assert report and report.generations and "Only the outputs" not in report.explanation


class Unexportable(torch.nn.Linear):
    def forward(self, x):
        assert not torch.compiler.is_compiling()
        return super().forward(x)


def test_the_verdict_says_what_was_not_checked(tmp_path):
    plain, module = torch.nn.Linear(4, 4), Unexportable(4, 4)
    module.load_state_dict(plain.state_dict())
    torch.onnx.export(plain, (torch.zeros(2, 4),), tmp_path / "m.onnx", dynamo=False)
    report = normfold.check(module, tmp_path / "m.onnx")
    assert report and "Only the outputs were compared" in report.explanation


def test_neither_a_pickle_nor_the_folders_code_is_run(bert, tmp_path):
    path, folder = export_encoder(bert[0], tmp_path / "m.onnx"), tmp_path / "own"
    folder.mkdir()
    config = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    torch.save(bert[0].state_dict(), folder / "pytorch_model.bin")
    with pytest.raises(normfold.InputError, match="never loads a pickle"):
        normfold.check(folder, path)
    (folder / "model.safetensors").write_bytes((bert[1] / "model.safetensors").read_bytes())
    with pytest.raises(normfold.InputError, match="code of its own"):
        normfold.check(folder, path)
    assert not (tmp_path / "ran").exists()
