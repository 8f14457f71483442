"""Effects against hooks and autograd on transformers' own model, and δ in bulk."""

import numpy as np
import pytest
import tiny
import torch
from torch.testing import assert_close

import attnfield as af

CLOSE = {"rtol": 2e-3, "atol": 2e-4}
ROWS = [
    {"text": "the of Paris and Paris to", "contrast": "a of London and the to", "at": {"S": 5}},
    {"text": "zq London a", "contrast": "qz Paris in", "at": {"S": -1, "both": [1, -1]}},
    {"text": "it was for on are as with his", "contrast": "of was for on are in with his"},
]
ANSWERS = {
    "top-token": {},
    "log-probability": {"answer": " zq the"},
    "logit-difference": {"answer": " Paris", "wrong": " London"},
    "probability-difference": {"answer": [" of", " zq", " zx", " of the"], "wrong": [" in a"]},
}


@pytest.fixture(scope="module")
def model():
    return tiny.model()


def plain(**answers):
    return [{"text": row["text"], "at": row.get("at"), **answers} for row in ROWS]


class ByHand:
    """One prompt's metric, with each head moved a `step` of the way to its reference."""

    def __init__(self, model, field, row, reference="context"):
        self.model, self.field, self.row, self.reference = model, field, row, reference
        self.projections = [block.attn.c_proj for block in model.transformer.h]
        self.top = model(self.ids("text")).logits[0, -1].argmax()

    def ids(self, key, answer=""):
        tokens = self.field.tokenize([self.row[key], answer])
        rows = [ids[mask == 1] for ids, mask in zip(*tokens.values(), strict=True)]
        return torch.cat([rows[0], rows[1][1:]])[None]

    @torch.no_grad()
    def references(self, answer):
        found = []
        for layer, projection in enumerate(self.projections):
            is_contrast, seen = self.reference == "contrast", []
            ids = self.ids("contrast" if is_contrast else "text", answer)
            mode = "intact" if is_contrast else self.reference
            with (
                af.substitute(self.model, self.field, [layer], mode=mode),
                projection.register_forward_pre_hook(lambda _, args, to=seen: to.append(args[0])),
            ):
                self.model(ids)
            found.append(seen[-1])
        return found

    def log_probability(self, steps, answer):
        def mover(reference, step):
            step = step.repeat_interleave(6)
            return lambda _, args: args[0] + step * (reference - args[0])

        references, ids = self.references(answer), self.ids("text", answer)
        moves = map(mover, references, steps, strict=True)
        hooks = [
            p.register_forward_pre_hook(m) for p, m in zip(self.projections, moves, strict=True)
        ]
        found = self.model(ids).logits[0].log_softmax(-1)
        for hook in hooks:
            hook.remove()
        first = self.ids("text").shape[1]
        return (
            found[first - 1 : -1].gather(1, ids[0, first:, None]).sum()
            if answer
            else found[-1, self.top]
        )

    def metric(self, steps):
        right, wrong = self.row.get("answer", ""), self.row.get("wrong")
        if isinstance(right, list):  # " of the" is one way to say " of".
            sides = [a for a in right if a != " of the"], wrong
            right, wrong = (sum(self.log_probability(steps, a).exp() for a in s) for s in sides)
            return right - wrong
        found = self.log_probability(steps, right)
        return found - self.log_probability(steps, wrong) if wrong else found

    def effects(self):
        steps = torch.zeros(3, 4, requires_grad=True)
        return -torch.autograd.grad(self.metric(steps), steps)[0].flatten().numpy()


@pytest.mark.parametrize(
    ("metric", "reference"),
    [
        *((name, "context") for name in ANSWERS),
        *(("log-probability", r) for r in ("contrast", "mean", "zero")),
    ],
)
def test_effects_are_the_slopes_of_real_substitutions(field, model, metric, reference):
    rows = [{**row, **ANSWERS[metric]} for row in ROWS]
    hands = [ByHand(model, field, row, reference) for row in rows]
    chosen = None if reference == "contrast" else reference
    result = af.attribute(field, rows, reference=chosen, exact=2)
    frame, effects = result.to_frame(), np.array([hand.effects() for hand in hands])
    size = np.abs(effects).max()
    assert (result.meta["metric"], result.meta["reference"]) == (metric, reference)
    np.testing.assert_allclose(frame.effect, effects.mean(0), atol=1e-3 * size)
    half = 4.3027 * effects.std(0, ddof=1) / 3**0.5  # Student's t for three prompts.
    np.testing.assert_allclose(frame.effect_high - frame.effect, half, atol=3e-3 * size)
    best, steps = result.top(1)[0], torch.zeros(2, 3, 4)
    steps[1, best["layer"], best["head"]] = 1
    intact, replaced = (np.mean([hand.metric(step).item() for hand in hands]) for step in steps)
    assert result.meta["intact_metric"] == pytest.approx(intact, rel=1e-3)
    assert best["exact_effect"] == pytest.approx(intact - replaced, rel=2e-3)
    assert frame.exact_effect.notna().sum() == 2
    for table in (result.by_place(), result.by_key(), result.by_term()):
        columns = [name for name in ("effect", "routing", "values") if name in table]
        sums = table.groupby(["layer", "head"])[columns].sum()
        np.testing.assert_allclose(sums, frame[columns], atol=1e-4 * size)


def test_tables_by_place_token_and_key_put_each_part_where_it_belongs(field):
    prompts = plain(answer=" of")[:2]
    result = af.attribute(field, prompts)
    places = result.by_place()
    assert set(places.place) == {"S", "S+both", "both", "last", "other"}
    at_s = places[places.place.str.startswith("S")].groupby(["layer", "head"]).effect.sum()
    np.testing.assert_allclose(
        af.attribute(field, prompts, positions="S").to_frame().effect, at_s, **CLOSE
    )
    np.testing.assert_allclose(
        result.to_frame().score, af.deviation(field, prompts).to_frame().score, **CLOSE
    )

    one = af.attribute(field, prompts[1:], positions=3)
    tokens = result.by_token(1)
    np.testing.assert_allclose(tokens[tokens.position == 3].effect, one.to_frame().effect, **CLOSE)
    frame = one.to_frame()
    np.testing.assert_allclose(frame.merit, frame.effect * frame.score, rtol=1e-4)
    peaks = af.attribute(field, prompts[1:], reference="zero")
    largest = peaks.by_token().groupby(["layer", "head"]).effect.agg(lambda e: e.abs().max())
    np.testing.assert_allclose(peaks.to_frame().merit.abs(), largest, rtol=1e-4)
    keys = one.by_key().query("layer == 0 and head == 1")
    assert keys.token.tolist() == ["<start>", "z", "q", " London", " a"]
    assert keys.routing.ne(0).tolist() == [True] * 4 + [False]


def test_a_metric_of_ones_own_even_where_gradients_are_off(field):
    paris, london = (field.tokenizer.token(word) for word in (" Paris", " London"))
    right = af.attribute(field, plain(**ANSWERS["logit-difference"])).to_frame()

    def by_row(logits, rows):
        return logits[range(len(rows)), [row["city"] for row in rows]] - logits[:, london]

    with torch.inference_mode():
        found = af.attribute(field, plain(), metric=lambda z: z[:, paris] - z[:, london])
    with torch.no_grad():
        other = af.attribute(field, plain(city=paris), metric=by_row)
    for result in (found, other):
        np.testing.assert_allclose(result.to_frame().merit, right.merit, **CLOSE)
    for metric, message in [
        (lambda z: z.sum(), "one number for each"),
        (lambda z: z[:, 0].detach(), "no gradient"),
        (lambda z: z[:, 0] / 0, "not finite"),
        ("accuracy", "--metric is one of"),
    ]:
        with pytest.raises(af.AttnfieldError, match=message):
            af.attribute(field, plain(), metric=metric)


def test_a_sweep_and_the_curves_are_substitutions_of_the_same_prompts(field):
    prompts = af.Prompts(plain(**ANSWERS["logit-difference"]))
    result = af.attribute(field, prompts, exact=12)
    sweep = af.head_sweep(field, prompts, modes=["context"]).to_frame()
    np.testing.assert_allclose(sweep.effect, result.to_frame().exact_effect, **CLOSE)
    curves = result.curves(counts=[3])
    metrics = curves.to_frame().set_index(["curve", "ranking", "heads"]).metric
    for curve, option in (("removed", "heads"), ("kept", "but")):
        alone = af.substitution_losses(field, prompts, modes=["context"], **{option: result.top(3)})
        assert metrics[curve, "top", 3] == pytest.approx(alone.rows[1]["metric"], rel=1e-5)
        assert metrics[curve, "top", 3] != metrics[curve, "random", 3]
    assert metrics["kept", "random", 12] == pytest.approx(result.meta["intact_metric"], rel=1e-4)
    assert len(curves.plot().get_legend().get_texts()) == 4


def test_short_texts_with_positions_are_prompts_and_windows_have_no_last_word(field):
    texts = [row["text"] for row in ROWS]
    sweep = af.head_sweep(field, texts, positions=[-1])
    assert sweep.rows == af.head_sweep(field, af.Prompts(texts), positions="last").rows
    assert sweep.rows == af.head_sweep(field, field.tokenize(texts), positions=-1).rows
    assert "effect" not in af.substitution_losses(field, texts, positions=2, context=6).rows[0]
    assert all(row["loss_increase"] != 0 for row in sweep.rows)
    with pytest.raises(af.AttnfieldError, match="no token follows"):
        af.head_sweep(field, tiny.windows(), positions=[-1])


def test_padding_counts_for_nothing_in_a_loss(field):
    windows = tiny.windows(2, 12, types=400)
    options = {"modes": ["context"], "positions": [1, -2]}
    alone = [
        af.substitution_losses(field, ids, **options).to_frame()
        for ids in (windows[0], windows[1, :5])
    ]
    windows[1, 5:] = -1
    together = af.substitution_losses(field, windows, **options).to_frame()
    np.testing.assert_allclose(
        together.loss, (11 * alone[0].loss + 4 * alone[1].loss) / 15, rtol=1e-5
    )


def test_vectors_in_bulk_equal_those_of_one_prompt_and_head_at_a_time(field):
    texts = [row["text"] for row in ROWS]
    bulk = af.deviation_vectors(field, texts, heads="2.1,0.3,0.0", positions=[2, -1])
    assert bulk.heads == [(0, 0), (0, 3), (2, 1)]
    for prompt, text in enumerate(texts):
        alone, sites = (
            af.deviation(field, text, positions=[2, -1]),
            bulk.sites.query("prompt == @prompt"),
        )
        at, where, detail = sites.index.tolist(), sites.position.tolist(), alone.detail()
        assert sites.token.tolist() == [detail.tokens[position] for position in where]
        for n, (layer, head) in enumerate(bulk.heads):
            assert bulk.scores[prompt, n] == pytest.approx(
                alone.rows[4 * layer + head]["score"], rel=1e-3
            )
            for name, vectors in detail.vectors(layer, head).items():
                if name != "output":
                    assert_close(bulk.term(name)[n, at], vectors[where], **CLOSE)
            for rows, whole in zip(
                (bulk.attention, bulk.expected), detail.attention(layer, head), strict=True
            ):
                assert_close(rows[n, at, : len(whole)], whole[where].float(), **CLOSE)
