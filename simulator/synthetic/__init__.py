"""Synthetic languages, and attention models whose logits are planted."""

from attnfield.simulator.synthetic.experiments import (
    simulate_fluctuation_variance,
    simulate_induction_attention,
    simulate_induction_deviation,
    simulate_kernel,
    simulate_kernel_errors,
    simulate_long_context_kernel,
    simulate_one_step_terms,
)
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
from attnfield.simulator.synthetic.measure import Estimate, measure_kernels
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
    "Estimate",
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
    "measure_kernels",
    "simulate_fluctuation_variance",
    "simulate_induction_attention",
    "simulate_induction_deviation",
    "simulate_kernel",
    "simulate_kernel_errors",
    "simulate_long_context_kernel",
    "simulate_one_step_terms",
]
