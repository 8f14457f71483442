"""Synthetic languages, and attention models whose logits are planted."""

from attnfield.simulator.synthetic.head import Head
from attnfield.simulator.synthetic.inverse import head_with_kernel
from attnfield.simulator.synthetic.languages import (
    Induction,
    Language,
    Markov,
    Repeated,
    Topics,
    Zipf,
)
from attnfield.simulator.synthetic.model import SyntheticModel
from attnfield.simulator.synthetic.parts import (
    BlockPairs,
    Content,
    InductionMatch,
    LagDecay,
    LagPart,
    LagPeak,
    LagProfile,
    LowRankPairs,
    MatrixPairs,
    Noise,
    PairPart,
    Part,
    StartSink,
    UniformPairs,
    WindowPart,
)

__all__ = [
    "BlockPairs",
    "Content",
    "Head",
    "Induction",
    "InductionMatch",
    "LagDecay",
    "LagPart",
    "LagPeak",
    "LagProfile",
    "Language",
    "LowRankPairs",
    "Markov",
    "MatrixPairs",
    "Noise",
    "PairPart",
    "Part",
    "Repeated",
    "StartSink",
    "SyntheticModel",
    "Topics",
    "UniformPairs",
    "WindowPart",
    "Zipf",
    "head_with_kernel",
]
