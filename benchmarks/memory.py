"""Peak memory of a fit in which every type occurs: python -m benchmarks.memory [TOKENS...]

Each size runs in a new process, with checkpoints and the saving of the field included.
"""

import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

MODEL, VOCABULARY, CONTEXT = "openai-community/gpt2", 50257, 256


def fit(tokens):
    import attnfield as af

    count = tokens // (CONTEXT - 1)
    zipf = (np.random.default_rng(0).zipf(1.1, count * (CONTEXT - 1)) - 1) % VOCABULARY
    zipf[:VOCABULARY] = np.arange(VOCABULARY)
    windows = np.insert(zipf.reshape(count, -1), 0, VOCABULARY - 1, axis=1)
    with tempfile.TemporaryDirectory() as folder, af.show_progress():
        field = af.fit(MODEL, windows, device="cpu", out=Path(folder, "field"))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )
    print(f"{tokens:,} tokens, {field.meta['types']:,} types: {peak / 1e9:.2f} GB at the peak")


if __name__ == "__main__":
    sizes = sys.argv[1:] or ["100000", "1000000"]
    if len(sizes) == 1:
        fit(int(sizes[0]))
    else:
        for size in sizes:
            subprocess.run([sys.executable, "-m", "benchmarks.memory", size], check=True)
