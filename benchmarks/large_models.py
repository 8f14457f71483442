"""The self-check's cost, and an offloaded fit's: python -m benchmarks.large_models [CORPUS]"""

import argparse
import tempfile
from functools import partial
from statistics import median

from transformers import AutoModelForCausalLM

import attnfield as af
from attnfield.models.source import open_model
from benchmarks.timing import processor_seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", nargs="?")
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--tokens", type=int, default=20_000)
    parser.add_argument("--repeats", type=int, default=3)
    given = parser.parse_args()
    source = open_model(given.model, device="cpu")
    with tempfile.TemporaryDirectory() as scratch:
        on_disk = AutoModelForCausalLM.from_pretrained(
            given.model, dtype="float32", device_map={"": "disk"}, offload_folder=scratch
        )
        fit = partial(af.fit, corpus=given.corpus, tokenizer=source.tokenizer.source)
        fit(source.weights, max_tokens=600)  # Compiles the kernels.
        runs = {
            "probe and identity": lambda: open_model(source.weights, start_token=0).fingerprint,
            "self-check at 256 tokens": lambda: source.require_followed(256),
            "fit in memory": lambda: fit(source.weights, max_tokens=given.tokens),
            "fit from disk": lambda: fit(on_disk, max_tokens=given.tokens),
        }
        rounds = [list(map(processor_seconds, runs.values())) for _ in range(given.repeats)]
    for name, seconds in zip(runs, zip(*rounds, strict=True), strict=True):
        print(f"{name}: {median(seconds):.2f} processor seconds")
    print(f"from disk / in memory: {median(row[3] / row[2] for row in rounds):.2f}")


if __name__ == "__main__":
    main()
