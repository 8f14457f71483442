"""Prompts with a dial on how much the next token depends on the context."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from attnfield.fields.binding import BoundField
from attnfield.inputs.prompts import Prompt
from attnfield.theory.core.errors import AttnfieldError

type Pair = tuple[str, str]
INDUCTION_HALF = 50
_SKIPPED_TYPES = 100
"""The commonest types are mostly punctuation and function words, and are left out of a probe."""

QUESTION_POSITION = 128
PREAMBLE = (
    "The town grew up around a ferry crossing, and for most of its history it lived on river "
    "trade. Wool came down from the hills in spring, while timber and salt were carried upstream "
    "during the dry months. After a railway opened on the far bank, traffic fell away quickly and "
    "many warehouses stood empty. Some were later turned into flats or workshops. Visitors today "
    "usually arrive by bus, walk along the old quay, and stop for lunch near the market square. "
    "There is a small museum, open at weekends, which has a good collection of maps and "
    "photographs. Local volunteers look after the gardens behind it. Plans to build a new "
    "footbridge have been discussed for several years, but so far nobody has found the money. "
    "Residents say that they are in no great hurry, since life here has always been fairly slow."
    "\n\n"
)


def random_halves(bound: BoundField, count: int, seed: int) -> np.ndarray:
    """[3, count, n] ids drawn evenly from the types that the fit saw."""
    field = bound.field.mean_field
    ids = field.types.ids[int(field.types.has_start) :].cpu().numpy()
    pool = ids[_SKIPPED_TYPES:] if len(ids) > 10 * _SKIPPED_TYPES else ids
    half = min(INDUCTION_HALF, (field.context - 1) // 2, len(pool) // 3)
    if half < 2:
        raise AttnfieldError("the induction probe needs windows of 5 tokens and 6 types, at least")
    rng = np.random.default_rng(seed)
    draws = [rng.choice(pool, (3, half), replace=False) for _ in range(count)]
    return np.stack(draws, axis=1)


def induction_prompts(
    bound: BoundField, repeated: float, count: int, seed: int, *, with_context: bool = True
) -> list[Prompt]:
    """Random tokens, then as many again, of which the first share `repeated` copy the first lot.

    The second half is marked. Without the context, the first half is replaced by other tokens.
    """
    if not 0 <= repeated <= 1:
        raise AttnfieldError(f"the share repeated must be between 0 and 1, not {repeated}")
    first, second, unrelated = random_halves(bound, count, seed)
    half = first.shape[1]
    copied = round(repeated * half)
    second[:, :copied] = first[:, :copied]
    start = bound.field.mean_field.architecture.start_token
    rows = np.hstack([first if with_context else unrelated, second])
    rows = rows if start is None else np.insert(rows, 0, start, axis=1)
    return [Prompt(ids, range(len(ids) - half, len(ids))) for ids in rows]


class Question(NamedTuple):
    """A prompt that ends where the answer would begin, and the ids of the right answer."""

    ids: np.ndarray
    answer: np.ndarray

    @property
    def asked(self) -> Prompt:
        """Marked at the last position."""
        return Prompt(self.ids, [len(self.ids) - 1])

    @property
    def answered(self) -> Prompt:
        """With the answer after it, and marked where each of its tokens is predicted."""
        ids = np.concatenate([self.ids, self.answer])
        return Prompt(ids, range(len(self.ids) - 1, len(ids) - 1))


def few_shot_text(shots: Sequence[Pair], query: str) -> str:
    return "".join(f"Q: {x}\nA: {y}\n\n" for x, y in shots) + f"Q: {query}\nA:"


def questions(bound: BoundField, items: Sequence[tuple[Sequence[Pair], Pair]]) -> list[Question]:
    """Tokenise (shots, query pair) items. The answer's ids are those it has after the prompt."""
    texts = [few_shot_text(shots, query) for shots, (query, _) in items]
    whole = [f"{text} {answer}" for text, (_, (_, answer)) in zip(texts, items, strict=True)]
    start = bound.field.mean_field.architecture.start_token or 0
    asked, answered = (bound.tokenizer.prompts(some, start) for some in (texts, whole))
    found = []
    for ids, full in zip(asked, answered, strict=True):
        # A tokenizer may join the prompt's end to the answer; the prompt then stops before that.
        differs = np.flatnonzero(ids[: len(full) - 1] != full[: min(len(ids), len(full) - 1)])
        cut = differs[0] if len(differs) else min(len(ids), len(full) - 1)
        found.append(Question(full[:cut], full[cut:]))
    return found


def after_preamble(bound: BoundField, asked: Sequence[Question]) -> list[Question]:
    """Ordinary prose in front brings each short question's end to one position.

    A score's baseline grows with position, which would otherwise hide the effect of the shots.
    """
    (prose,) = bound.tokenizer.encode([PREAMBLE])
    length = min(QUESTION_POSITION, bound.field.mean_field.context // 2)
    fills = (prose[max(0, len(prose) - length + len(question.ids)) :] for question in asked)
    return [q._replace(ids=np.insert(q.ids, 1, fill)) for q, fill in zip(asked, fills, strict=True)]


def draw_shots(
    pool: Sequence[Pair], query: Pair, shots: int, rng: np.random.Generator, shuffled: bool = False
) -> list[Pair]:
    """Examples with other inputs than the query's. Shuffled ones take other pairs' answers."""
    drawn = (
        pool[int(i)] for i in rng.choice(len(pool), min(len(pool), 2 * shots + 8), replace=False)
    )
    others = [pair for pair in drawn if pair[0] != query[0]]
    if shots < 0 or len(others) < shots + shuffled:
        raise AttnfieldError(
            f"cannot draw {shots} shots beside a query from {len(pool)} pairs: lower --shots"
        )
    # Answers of unused pairs first, so that no example has its own or a later one's.
    answers = others[shots:] + others if shuffled else others
    return [(x, y) for (x, _), (_, y) in zip(others[:shots], answers, strict=False)]


def few_shot_questions(
    bound: BoundField,
    pool: Sequence[Pair],
    queries: Sequence[Pair],
    shots: int,
    seed: int,
    shuffled: bool = False,
) -> list[Question]:
    rng = np.random.default_rng(seed)
    return questions(bound, [(draw_shots(pool, q, shots, rng, shuffled), q) for q in queries])


def require_few_shots(tokens: int, most: int | None) -> None:
    if most is not None and tokens > most:
        raise AttnfieldError(
            f"a few-shot prompt has {tokens:,} tokens, over the window of {most:,}: lower --shots"
        )


def draw_queries(pairs: Sequence[Pair], count: int, seed: int) -> list[Pair]:
    """`count` pairs, each used once before any is used again."""
    order = np.random.default_rng([seed, 1]).permutation(len(pairs))
    return [pairs[index] for index in np.resize(order, count).tolist()]


def chained_questions(
    bound: BoundField,
    pool: Sequence[Pair],
    shots: int,
    count: int,
    seed: int,
    shuffled: bool = False,
) -> list[list[Question]]:
    """About `count` questions in chains, each question a prefix of the next.

    One run of a chain's last prompt answers them all. They have from half to one and a half times
    `shots` examples, as far as the field's window goes.
    """
    rng, right = np.random.default_rng(seed), dict(pool)
    fewest, most = (shots + 1) // 2, min(shots + shots // 2, len(right) - 2)
    if most < max(1, fewest):
        raise AttnfieldError(
            f"cannot draw {shots} shots from {len(pool)} training pairs: change --shots"
        )
    chains = []
    for _ in range(-(-count // (most - fewest + 1))):
        shown = draw_shots(list(right.items()), ("", ""), most + 1, rng, shuffled)
        items = [(shown[:n], (shown[n][0], right[shown[n][0]])) for n in range(fewest, most + 1)]
        chain = questions(bound, items)
        require_few_shots(len(chain[0].ids), bound.field.mean_field.context)
        chains.append([q for q in chain if len(q.ids) <= bound.field.mean_field.context])
    return chains


def chain_prompt(chain: Sequence[Question]) -> Prompt:
    """The chain's last prompt, marked where each question ends."""
    return Prompt(chain[-1].ids, [len(question.ids) - 1 for question in chain])
