"""`fit` beside its floors and its peers: python -m benchmarks.fit [CORPUS] [--model M]

`fit` is timed whole, from text to field. The others cost the same for every token, so they run
on a sample, between the fits. Rates count every token that `fit` read, kept back or not.
"""

import argparse
from statistics import median

import attnfield as af
from attnfield.inputs.tokenised import tokenise
from attnfield.models.source import open_model
from benchmarks import floors, peers
from benchmarks.timing import alternate

FLOOR_TOKENS, PEER_TOKENS = 20_480, 3072


def measure(name, corpus, context, tokens, repeats):
    """Tokens a second of each version, on each repeat."""
    source = open_model(name, device="cpu")
    loaded = source.weights, source.tokenizer.source
    windows = tokenise(corpus, source, context, FLOOR_TOKENS + context, 0).windows()[:]
    few = windows[: PEER_TOKENS // context]
    warm = af.fit(loaded, corpus, context=context, max_tokens=4 * context, classes=1024)
    classes = warm.mean_field.types.classes
    del warm
    peer, eager = peers.Peer(source.config, classes), peers.eager_attentions(source.weights)
    runs = {
        "plain forward": (windows.size, lambda: floors.forward(source.decoder, windows)),
        "fit": (
            tokens // (context - 1) * context,
            lambda: af.fit(loaded, corpus, context=context, max_tokens=tokens),
        ),
        "forward with SDPA": (
            windows.size,
            lambda: floors.forward(source.decoder, windows, floors.sdpa),
        ),
        "eager + scatter": (few.size, lambda: peer.run(eager, few)),
    }
    lens = peers.LensServer(name, classes) if peers.LENS_PYTHON.exists() else None
    if lens:
        runs["TransformerLens + scatter"] = few.size, lambda: lens(few)
    alternate({key: run for key, (_, run) in runs.items() if key != "fit"}, 1)
    seconds = alternate({key: run for key, (_, run) in runs.items()}, repeats)
    if lens:
        lens.close()
    return {key: [runs[key][0] / time for time in times] for key, times in seconds.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", nargs="?")
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--tokens", type=int, default=100_000)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    print("| Window | Version | Tokens a second | Range | Over `fit` |\n|---|---|---|---|---|")
    for context in (256, 1024):
        rates = measure(options.model, options.corpus, context, options.tokens, options.repeats)
        for name, found in rates.items():
            cells = f"{median(found):,.0f} | {min(found):,.0f}–{max(found):,.0f}"
            print(
                f"| {context:,} | {name} | {cells} | {median(found) / median(rates['fit']):.2f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
