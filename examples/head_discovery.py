"""Find a model's induction heads with no contrast prompts, and confirm them by substitution."""

import numpy as np

import attnfield as af

field = af.fit("EleutherAI/pythia-70m", max_tokens=20_000)
probe = af.deviation(field, probe="induction")
print(probe.to_frame().nlargest(6, "score")[["layer", "head", "score", "routing"]])

# On fresh repeated tokens, the top heads should be missed, and the bottom ones not.
repeats = np.array(
    [prompt.ids for prompt in af.deviation(field, probe="induction", seed=1).prompts]
)
ranked = [(row["layer"], row["head"]) for row in probe.top(len(probe.rows))]
for name, heads in (("top", ranked[:6]), ("bottom", ranked[-6:])):
    cost = af.substitution_losses(field, repeats, heads=heads, modes=["context"]).rows[1]
    print(f"Replacing the {name} six by their mean field costs {cost['loss_increase']:.2f} nats.")
