"""Function vectors: one direction that makes a zero-shot prompt act like a few-shot one."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Unpack

import numpy as np
import torch
from torch import Tensor
lazy from matplotlib.axes import Axes

from attnfield import defaults
from attnfield.corpus import read_pairs
from attnfield.fields.binding import BoundField, FieldLike, ModelOptions, bind
from attnfield.inputs import probes
from attnfield.inputs.probes import Pair, Question
from attnfield.inputs.prompts import prompt_batches
from attnfield.result import Result, interval_columns
from attnfield.runtime.entry import entry_point
from attnfield.simulator.pretrained.branching import Branches
from attnfield.simulator.pretrained.decoder import Decoder
from attnfield.studies.function_vector.head_selection import (
    Ranking,
    at_random,
    by_deviation,
    by_mediation,
)
from attnfield.theory.analysis.metrics import wilson_interval
from attnfield.theory.core import limits
from attnfield.theory.core.blocks import intact, run_blocks
from attnfield.theory.core.errors import AttnfieldError
from attnfield.theory.core.progress import track
lazy from attnfield.figures.interventions import plot_function_vectors

METHODS = defaults.FUNCTION_VECTOR_METHODS
HEAD_COUNTS, GAINS = (5, 10, 20), (1, 2)
_MOST_VALIDATION, _MOST_TEST, _LEAST_PAIRS = 80, 200, 12


class Steering(NamedTuple):
    """A function vector, and where it is added."""

    layer: int
    """The block to whose output it is added, at the prompt's last position."""
    heads: list[tuple[int, int]]
    """Each (layer, head) that it comes from."""
    vector: Tensor
    """[w], with its gain."""


@dataclass(repr=False)
class FunctionVectors(Result):
    """Rows: method, test accuracy with its 95% interval, and the seconds that finding heads took.

    `accuracy` wants every token of the answer right, and `first_token_accuracy` the first.
    """

    vectors: dict[str, Steering]
    """A `Steering` for each method."""

    def plot(self, ax: Axes | None = None) -> Axes:
        """The accuracy of each method.

        Args:
            ax: where to draw. By default, a new figure.
        """
        return plot_function_vectors(self.to_frame(), ax)


@entry_point
def function_vector(
    field: FieldLike | BoundField,
    task: Any,
    *,
    methods: Sequence[str] = METHODS,
    shots: int = defaults.SHOTS,
    count: int = defaults.FUNCTION_VECTOR_QUESTIONS,
    seed: int = 0,
    **options: Unpack[ModelOptions],
) -> FunctionVectors:
    """Build a vector by each method from the same `count` few-shot questions of a training split.

    The layer, the number of heads and a gain are chosen on a validation split, and accuracy is
    measured on a test split. No input word is in two splits.

    Args:
        field: a field or its path.
        task: pairs of input and output, or their file.
        methods: some of "deviation", "causal-mediation" and "random-heads".
        shots: examples in a few-shot question.
        count: questions from which heads are found.
        seed: fixes the splits and the questions.
        **options: another model, device or precision: see `ModelOptions`.

    Examples:
        >>> words = "time year people way day man thing life hand part child eye week case".split()
        >>> task = [(word, word.capitalize()) for word in words]
        >>> result = af.function_vector(field, task, methods=["deviation"], shots=2, count=8)
        >>> result.vectors["deviation"].vector.shape
        torch.Size([128])
    """
    methods = methods.split(",") if isinstance(methods, str) else list(methods)
    if unknown := set(methods) - set(METHODS):
        raise AttnfieldError(f"a method is one of {', '.join(METHODS)}, not {unknown.pop()!r}")
    limits.counted("--count", count, limits.PROMPTS)
    limits.counted("--shots", shots, limits.SHOTS)
    limits.counted("--seed", seed, limits.SEED, least=0)
    train, validation, test = _split(read_pairs(task), seed)
    bound = bind(field, **options)
    chains = probes.chained_questions(bound, train, shots, count, seed)
    shuffled = probes.chained_questions(bound, train, shots, count, seed + 1, shuffled=True)
    bare_validation, bare_test, few_shot_test = (
        probes.few_shot_questions(bound, train, queries, examples, seed)
        for queries, examples in ((validation, 0), (test, 0), (test, min(shots, len(train))))
    )
    longest = max(len(q.answered.ids) for q in few_shot_test)
    probes.require_few_shots(longest, bound.source.max_context)
    decoder = bound.decoder

    rows = []
    for name, asked in (("zero-shot", bare_test), ("few-shot", few_shot_test)):
        scores, seconds = _timed(lambda asked=asked: _accuracy(decoder, asked), decoder)  # type: ignore[misc]
        rows.append({"method": name, **scores, "seconds": seconds, "layer": None, "heads": None})
    rankers: dict[str, Callable[[], Ranking]] = {
        "deviation": lambda: by_deviation(bound, chains),
        "causal-mediation": lambda: by_mediation(bound, chains, shuffled),
        "random-heads": lambda: at_random(bound, chains, seed),
    }
    vectors = {}
    by_deviation(bound, chains[:1])  # Loading compiled code and the field is no method's time.
    for name in track(methods, "Function vectors"):
        ranking, seconds = _timed(rankers[name], decoder)
        vectors[name] = chosen = _choose(decoder, ranking, bare_validation)
        scores = _accuracy(decoder, bare_test, chosen)
        rows.append(
            {
                "method": name,
                **scores,
                "seconds": seconds,
                "layer": chosen.layer,
                "heads": len(chosen.heads),
            }
        )
    meta = {
        **bound.meta(),
        "pairs": {"train": len(train), "validation": len(validation), "test": len(test)},
        "questions": sum(map(len, chains)),
        "shots": shots,
        "seed": seed,
        "heads": {name: [f"{n}.{h}" for n, h in found.heads] for name, found in vectors.items()},
    }
    return FunctionVectors(meta, rows, vectors)


def _timed(work: Callable[[], Any], decoder: Decoder) -> tuple[Any, float]:
    began, result = time.perf_counter(), work()
    if decoder.device.type == "cuda":
        torch.cuda.synchronize(decoder.device)
    return result, time.perf_counter() - began


def _split(pairs: list[Pair], seed: int) -> tuple[list[Pair], list[Pair], list[Pair]]:
    """(train, validation, test). An input with several answers keeps its first."""
    unique = list(dict(reversed(pairs)).items())
    if len(unique) < _LEAST_PAIRS:
        raise AttnfieldError(
            f"the task has {len(unique)} distinct inputs; three splits need {_LEAST_PAIRS}"
        )
    mixed = [unique[index] for index in np.random.default_rng(seed).permutation(len(unique))]
    test = min(_MOST_TEST, len(mixed) // 3)
    held = test + min(_MOST_VALIDATION, len(mixed) // 4)
    return mixed[held:], mixed[test:held], mixed[:test]


@torch.no_grad()
def _choose(decoder: Decoder, ranking: Ranking, asked: list[Question]) -> Steering:
    """The layer, heads and gain that give the answers' first tokens the most probability."""
    counts = sorted({min(count, ranking.merits[0].numel()) for count in HEAD_COUNTS})
    candidates = [
        (heads, gain * vector)
        for count in counts
        for heads, vector in ranking.best(count)
        for gain in GAINS
    ]
    vectors = torch.stack([vector for _, vector in candidates])
    merit = vectors.new_zeros(decoder.architecture.layers, len(candidates))
    for indices, tokens, marked in prompt_batches(decoder, [question.asked for question in asked]):
        branches = Branches(decoder, tokens, marked.long().argmax(1, keepdim=True))
        answers = tokens.new_tensor([asked[index].answer[0] for index in indices])
        for layer in range(len(merit)):
            states = branches.resume(layer + 1, branches.inputs[layer + 1][:, :, None] + vectors)
            losses = decoder.losses(states[:, 0], answers[:, None].expand(-1, len(candidates)))
            merit[layer] += losses.neg().exp().sum(0)
    layer, index = divmod(int(merit.argmax()), len(candidates))
    return Steering(layer, *candidates[index])


@torch.no_grad()
def _accuracy(
    decoder: Decoder, asked: list[Question], steering: Steering | None = None
) -> dict[str, float]:
    """Greedy decoding gives the answer if each of its tokens is the likeliest in turn."""
    whole = first = 0
    for _, tokens, marked in prompt_batches(decoder, [question.answered for question in asked]):
        resumed = 0 if steering is None else steering.layer + 1
        residual = run_blocks(decoder, tokens, layers=range(resumed))
        if steering is not None:
            residual[range(len(tokens)), marked.long().argmax(1)] += steering.vector.to(residual)
        later = range(resumed, decoder.architecture.layers)
        logits = decoder.logits(run_blocks(decoder, tokens, intact, later, residual)[marked])
        right = logits.argmax(-1) == tokens.roll(-1, 1)[marked]
        for answer in right.cpu().split(marked.sum(1).tolist()):
            whole, first = whole + int(answer.all()), first + int(answer[0])
    interval = wilson_interval(whole, len(asked))
    return {**interval_columns("accuracy", interval), "first_token_accuracy": first / len(asked)}
