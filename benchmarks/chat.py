"""Held-out conversations should score near 1 on a field that was fitted to other conversations.

python -m benchmarks.chat CORPUS.jsonl [SEED...]

The conversations are made by rule from the corpus's documents, one from each: passages become the
turns of requests to continue, explain or summarise, under one of a few system prompts or the
template's own.
"""

import re
import sys

import numpy as np

import attnfield as af
from attnfield.corpus.conversations import conversation_ids, read_conversation

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FITTED, HELD_OUT = 400, 48
SYSTEMS = (
    None,
    None,
    "You are a careful editor. Answer in plain English and keep to the facts that you are given.",
    "Be brief.",
)
REQUESTS = (
    "Continue this text: {}",
    "{}\n\nWhat comes next?",
    "Can you tell me more about this? {}",
    'I read that "{}" Please explain.',
    "Write the next paragraph.\n\n{}",
    "{}",
)
FOLLOW_UPS = ("Go on.", "Thanks! And then?", "Why is that?", "Could you add some detail?", "{}")


def conversation(document: str, random: np.random.Generator) -> list[dict[str, str]] | None:
    """One to three exchanges, or None if the document is too short for one."""
    sentences = re.split(r"(?<=[.!?])\s+", document)
    system = SYSTEMS[random.integers(len(SYSTEMS))]
    turns = [{"role": "system", "content": system}] if system else []
    for exchange in range(random.integers(1, 4)):
        if len(sentences) < 2:
            break
        forms = FOLLOW_UPS if exchange else REQUESTS
        asked, *answer = (
            sentences.pop(0) for _ in range(min(len(sentences), random.integers(2, 6)))
        )
        turns += [
            {"role": "user", "content": forms[random.integers(len(forms))].format(asked)},
            {"role": "assistant", "content": " ".join(answer)},
        ]
    return turns if len(turns) > 1 else None


def conversations(corpus: str, seed: int) -> list[list[dict[str, str]]]:
    random = np.random.default_rng(seed)
    texts = [*source.documents() for source in af.Corpus(corpus).sources]
    made = (conversation(texts[index], random) for index in random.permutation(len(texts)))
    return list(filter(None, made))[: FITTED + HELD_OUT]


def main() -> None:
    for seed in map(int, sys.argv[2:] or "0"):
        talks = conversations(sys.argv[1], seed)
        field = af.fit(MODEL, talks[HELD_OUT:], seed=seed)
        shape = field.mean_field.architecture
        held_out = conversation_ids(
            field.tokenizer,
            [read_conversation(talk) for talk in talks[:HELD_OUT]],
            shape.start_token,
            most=field.meta["context"],
        )
        result = af.deviation(field, held_out)
        scores = result.to_frame().score
        print(
            f"seed {seed}: {field.meta['tokens']:,} tokens fitted; "
            f"median score {scores.median():.3f}, from {scores.min():.2f} to {scores.max():.2f}; "
            f"in sample: {result.meta['in_sample']}"
        )


if __name__ == "__main__":
    main()
