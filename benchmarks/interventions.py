"""Attribution, substitution and generation, each beside transformers' own model.

python -m benchmarks.interventions gpt2.field corpus.jsonl
"""

import argparse
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from transformers import AutoModelForCausalLM

import attnfield as af
from attnfield.fields.binding import bind
from attnfield.inputs.tokenised import tokenise_for
from benchmarks import circuit_tasks
from benchmarks.timing import processor_seconds


def seconds(work: Callable[[], Any], within: Callable[[], Any] = nullcontext) -> float:
    """Entering `within` is not timed."""
    with within():
        return processor_seconds(work)


def compare(name: str, floor: Any, work: Any, within: Any = nullcontext, repeats: int = 3) -> None:
    runs = [(seconds(floor), seconds(work, within)) for _ in range(repeats)]
    least, ours = map(min, zip(*runs, strict=True))
    print(f"{name:52} {least:6.2f} s {ours:6.2f} s {ours / least:5.2f}×", flush=True)


def forward_and_backward(model: Any, ids: torch.Tensor) -> None:
    """The least that attribution could cost: no weight gradients, and logits at the end alone."""
    for batch in ids.split(1024 // ids.shape[1]):
        inputs = model.get_input_embeddings()(batch).requires_grad_()
        logits = model(inputs_embeds=inputs, logits_to_keep=1, use_cache=False).logits
        (logits[..., 0] - logits[..., 1]).sum().backward()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("field")
    parser.add_argument("corpus", help="text that the field was not fitted to")
    parser.add_argument("--only", nargs="+", default=["attribute", "forward", "generate"])
    options = parser.parse_args()
    field = af.load(options.field)
    model = AutoModelForCausalLM.from_pretrained(field.meta["source"], dtype=torch.float32)
    model.requires_grad_(False)
    windows = torch.tensor(tokenise_for(bind(field), options.corpus, 4096, 0).windows()[:4])
    few, every = (
        [(len(field.mean_field.layers) // 2, 0), (len(field.mean_field.layers) - 2, 1)],
        None,
    )
    substitute = partial(af.substitute, model, field)

    if "attribute" in options.only:
        for count in (24, 240):
            rows = circuit_tasks.prompts("ioi", 0, count, field.tokenizer.source)
            floor = partial(forward_and_backward, model, af.Prompts(rows).tokenize(field).input_ids)
            ours = partial(af.attribute, field, rows, reference="context")
            compare(f"attribute, {count} IOI prompts", floor, ours, repeats=3 if count < 99 else 1)
        floor = partial(forward_and_backward, model, windows)
        compare(
            "attribute, 4 windows of text", floor, partial(af.attribute, field, windows), repeats=2
        )
    if "forward" in options.only:
        run = partial(model, windows, use_cache=False)
        for name, heads, mode in (
            ("2", few, "context"),
            ("all", every, "context"),
            ("all", every, "pattern"),
        ):
            within = partial(substitute, heads, mode=mode)
            compare(f"forward, 4 windows, {name} heads, {mode}", run, run, within, repeats=2)
    if "generate" in options.only:
        for rows, spread in ((1, 0), (8, 3)):
            mask = torch.arange(32) >= spread * torch.arange(rows)[:, None]
            ids = windows[:, 1:].flatten()[: 32 * rows].view(rows, 32).clone()
            ids[mask.cumsum(1) <= 1] = windows[0, 0]
            lengths = {"min_new_tokens": 32, "max_new_tokens": 32, "pad_token_id": 0}
            run = partial(
                model.generate, ids, attention_mask=mask.long(), do_sample=True, **lengths
            )
            for name, heads in (("2", few), ("all", every)):
                within = partial(substitute, heads)
                compare(
                    f"generate 32 tokens, {rows} rows, {name} heads", run, run, within, repeats=2
                )


if __name__ == "__main__":
    main()
