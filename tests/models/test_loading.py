"""Models by name: adapters in folders, and every way in which loading fails."""

import json
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import MagicMock

import peft
import pytest
import tiny
import torch
import transformers
from huggingface_hub.errors import GatedRepoError
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import attnfield as af

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture
def saved(folder, tmp_path):
    return shutil.copytree(folder / "model", tmp_path / "model")


def adapted(saved, config=None):
    base = transformers.AutoModelForCausalLM.from_pretrained(saved)
    config = config or peft.LoraConfig(target_modules=["c_proj"], init_lora_weights=False)
    return peft.get_peft_model(base, config)


def failure(model, capfd):
    capfd.readouterr()
    with pytest.raises(af.AttnfieldError) as caught:
        af.fit(model, tiny.documents(8), context=16, rounds=1)
    assert "\n" not in str(caught.value) and "REPORT" not in capfd.readouterr().err
    return str(caught.value)


def edit_weights(file, change):
    weights = load_file(file)
    change(weights)
    save_file(weights, file, {"format": "pt"})


def test_an_adapters_folder_is_the_adapted_model(saved, tmp_path):
    model = adapted(saved)
    model.save_pretrained(tmp_path / "adapter")
    af.fit(tmp_path / "adapter", tiny.documents(), context=16, rounds=1, out=tmp_path / "field")
    named, loaded = (af.deviation(tmp_path / "field", "the of and", model=m) for m in (None, model))
    assert named.meta["model"] == "adapter"
    assert_close(*([row["energy"] for row in result.rows] for result in (named, loaded)))
    with pytest.raises(af.AttnfieldError, match="other weights"):
        af.deviation(tmp_path / "field", "the of and", model=saved)


def test_an_adapter_may_have_been_given_more_tokens(saved, tmp_path):
    base, tokenizer = transformers.AutoModelForCausalLM.from_pretrained(saved), tiny.tokenizer()
    tokenizer.add_tokens([f"<new{n}>" for n in range(tiny.VOCABULARY + 2 - len(tokenizer))])
    base.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    model = peft.get_peft_model(base, peft.LoraConfig(target_modules=["c_proj"]))
    model.save_pretrained(tmp_path / "adapter")
    tokenizer.save_pretrained(tmp_path / "adapter")
    field = af.fit(tmp_path / "adapter", tiny.documents(), context=16, rounds=1)
    last = tokenizer.decode([len(tokenizer) - 1])
    assert not af.deviation(field, "the" + last, model=(model, tokenizer)).meta["other_weights"]


def test_a_folder_of_prompt_tuning_or_half_an_adapter_is_refused(saved, tmp_path, capfd):
    tuning = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    adapted(saved, tuning).save_pretrained(tmp_path / "tuned")
    assert "prompt tuning" in failure(tmp_path / "tuned", capfd)
    adapted(saved).save_pretrained(tmp_path / "half")
    edit_weights(tmp_path / "half/adapter_model.safetensors", dict.popitem)
    assert "missing adapter keys" in failure(tmp_path / "half", capfd)


@pytest.mark.parametrize(
    ("key", "refused"),
    [
        ("transformer.h.1.attn.q_norm.weight", True),
        ("transformer.h.3.ln_1.weight", True),
        ("transformer.h.1.attn.masked_bias", False),
        ("value_head.weight", False),
    ],
)
def test_a_weight_that_a_block_would_drop_is_refused(saved, key, refused, capfd):
    edit_weights(saved / "model.safetensors", lambda weights: weights.update({key: torch.ones(6)}))
    if refused:
        assert f"would drop, such as {key}" in failure(saved, capfd)
    else:
        assert af.fit(saved, tiny.windows(), rounds=1).meta["model"] == "model"


def set_config(**changes):
    def change(saved):
        config = json.loads((saved / "config.json").read_text())
        (saved / "config.json").write_text(json.dumps({**config, **changes}))

    return change


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (set_config(n_inner=7), "another shape than its config"),
        (set_config(n_head="four"), "n_head"),
        (set_config(model_type="of_next_year"), "of_next_year"),
        (set_config(quantization_config={"quant_method": "gptq", "bits": 4}), "cannot load"),
        (lambda saved: (saved / "config.json").write_text("[]"), "cannot load the model"),
        (lambda saved: (saved / "tokenizer.json").write_text("{}"), "cannot load the tokenizer"),
        (lambda saved: (saved / "model.safetensors").write_bytes(b"x" * 99), "load the weights"),
        (lambda saved: (saved / "model.safetensors").unlink(), "cannot load the weights"),
    ],
)
def test_every_failure_is_one_line(saved, damage, cause, capfd):
    damage(saved)
    assert cause in failure(saved, capfd)


def test_a_gated_model_keeps_its_remedy(monkeypatch, capfd):
    def gated(*_, **__):
        response = MagicMock(status_code=401, headers={})
        raise GatedRepoError("401 Client Error.\n\nCannot access gated repo", response=response)

    monkeypatch.setattr(transformers.utils.hub, "hf_hub_download", gated)
    message = failure("someone/gated", capfd)
    assert "https://huggingface.co/someone/gated" in message and "hf auth login" in message


def test_no_output_replaces_the_model_under_an_adapter(saved, tmp_path):
    adapted(saved).save_pretrained(tmp_path / "adapter")
    weights = saved / "model.safetensors"
    before = weights.read_bytes()
    with pytest.raises(af.AttnfieldError, match="input"):
        af.fit(tmp_path / "adapter", tiny.documents(), context=16, out=weights, overwrite=True)
    assert weights.read_bytes() == before


@pytest.mark.parametrize(("fields", "loads"), [(1, 1), (4, 4)])
def test_threads_load_one_model_at_a_time_and_a_shared_one_once(folder, monkeypatch, fields, loads):
    """Two loads at once would leave transformers unable to tie any model's weights."""
    load, events = transformers.AutoModelForCausalLM.from_pretrained, []

    def slowly(*arguments, **options):
        events.append("begin")
        time.sleep(0.1)  # Long enough for another thread to begin.
        loaded = load(*arguments, **options)
        events.append("end")
        return loaded

    monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", slowly)
    opened = [af.load(folder / "tiny.field") for _ in range(fields)] * (4 // fields)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda field: af.deviation(field, "the cat sat"), opened))
    assert events == ["begin", "end"] * loads
