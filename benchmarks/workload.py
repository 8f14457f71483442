"""The inputs of the suite at one size: a field, text that it has not seen, prompts and a task."""

import json
from functools import partial

import numpy as np

import attnfield as af
from attnfield.fields.binding import bind
from attnfield.inputs.tokenised import tokenise
from benchmarks import floors

SAMPLE, CONTEXT = 2048, 256
_PROMPT_TOKENS = 8, 48


class Workload:
    """A field of `tokens` tokens, as many held out, and prompts of an eighth as many."""

    def __init__(self, source, corpus, tokens, folder):
        self.source, self.corpus, self.tokens, self.folder = source, corpus, tokens, folder
        self.path, self.task = folder / "field", folder / "task.json"
        field = af.fit(source, corpus, max_tokens=tokens, out=self.path, overwrite=True)
        self.bound, decode = bind(field), source.tokenizer.source.decode
        self.windows = self.read(CONTEXT)[tokens // CONTEXT :]
        texts = [{"text": decode(window[1:])} for window in self.windows]
        self.held_out = _write_lines(folder / "held.jsonl", texts)

        lengths = np.random.default_rng(0).integers(*_PROMPT_TOKENS, tokens // CONTEXT)
        rows = [
            {"text": decode(window[1:length]), "answer": " the", "wrong": " a"}
            for window, length in zip(self.windows, lengths, strict=False)
        ]
        self.prompts = _write_lines(folder / "prompts.jsonl", rows)
        self.prompt_tokens = int(af.Prompts(rows).tokenize(field).attention_mask.sum())
        words = [word.strip() for word in field.to_frame().token if word.strip().isalpha()]
        self.task.write_text(json.dumps([(word, word.upper()) for word in words[:24]]))
        self.forward = partial(floors.forward, source.decoder, self.windows[: SAMPLE // CONTEXT])
        """A plain pass over `SAMPLE` tokens."""

    def read(self, context):
        return tokenise(self.corpus, self.source, context, 2 * self.tokens, 0).windows()

    def load(self):
        """The field from its file, with no tensor read yet."""
        return af.load(self.path, model=self.source)


def _write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path
