"""What a researcher would write without attnfield: all attention, then a scatter into a kernel.

The peers sum class-to-class mass only. They keep no means and fit no context kernel.
TransformerLens needs an older transformers, so it runs as a server in its own environment:
python -m benchmarks.peers MODEL
"""

import json
import subprocess
import sys
from pathlib import Path

import torch

LENS_PYTHON = Path(".venv-lens/bin/python")
BATCH_TOKENS = 512
"""Larger batches are slower on the CPU: every layer's attention is held at once."""


def scatter(table, attention, classes):
    """table [H, C·C] += attention [B, H, T, T], by the classes [B, T] of query and key."""
    size = round(table.shape[1] ** 0.5)
    for weights, row in zip(attention, classes, strict=True):
        index = (row[:, None] * size + row).flatten()
        table.scatter_add_(1, index.expand(len(table), -1), weights.flatten(1).float())


class Peer:
    def __init__(self, config, classes, device="cpu", batch_tokens=BATCH_TOKENS):
        self.classes, self.batch_tokens = classes.to(device), batch_tokens
        shape = config.num_hidden_layers, config.num_attention_heads, (int(classes.max()) + 1) ** 2
        self.tables = torch.zeros(shape, device=device)

    @torch.no_grad()
    def run(self, attentions, windows):
        for batch in torch.as_tensor(windows).split(max(1, self.batch_tokens // len(windows[0]))):
            tokens = batch.to(self.tables.device)
            for table, attention in zip(self.tables, attentions(tokens), strict=True):
                scatter(table, attention, self.classes[tokens])


def eager_attentions(model):
    model.set_attn_implementation("eager")
    return lambda tokens: (
        model.base_model(tokens, output_attentions=True, use_cache=False).attentions
    )


class LensServer:
    """Calling it runs TransformerLens on some windows, and returns when that is done."""

    def __init__(self, name, classes):
        command = [LENS_PYTHON, "-m", "benchmarks.peers", name]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        self.process = subprocess.Popen(command, text=True, **pipes)
        self(classes)

    def __call__(self, array):
        print(json.dumps(array.tolist()), file=self.process.stdin, flush=True)
        if "done\n" not in self.process.stdout:
            raise RuntimeError(
                f"TransformerLens stopped: try {' '.join(map(str, self.process.args))}"
            )

    def close(self):
        self.process.communicate()


def serve_lens(name):
    from transformer_lens.model_bridge import TransformerBridge

    model = TransformerBridge.boot_transformers(name, device="cpu", dtype=torch.float32)
    config = model.original_model.config
    peer = Peer(config, torch.tensor(json.loads(input())))
    names = [f"blocks.{layer}.attn.hook_pattern" for layer in range(config.num_hidden_layers)]

    def attentions(tokens):
        cache = model.run_with_cache(tokens, names_filter=names, stop_at_layer=len(names))[1]
        return [cache[name] for name in names]

    print("done", flush=True)
    for line in sys.stdin:
        peer.run(attentions, json.loads(line))
        print("done", flush=True)


if __name__ == "__main__":
    serve_lens(sys.argv[1])
