"""Deviation, probes, substitution, function vectors and training, through the Python API."""

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from torch.testing import assert_close

import attnfield as af
from attnfield.fields.binding import bind
from attnfield.inputs import probes
from attnfield.inputs.heads import chosen_heads
from attnfield.simulator import synthetic as sim
from attnfield.studies.function_vector import head_selection
from attnfield.studies.function_vector import study as function_vector
from attnfield.studies.training import revisions
from attnfield.studies.training.curve import onsets
from attnfield.theory.analysis.expectation import Expectation
from attnfield.theory.analysis.induction import induction_scores

FLOAT32 = {"rtol": 2e-4, "atol": 2e-4}
TEXTS = ["the of and to in a is that it was for", "Paris zq", "of the"]


@pytest.fixture
def model():
    return tiny.model()


def test_a_batch_gives_what_each_prompt_gives_alone(field):
    together = af.deviation(field, TEXTS)
    alone = [af.deviation(field, text) for text in TEXTS]
    energy = sum(one.to_frame().energy * one.meta["tokens"] for one in alone)
    np.testing.assert_allclose(
        together.to_frame().energy * together.meta["tokens"], energy, rtol=1e-4
    )
    by_token = alone[1].detail().to_frame().groupby(["layer", "head"]).energy.mean()
    np.testing.assert_allclose(by_token, alone[1].to_frame().energy, rtol=1e-4)
    assert af.deviation(field, field.tokenize(TEXTS)).rows == together.rows
    with pytest.raises(af.AttnfieldError, match="padded"):
        af.deviation(field, field.tokenize(TEXTS)["input_ids"])
    last = af.deviation(field, TEXTS[1], positions=[-1])
    np.testing.assert_allclose(
        *([row["score"] for row in last.table(by)] for by in ("head", "token")), rtol=1e-4
    )


def test_ordinary_text_scores_near_one(folder):
    field = af.fit(folder / "model", tiny.documents(1500), context=32, rounds=1)
    scores = (
        af.deviation(field, [text[:60] for text in tiny.documents(200, seed=1)]).to_frame().score
    )
    assert 0.8 < scores.median() < 1.25


def test_raw_vectors_keys_and_geometry(field):
    detail = af.deviation(field, "the zq of the").detail()
    assert dict(zip(detail.tokens, detail.unseen, strict=True)) == {
        "<start>": False,
        "the": False,
        " ": True,
        "z": True,
        "q": True,
        " of": False,
        " the": False,
    }
    vectors, rows = detail.vectors(1, 2), detail.to_frame().query("layer == 1 and head == 2")
    total, routing = vectors["total"][1:], vectors["routing"][1:]
    np.testing.assert_allclose(total.square().sum(1), rows.energy, **FLOAT32)
    np.testing.assert_allclose(
        (total * routing).sum(1) / total.square().sum(1), rows.routing, **FLOAT32
    )
    keys = detail.keys(1, 2, position=3)
    assert sorted(keys.position) == [0, 1, 2, 3] and keys.excess.is_monotonic_decreasing
    assert keys.actual.sum() == pytest.approx(1) == keys.expected.sum()
    assert len(detail.geometry()) == 3 * 6
    predicted, actual = detail.representations()
    assert_close(predicted[:, 0], actual[:, 0], **FLOAT32)
    assert not torch.allclose(predicted[:, 1:], actual[:, 1:], **FLOAT32)


def test_an_unseen_types_first_values_are_exact_where_they_depend_on_the_type_alone():
    field = af.fit(tiny.model("llama"), tiny.windows(), rounds=1)
    bound, tokens, seen = bind(field), torch.tensor(tiny.windows(types=40)), []
    bound.model.block(
        0, bound.model.embed(tokens), tokens, lambda a: seen.append(a.values) or a.output()
    )
    assert_close(Expectation(bound.model, bound.mean_field, tokens).values(0), seen[0], **FLOAT32)


def test_the_probe_finds_a_planted_induction_head():
    heads = [
        sim.Head(sim.LagDecay(scale=4)),
        sim.Head(sim.InductionMatch(strength=8)),
        sim.Head(sim.Content()),
    ]
    model = sim.SyntheticModel(900, heads, width=48)
    field = af.fit(model, sim.Zipf(900, 0.1).sample(400, 32), classes=16, rounds=1)
    best = af.deviation(field, probe="induction").top(1)[0]
    assert best["head"] == 1 and best["score_low"] > 2
    scores = [
        af.deviation(field, probe="induction", repeated=x).rows[1]["score"] for x in (0, 0.5, 1)
    ]
    assert scores == sorted(scores)
    ids, marked = probes.induction_prompts(bind(field), 1.0, 1, 0)[0]
    where = torch.isin(torch.arange(len(ids)), torch.tensor(marked))[None]
    by_hand = np.mean([np.e**8 / (np.e**8 + position) for position in marked])
    assert induction_scores(model, torch.tensor(ids)[None], where)[0, 1] == pytest.approx(by_hand)


def test_few_shot_prompts(field):
    bound, pool = bind(field), [(word, word.upper()) for word in tiny.WORDS[:12]]
    (question,) = probes.questions(bound, [([("a", "in")], ("of", "the zq"))])
    decode = field.tokenizer.source.decode
    assert (
        decode(question.ids) == "<s>Q: a\nA: in\n\nQ: of\nA:"
        and decode(question.answer) == " the zq"
    )
    assert [question.answered.ids[i + 1] for i in question.answered.marked] == list(question.answer)
    for shots in (1, 5, 10):
        shown = probes.draw_shots(pool, pool[0], shots, np.random.default_rng(shots), shuffled=True)
        assert len(shown) == shots and all(y != x.upper() and x != "the" for x, y in shown)


def test_reliance_is_the_loss_that_the_context_saves(field, model):
    result = af.reliance(field, task=tiny.pairs(), levels=[0, 2], count=3)
    bound, queries = bind(field), probes.draw_queries(tiny.pairs(), 3, 0)

    def loss(shots):
        asked = probes.few_shot_questions(bound, tiny.pairs(), queries, shots, 0)
        asked = probes.after_preamble(bound, asked)
        assert {len(question.ids) for question in asked} == {32}
        logits = torch.stack([model(torch.tensor(q.ids)[None]).logits[0, -1] for q in asked])
        return torch.nn.functional.cross_entropy(
            logits, torch.tensor([q.answer[0] for q in asked])
        ).item()

    assert [row["reliance"] for row in result.rows[:2]] == pytest.approx(
        [0, loss(0) - loss(2)], abs=2e-4
    )
    assert [row["probe"] for row in result.rows[1:3]] == ["task", "task, shuffled"]
    meta = af.reliance(field, count=4).meta
    assert meta["rank_correlation_low"] <= meta["rank_correlation_high"]


@pytest.mark.parametrize("heads", [None, "1.2,2"])
def test_the_losses_are_those_of_the_substituted_model(field, model, heads):
    tokens = torch.tensor(tiny.windows(4, 20, types=400))
    modes = ["corpus", "context", "pattern", "values", "mean", "zero"]
    losses = (
        af.substitution_losses(field, tokens, heads=heads, modes=modes)
        .to_frame()
        .set_index("mode")
        .loss
    )
    assert losses["intact"] == pytest.approx(model(tokens, labels=tokens).loss.item(), rel=1e-5)
    for mode in modes:
        with af.substitute(model, field, heads, mode=mode):
            assert losses[mode] == pytest.approx(model(tokens, labels=tokens).loss.item(), rel=1e-5)
    assert losses.is_unique


def test_the_sweep_matches_one_substitution_at_a_time(field):
    tokens = tiny.windows(3, 12, types=400)
    sweep = af.head_sweep(field, tokens).to_frame().set_index(["layer", "head", "mode"]).loss
    assert len(sweep) == 3 * 4 * 3
    for layer, head, mode in [(0, 3, "context"), (1, 0, "zero"), (2, 2, "mean")]:
        alone = af.substitution_losses(field, tokens, heads=[(layer, head)], modes=[mode])
        assert sweep[layer, head, mode] == pytest.approx(alone.rows[1]["loss"], rel=1e-6)


def test_corpus_mode_puts_out_the_kernel_times_the_mean_values(field, model):
    tokens, seen = field.tokenize("the of and")["input_ids"], []
    hook = model.transformer.h[1].attn.c_proj.register_forward_pre_hook(
        lambda _, args: seen.append(args[0])
    )
    with hook, af.substitute(model, field, [1], mode="corpus"):
        model(tokens)
    types = field.mean_field.types
    expected = (
        torch.tensor(field.kernel(1, 3, top=999).to_numpy())
        @ field.mean_field.layers[1].values[: types.seen, 3]
    )
    assert_close(seen[-1][0, :, 18:], expected[types.rows(tokens)[0]], **FLOAT32)


def test_only_the_chosen_positions_change(field, model):
    tokens = field.tokenize(TEXTS[0])["input_ids"]
    with af.substitute(model, field, [2], positions=[3, -1]):
        changed = model(tokens).logits
    moved = (changed - model(tokens).logits)[0].abs().amax(1) > 1e-3
    assert moved.nonzero()[:, 0].tolist() == [3, tokens.shape[1] - 1]


def test_the_model_is_restored_after_an_exception(field, model):
    tokens = field.tokenize("the of")["input_ids"]
    before = model(tokens).logits
    with pytest.raises(ZeroDivisionError), af.substitute(model.train(), field):
        _ = 1 / 0
    assert model.training and model.config._attn_implementation == "eager"
    assert not any(module._forward_pre_hooks for module in model.modules())
    assert torch.equal(model.eval()(tokens).logits, before)


def test_gradients_pass_through_a_substituted_model(field, model):
    tokens, weight = (
        field.tokenize(TEXTS[0])["input_ids"],
        model.transformer.h[0].attn.c_attn.weight,
    )
    (intact,) = torch.autograd.grad(model(tokens, labels=tokens).loss, weight)
    with af.substitute(model, field, heads=[]):
        assert_close(
            torch.autograd.grad(model(tokens, labels=tokens).loss, weight)[0], intact, **FLOAT32
        )


def test_input_that_would_be_misread_is_refused(field, model):
    tokens = field.tokenize("the of and")["input_ids"]
    with af.substitute(model, field):
        with pytest.raises(af.AttnfieldError, match="start token"):
            model(tokens[:, 1:])
        with pytest.raises(af.AttnfieldError, match="input_ids"):
            model(inputs_embeds=model.transformer.wte(tokens))
        with pytest.raises(af.AttnfieldError, match="windows of 64"):
            model(tokens.repeat(1, 20))
        generated = model.generate(tokens, min_new_tokens=3, max_new_tokens=3, use_cache=False)
        assert generated[0, -1] == model(generated[:, :-1]).logits[0, -1].argmax()
    for heads in (["9.0"], [(0, 4)], [(-1, 0)], [5.1], ["x"]):
        with pytest.raises(af.AttnfieldError, match="head"), af.substitute(model, field, heads):
            pass


def test_causal_mediation_equals_patching_with_hooks(field, model):
    bound = bind(field)
    clean = probes.chained_questions(bound, tiny.pairs(), 2, 4, 0)
    shuffled = probes.chained_questions(bound, tiny.pairs(), 2, 4, 1, shuffled=True)
    projection, head, seen = model.transformer.h[1].attn.c_proj, slice(12, 18), []

    def probability(chains):
        asked = [*chain for chain in chains]
        return np.mean(
            [model(torch.tensor(q.ids)[None]).logits[0, -1].softmax(0)[q.answer[0]] for q in asked]
        )

    def patch(_, args):
        args[0][0, -1, head] = mean

    with torch.no_grad():
        with projection.register_forward_pre_hook(
            lambda _, args: seen.append(args[0][0, -1, head])
        ):
            probability(clean)
        mean = torch.stack(seen).mean(0)
        with projection.register_forward_pre_hook(patch):
            patched = probability(shuffled)
        effect = patched - probability(shuffled)
    ranking = head_selection.by_mediation(bound, clean, shuffled)
    assert ranking.merits[0, 1, 2].item() == pytest.approx(effect, rel=1e-2)
    assert_close(ranking.vectors[1, 2], mean @ projection.weight[head].detach(), **FLOAT32)


def test_a_vector_steers_and_a_longer_answer_must_be_right_throughout(field):
    bound = bind(field)
    asked = probes.questions(bound, [([], ("of", "Paris")), ([], ("the zq", "Paris zq"))])
    vector = 1e4 * bound.model.token_embeddings()[asked[0].answer[0]]
    assert function_vector._accuracy(bound.decoder, asked)["accuracy"] == 0
    scores = function_vector._accuracy(
        bound.decoder, asked, function_vector.Steering(2, [], vector)
    )
    assert (scores["accuracy"], scores["first_token_accuracy"]) == (0.5, 1.0)


def test_no_input_is_in_two_splits():
    splits = function_vector._split([*tiny.pairs(), ("the", "other")], seed=0)
    assert sorted(x for split in splits for x, _ in split) == sorted(x for x, _ in tiny.pairs())


def test_early_in_training_the_mean_field_costs_nothing():
    frame = af.training(steps=20, every=20).to_frame()
    assert frame.step.tolist() == [0, 10, 20] and frame.loss.is_monotonic_decreasing
    assert (frame.context_loss - frame.loss).abs().max() < 0.03


def test_revisions_resume_and_name_identical_weights(folder, tmp_path, monkeypatch):
    tiny.tokenizer().save_pretrained(tmp_path)
    for name, seed in (("step0", 0), ("step10", 1), ("step20", 1)):
        tiny.model(seed=seed).save_pretrained(tmp_path / name)
    options = {
        "corpus": folder / "fit.jsonl",
        "context": 32,
        "max_tokens": 1500,
        "out": tmp_path / "out",
    }
    first = af.over_revisions(tmp_path, ["step0", "step10"], **options)
    measure, done = revisions._measure, []
    monkeypatch.setattr(
        revisions, "_measure", lambda *args: done.append(args[0].name) or measure(*args)
    )
    again = af.over_revisions(tmp_path, ["step0", "step10", "step20"], **options)
    assert done == [str(tmp_path / "step20")] and again.to_frame().step.tolist() == [0, 10, 20]
    pd.testing.assert_frame_equal(again.to_frame()[:2], first.to_frame())
    assert again.meta["identical_revisions"] == [["step10", "step20"]]
    with pytest.raises(af.AttnfieldError, match="step99 does not exist"):
        af.over_revisions(tmp_path, ["step0", "step99"], **options)


def test_a_bare_pair_is_one_head_and_a_bare_number_a_layer(field):
    assert chosen_heads(field.mean_field, (2, 1)) == {2: [1]}
    assert chosen_heads(field.mean_field, 1) == {1: [0, 1, 2, 3]}


@pytest.mark.parametrize(("gaps", "onset"), [([0.3, 0.1, -0.2], None), ([0, 0.3, 0.4], 1)])
def test_only_a_rising_gap_has_an_onset(gaps, onset):
    rows = [
        {"step": step, "loss": 1, "context_loss": 1 + gap, "induction_score": 0}
        for step, gap in enumerate(gaps)
    ]
    assert onsets(rows)["context_gap_onset"] == onset
