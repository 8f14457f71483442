"""Attention as a system of interacting particles, batched over starts and β."""

from attnfield.simulator.particles.dynamics import Dynamics, trajectories
from attnfield.simulator.particles.experiments import (
    simulate_causal_pair_cosine,
    simulate_flow_cosine,
    simulate_gaussian_closure,
    simulate_layer_cosine,
    simulate_scaled_cosine,
)
from attnfield.simulator.particles.observables import log_energy, pair_cosines
from attnfield.simulator.particles.phase import PhaseDiagram, phase_diagram
from attnfield.simulator.particles.starts import equiangular_start, gaussian_starts, uniform_starts

__all__ = [
    "Dynamics",
    "PhaseDiagram",
    "equiangular_start",
    "gaussian_starts",
    "log_energy",
    "pair_cosines",
    "phase_diagram",
    "simulate_causal_pair_cosine",
    "simulate_flow_cosine",
    "simulate_gaussian_closure",
    "simulate_layer_cosine",
    "simulate_scaled_cosine",
    "trajectories",
    "uniform_starts",
]
