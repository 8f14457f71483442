"""Reading a corpus, beside its floor: parsing the JSON Lines and tokenising each document whole.

python -m benchmarks.corpus CORPUS.jsonl [MODEL]
"""

import json
import sys
from pathlib import Path

from attnfield import defaults
from attnfield.inputs.tokenised import tokenise
from attnfield.models.source import open_model
from attnfield.theory.core.model import batch_tokens
from attnfield.theory.core.windows import batches
from benchmarks.timing import processor_seconds

REPEATS = 3


def main() -> None:
    path, source = Path(sys.argv[1]), open_model(sys.argv[2] if sys.argv[2:] else defaults.MODEL)
    tokenizer = source.tokenizer.source

    def floor() -> None:
        records = [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]
        if "messages" in records[0]:
            tokenizer.apply_chat_template([record["messages"] for record in records])
        else:
            tokenizer([record["text"] for record in records])

    def read():
        return tokenise(path, source, None, None, 0)

    least = [min(processor_seconds(work) for _ in range(REPEATS)) for work in (read, floor)]
    text = read()
    run = sum(batch.numel() for batch in batches(text.windows(), batch_tokens(source.model)))
    print(
        f"{text.tokens / least[0]:,.0f} tokens a core-second, {least[0] / least[1]:.2f}× the floor"
    )
    print(f"pads are {1 - (text.tokens + text.window_count) / run:.1%} of the batches")


if __name__ == "__main__":
    main()
