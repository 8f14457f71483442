"""Give a synthetic head a part of your own, and see which term of its deviation it lands in."""

import attnfield as af
from attnfield.simulator import synthetic as sy


class LikeTheFirstWord(sy.WindowPart):
    """Prefers keys of the same type as the window's first word: no mean field can know that."""

    def logits(self, tokens, inputs, queries, keys):
        return (tokens[:, keys] == tokens[:, 1:2])[:, None, :]


language = sy.Zipf(12)
for strength in (0, 1, 2, 4):
    model = sy.SyntheticModel(
        12, sy.Head(sy.LagDecay(scale=6), LikeTheFirstWord(strength=strength))
    )
    field = af.fit(model, language.sample(1024, 32), shrinkage=0)
    (head,) = af.deviation(field, language.sample(256, 32, seed=1)).rows
    print(f"strength {strength}: routing is {head['routing_energy']:.3f} of the output's energy")
