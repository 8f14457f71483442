"""What the self-check refuses, and why."""

import gc
import weakref

import peft
import pytest
import tiny
import torch
from torch.testing import assert_close

import attnfield as af
from attnfield.simulator.pretrained import attention
from attnfield.simulator.pretrained.decoder import Decoder
from attnfield.theory.core.blocks import run_blocks

GROUPED = {"intermediate_size": 20, "num_key_value_heads": 2, "head_dim": 6}


def refusal(model, length=10):
    with pytest.raises(af.AttnfieldError) as caught:
        af.fit(model, tiny.windows(4, length), rounds=1)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    ("family", "settings", "reason"),
    [
        ("bloom", {}, "layer 0 has no softmax attention that we can reach"),
        ("bert", {"intermediate_size": 20}, "both directions"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "both directions"),
        ("bitnet", GROUPED, "no matrix W_O"),
        ("diffllama", GROUPED, "layer 0"),
    ],
)
def test_what_the_method_cannot_describe_is_refused(family, settings, reason):
    assert reason in refusal(tiny.model(family, **settings))


@pytest.mark.parametrize("kind", [peft.PromptTuningConfig, peft.PrefixTuningConfig])
def test_virtual_tokens_are_refused(kind):
    model = peft.get_peft_model(tiny.model(), kind(task_type="CAUSAL_LM", num_virtual_tokens=2))
    assert "positions that hold no token" in refusal(model)


def test_a_window_beyond_a_chunk_is_refused():
    assert "limit of 6" in refusal(tiny.model("llama4_text", attention_chunk_size=6))


@pytest.mark.parametrize(
    ("path", "hook", "reason"),
    [
        ("mlp", lambda _, __, out: out + torch.randn_like(out), "must be deterministic"),
        ("self_attn.o_proj", lambda _, __, out: out.tanh(), "not linear"),
        ("self_attn", lambda _, __, out: (out[0].cumsum(1), out[1]), "not linear"),
        ("mlp", lambda _, __, out: out[:, 40], "a probe of it raised IndexError"),
    ],
)
def test_a_hook_that_cannot_be_followed_is_refused(path, hook, reason):
    model = tiny.model("llama")
    model.model.layers[1].get_submodule(path).register_forward_hook(hook)
    assert reason in refusal(model)


@pytest.mark.parametrize(("window", "length"), [(3, 10), (20, 40)])
def test_an_attention_that_we_misread_is_caught(window, length, monkeypatch):
    """A window longer than the probe shows only at the fitted length."""
    read = attention.softmax_of
    monkeypatch.setattr(attention, "softmax_of", lambda q, k, _, **rest: read(q, k, None, **rest))
    monkeypatch.setattr(attention, "_under_mask", lambda softmax, _: softmax)
    model = tiny.model("mistral", sliding_window=window)
    assert "our run of layer 0 differs" in refusal(model, length)
    kinds = ["full_attention", "full_attention", "sliding_attention"]
    model = tiny.model("qwen2", sliding_window=window, layer_types=kinds)
    assert "our run of layer 2 differs" in refusal(model, length)


def test_a_head_that_mixes_positions_is_refused_only_where_logits_are_needed():
    model = tiny.model("llama")
    model.lm_head.register_forward_hook(lambda _, __, out: out.cumsum(1))
    decoder = Decoder(model, tiny.START)
    with pytest.raises(af.AttnfieldError, match="the final norm and head"):
        decoder.logits(torch.ones(2, 24))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("falcon", {"alibi": True}),
        ("gpt2", {"reorder_and_upcast_attn": True}),
        ("opt", {"do_layer_norm_before": False}),
        ("gpt_neox", {"use_parallel_residual": False}),
        ("vaultgemma", GROUPED),
    ],
)
def test_variants_that_no_code_names_are_followed(family, settings):
    model, tokens = tiny.model(family, **settings), torch.tensor(tiny.windows(3, 30))
    decoder = Decoder(model, tiny.START)
    ours = decoder.logits(run_blocks(decoder, tokens).flatten(0, 1))
    assert_close(ours, model(tokens).logits.flatten(0, 1), rtol=2e-4, atol=2e-4)


@pytest.mark.parametrize("family", ["gpt2", "gemma2", "granite", "gpt_oss", "deepseek_v3"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_passes(family, dtype):
    model = tiny.model(family)
    half, full = Decoder(model, tiny.START, dtype=dtype), Decoder(model, tiny.START)
    half.require_followed(100)
    # The weight, the gain and the multiplier are each rounded once.
    tolerance = 3 * torch.finfo(dtype).eps
    assert_close(half.output_maps(1), full.output_maps(1), rtol=tolerance, atol=tolerance)


def test_a_decoder_frees_its_copies_of_the_weights_without_a_collection():
    gc.disable()
    try:
        decoder = Decoder(tiny.model(), tiny.START, dtype=torch.float64)
        weight = weakref.ref(decoder.token_embeddings())
        assert weight() is not None
        del decoder
        assert weight() is None
    finally:
        gc.enable()
