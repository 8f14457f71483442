import pytest
import torch
from torch.testing import assert_close

from attnfield.theory.backends.trials import Case
from attnfield.theory.core import patterns


@pytest.mark.parametrize("key_size", [None, 8], ids=["expected", "softmax"])
@pytest.mark.parametrize("heads", [[2], [3, 1], [0, 1, 2, 3]])
def test_chosen_rows_are_those_of_the_whole_matrices(monkeypatch, key_size, heads):
    # Two windows to a piece, so that the sites lie in some pieces and not in others.
    monkeypatch.setattr(patterns, "_PIECE_WEIGHTS", 2 * 4 * 128 * 261)
    case = Case(torch.device("cpu"), 4, 2, key_size=key_size, windows=5, sinks=True)
    pattern = case.draw()[0]
    windows, queries = torch.tensor([[0, 1, 1, 1, 3, 3, 4], [5, 0, 127, 128, 140, 260, 77]])
    whole = torch.stack([patterns.head_matrix(pattern, head) for head in heads])
    found = patterns.chosen_rows(pattern, heads, windows, queries)
    assert_close(found.float(), whole[:, windows, queries].float())
