"""The values of types that a fit never or hardly saw: python -m benchmarks.unseen FIELD CORPUS

Per layer, the squared error against the real values: of unseen types, over that of the overall
mean; and of rare ones, over that of their own mean. Then the change in the `context` loss
that comes of drawing rare types towards their predicted values.
"""

import sys
from dataclasses import replace
from functools import partial

import numpy as np
import torch

import attnfield as af
from attnfield.fields.binding import bind
from attnfield.inputs.tokenised import tokenise_for
from attnfield.theory.analysis.expectation import Expectation
from attnfield.theory.analysis.metrics import mean_interval
from attnfield.theory.analysis.unseen_values import prediction_weights
from attnfield.theory.core.blocks import run_blocks


def compare(expectation, layer, attention):
    field, rows, unseen = expectation.field, expectation.labels.rows, expectation.unseen
    table, types = field.layers[layer].values, field.types
    real, used = (v.permute(1, 2, 0, 3) for v in (attention.values, expectation.values(layer)))
    overall = torch.tensordot(types.counts[1:] / types.counts[1:].sum(), table[1 : types.seen], 1)
    rare = (prediction_weights(field)[rows] > 0) & ~unseen

    def error(guess, reference, where):
        return (real - guess)[where].square().sum() / (real - reference)[where].square().sum()

    print(
        f"layer {layer}: unseen, rollout {error(used, overall, unseen):.2f}, "
        f"class mean {error(table[rows], overall, unseen):.2f}; "
        f"rare, drawn towards the rollout {error(used, table[rows], rare):.2f}"
    )
    return attention.output()


def context_losses(field, windows):
    """One for each window."""
    bound = bind(field)
    results = (af.substitution_losses(bound, ids, modes=["context"]) for ids in windows)
    return np.array([result.rows[1]["loss"] for result in results])


if __name__ == "__main__":
    bound = bind(sys.argv[1])
    model, field = bound.model, bound.mean_field
    text = tokenise_for(bound, sys.argv[2], 8192, 0)
    windows = text.windows()[:]
    tokens = torch.tensor(windows, device=model.device)
    expectation = Expectation(model, field, tokens)
    print(f"{expectation.unseen.float().mean():.1%} of the tokens are of unseen types")
    run_blocks(model, tokens, partial(compare, expectation), range(field.unbroken_depth))
    undrawn = replace(bound.field, mean_field=replace(field, value_prior=None))
    changes = context_losses(bound.field, windows) - context_losses(undrawn, windows)
    change, low, high = mean_interval(changes, text.documents())
    print(f"The loss changes by {change:.4f} ({low:.4f} to {high:.4f})")
