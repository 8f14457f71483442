"""Reliance takes a prompt's score and its loss from one pass."""

import tiny

import attnfield as af
from attnfield.fields.binding import bind


def test_reliance_runs_each_prompt_once(field, monkeypatch):
    decoder, rows = bind(field).decoder, []
    embed = type(decoder).embed

    def recording(self, tokens):
        rows.extend(tuple(row[row >= 0].tolist()) for row in tokens if len(row) > 8)
        return embed(self, tokens)

    af.reliance(field, levels=[0, 1], count=2)  # The model's checks are done by now.
    monkeypatch.setattr(type(decoder), "embed", recording)
    af.reliance(field, task=tiny.pairs(), levels=[0, 2], count=3)
    af.reliance(field, levels=[0, 1], count=3)
    assert len(rows) == len(set(rows)) == 3 * (3 + 4)
