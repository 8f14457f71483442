"""A two-layer transformer that learns a synthetic language in seconds."""

from collections.abc import Iterable, Iterator

import numpy as np
import torch
from transformers import GPTNeoXConfig, GPTNeoXForCausalLM

from attnfield.simulator.synthetic import Language

LEARNING_RATE, BATCH = 2e-3, 32


def train(
    language: Language, context: int, checkpoints: Iterable[int], seed: int, device: torch.device
) -> Iterator[tuple[int, GPTNeoXForCausalLM]]:
    """Yield the one model at each of the ascending steps `checkpoints`. No window is seen twice."""
    config = GPTNeoXConfig(
        vocab_size=language.types + 1,
        hidden_size=64,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=context,
        bos_token_id=language.types,
        eos_token_id=language.types,
        use_cache=False,
    )
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        model = GPTNeoXForCausalLM(config).to(device)
    optimiser = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE, fused=True)
    seeds, done = np.random.default_rng([seed, 1]), 0
    for step in checkpoints:
        for _ in range(done, done := step):
            windows = language.sample(BATCH, context, int(seeds.integers(1 << 32, 1 << 62)))
            tokens = torch.from_numpy(windows).to(device)
            with torch.enable_grad():
                model(input_ids=tokens, labels=tokens).loss.backward()
            optimiser.step()
            optimiser.zero_grad()
        yield step, model
