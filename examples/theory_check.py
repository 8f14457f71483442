"""Measure a planted head's kernel with the estimator, and compare it with the exact one."""

import numpy as np

from attnfield.simulator import synthetic as sy
from attnfield.theory.closed_forms import exact_kernel
from attnfield.validation import z_multiplier

TYPES, CONTEXT = 6, 32
language = sy.Markov.random(TYPES, seed=1)
head = sy.Head(sy.LowRankPairs(rank=2), sy.LagDecay(scale=5), sy.StartSink())

predicted = exact_kernel(language.transition, *head.weights(TYPES, CONTEXT))
measured = sy.measure_kernels(sy.SyntheticModel(TYPES, head), language.sample(4096, CONTEXT))

worst = np.abs((measured.value - predicted) / measured.standard_error).max()
print(f"The worst of {predicted.size} entries is {worst:.1f} standard errors from the theory.")
assert worst < z_multiplier(measured.samples)
