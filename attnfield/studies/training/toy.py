"""Train a small transformer on the induction language, and watch it leave its mean field."""

import numpy as np

from attnfield import defaults
from attnfield.fields.binding import BoundField, bind
from attnfield.inputs.prompts import Prompt, mean_losses
from attnfield.inputs.tokenised import TokenisedCorpus
from attnfield.models.source import Device
from attnfield.runtime.entry import entry_point
from attnfield.runtime.progress import quiet_stages
from attnfield.simulator.pretrained.loading import choose_device
from attnfield.simulator.pretrained.toy_training import train
from attnfield.simulator.synthetic import Induction
from attnfield.studies.fit import fit
from attnfield.studies.training.curve import Training, checkpoint_row, onsets
from attnfield.theory.core import limits
from attnfield.theory.core.progress import track

CONTEXT, FIT_WINDOWS, HELD_OUT_WINDOWS, ROUNDS = 64, 512, 256, 5
_EARLY_STEPS = (0, 10, 20, 30, 40)


@entry_point
def training(
    *,
    steps: int = defaults.TRAINING_STEPS,
    every: int = defaults.TRAINING_EVERY,
    device: Device = None,
    seed: int = 0,
) -> Training:
    """Train a two-layer transformer on the induction language, and follow its mean field.

    At each checkpoint the field is fitted anew, and scored on other windows.

    Rows also hold the loss after a trigger that has occurred before: as it is (`repeat_loss`),
    with the earlier tokens in random order (`repeat_loss_shuffled`), and with another window's
    (`repeat_loss_unrelated`). Token counts survive shuffling; induction does not.

    Args:
        steps: of training.
        every: steps between checkpoints. There are a few more in the first 50.
        device: by default, CUDA if present.
        seed: fixes the language, the weights and the batches.

    Examples:
        >>> first, last = af.training(steps=10).rows
        >>> last["loss"] < first["loss"]
        True
    """
    steps, every = (
        limits.counted(*named, limits.STEPS) for named in (("--steps", steps), ("--every", every))
    )
    language = Induction(seed=seed)
    windows = language.sample(FIT_WINDOWS + HELD_OUT_WINDOWS, CONTEXT, seed)
    fitted, held_out = windows[:FIT_WINDOWS], windows[FIT_WINDOWS:]
    repeats = _repeated_triggers(held_out, language.triggers)
    controls = _last_repeats(repeats, seed)
    checkpoints = sorted({*(s for s in _EARLY_STEPS if s < steps), *range(0, steps, every), steps})

    rows = []
    trained = train(language, CONTEXT, track(checkpoints, "Training"), seed, choose_device(device))
    for step, model in trained:
        with quiet_stages():
            bound = bind(fit(model, fitted, rounds=ROUNDS, seed=seed, distributed=False))
            text = TokenisedCorpus("the induction language", held_out, CONTEXT, language.types)
            row = checkpoint_row(bound, text, repeats)
        rows.append({"step": step, **row, **_repeat_losses(bound, controls)})
    return Training({"model": "two-layer NeoX", "steps": steps, "seed": seed, **onsets(rows)}, rows)


def _repeated_triggers(windows: np.ndarray, triggers: np.ndarray) -> list[Prompt]:
    """The windows, marked at each trigger that has occurred before and has a successor."""
    is_trigger = windows[:, :-1, None] == triggers
    repeated = (is_trigger & (is_trigger.cumsum(1) > 1)).any(2)
    return [
        Prompt(ids, np.flatnonzero(row).tolist())
        for ids, row in zip(windows, repeated, strict=True)
        if row.any()
    ]


def _last_repeats(repeats: list[Prompt], seed: int) -> dict[str, list[Prompt]]:
    rng = np.random.default_rng(seed)
    versions: dict[str, list[Prompt]] = {"": [], "_shuffled": [], "_unrelated": []}
    for (ids, marked), other in zip(repeats, repeats[1:] + repeats[:1], strict=True):
        last = marked[-1]
        earlier = ids[1:last], rng.permutation(ids[1:last]), other.ids[1:last]
        for prompts, tokens in zip(versions.values(), earlier, strict=True):
            prompts.append(Prompt(np.concatenate([ids[:1], tokens, ids[last:]]), [last]))
    return versions


def _repeat_losses(bound: BoundField, versions: dict[str, list[Prompt]]) -> dict[str, float]:
    return {
        f"repeat_loss{name}": float(mean_losses(bound, prompts).mean())
        for name, prompts in versions.items()
    }
