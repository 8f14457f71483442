"""From a corpus kernel back to a head that has it."""

import numpy as np
from numpy.typing import ArrayLike

from attnfield.simulator.synthetic.head import Head
from attnfield.simulator.synthetic.languages import Language, Markov, Zipf
from attnfield.simulator.synthetic.parts import MatrixPairs
from attnfield.theory.closed_forms.finite_kernel import exact_kernel
from attnfield.theory.core.arguments import Floats, finite_array, whole_number
from attnfield.theory.core.errors import AttnfieldError

_TOLERANCE, _ROUNDS, _MEMORY = 1e-10, 300, 6
_LEAST_MASS = 1e-13
"""Stands in for a zero of the target, which no finite logit gives."""
_LARGEST_STEP = 3.0


def head_with_kernel(
    kernel: ArrayLike, language: Language, context: int, start: bool = True
) -> Head:
    """A causal head of pair affinities that has a given corpus kernel, to 1e-10.

    A query can give a set of types no more than the probability that one of them is among its
    keys. If the target asks for more, no causal head has it, and the error names the set.

    Args:
        kernel: the target, [V, V].
        language: a `Markov` or `Zipf` one.
        context: the window's length.
        start: whether it begins with a start token, which gets what a row lacks of 1.
    """
    if not isinstance(language, Markov | Zipf):
        raise AttnfieldError("language must be Markov or Zipf: others have no exact kernel")
    positions = whole_number("context", context, low=start + 1) - start
    target = finite_array("kernel", kernel, (language.types, language.types), low=0)
    totals = target.sum(1)
    if (wrong := (totals > 1 + _TOLERANCE) | (not start) & (totals < 1 - _TOLERANCE)).any():
        row, wanted = wrong.argmax(), "at most 1" if start else "1 without a start token"
        raise AttnfieldError(f"kernel row {row} sums to {totals[row]:.10g}, and must be {wanted}")

    def log_masses(on_types: Floats) -> Floats:
        masses = np.column_stack([on_types, 1 - on_types.sum(1)]) if start else on_types
        return np.log(np.maximum(masses, _LEAST_MASS))

    logits = log_masses(target)
    logits[:, : language.types] -= np.log(language.frequencies * positions)
    history: list[tuple[Floats, Floats]] = []
    for _ in range(_ROUNDS):
        _require_reachable(target, logits, language, positions)
        head = Head(MatrixPairs(logits[:, :-1] - logits[:, -1:] if start else logits))
        found = exact_kernel(language.transition, *head.weights(language.types, context, start))
        if (error := np.abs(found - target).max()) < _TOLERANCE:
            return head
        history = [*history[-_MEMORY:], (logits, log_masses(target) - log_masses(found))]
        logits = _next_logits(history, np.exp(log_masses(target) / 2))
    raise AttnfieldError(
        f"kernel lies at the edge of what a head can reach: the best found is off by {error:.2g}"
    )


def _next_logits(history: list[tuple[Floats, Floats]], importance: Floats) -> Floats:
    """Iterative scaling, with Anderson's extrapolation because it crawls near the edge.

    A row of the kernel depends on that row of logits alone, so each is extrapolated by itself.
    """
    logits, misfit = (np.stack(arrays, axis=2) for arrays in zip(*history, strict=True))
    weighted = importance[..., None] * misfit
    mixture = np.linalg.pinv(np.diff(weighted), rtol=1e-8) @ weighted[..., -1:]
    step = misfit[..., -1] - (np.diff(logits + misfit) @ mixture)[..., 0]
    size = np.abs(step).max(1, keepdims=True)
    return logits[..., -1] + step * _LARGEST_STEP / np.maximum(size, _LARGEST_STEP)


def _require_reachable(
    target: Floats, logits: Floats, language: Markov | Zipf, positions: int
) -> None:
    """Test the sets of most favoured types: an overloaded set's logits rise until it is one."""
    p = language.frequencies
    backward = language.transition.T * p / p[:, None]
    for query in range(len(p)):
        order = [t for t in np.argsort(-logits[query, : len(p)]) if t != query]
        inside = np.tri(len(order)) @ np.eye(len(p))[order]
        unmet, ceiling = np.tile(np.eye(len(p))[query], (len(order), 1)), np.zeros(len(order))
        for _ in range(positions):
            ceiling += (1 - unmet.sum(1)) / positions
            unmet = unmet @ backward * (1 - inside)
        asked = inside @ target[query]
        for n in np.flatnonzero(asked > ceiling + _TOLERANCE)[:1]:
            raise AttnfieldError(
                f"no head has this kernel: row {query} gives {asked[n]:.4g} to the types "
                f"{np.flatnonzero(inside[n]).tolist()}, but only {ceiling[n]:.4g} of its queries "
                "have one of them among their keys"
            )
