"""Copies of a document stay on one side of a split, and a split leaves the other windows alone."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from attnfield.corpus import Spool, copies
from attnfield.corpus.splitting import split_rows
from attnfield.corpus.storage import TokenFile


def spooled(documents):
    file, lengths = TokenFile(), np.array([len(document) for document in documents])
    file.append(np.concatenate(documents))
    return Spool(file, np.cumsum(lengths) - lengths, lengths)


def labels(documents):
    lengths = np.array([len(document) for document in documents])
    return copies.copy_labels(spooled(documents)._joined(), lengths).tolist()


def distinct(lengths):
    """Documents in which no id occurs twice."""
    return np.split(np.arange(sum(lengths)), np.cumsum(lengths)[:-1])


def ids(spool):
    return spool.windows(2, 0)[:][:, 1].tolist() if spool.tokens else []


@pytest.mark.parametrize("sampled", [1 << 19, 1 << 9])
def test_whole_short_cut_and_edited_copies_are_found(sampled, monkeypatch):
    monkeypatch.setattr(copies, "_SAMPLED_SHINGLES", sampled)
    monkeypatch.setattr(copies, "_BATCH_TOKENS", 700)
    a, b, c, d, tiny = distinct([900, 900, 900, 900, 3])
    edited, half = np.insert(b, [300, 600], 9999), np.append(c[:200], d[:600])
    assert labels([a, b, c, tiny, edited, tiny, half, a, c[:400]]) == [0, 1, 2, 3, 1, 3, 6, 0, 2]


def test_boilerplate_makes_no_copies_and_hides_none():
    prompt, *own = distinct([300] + [20] * 30)
    documents = [np.append(prompt, part) for part in [*own, own[4], own[0]]]
    assert labels(documents) == [*range(30), 4, 0]


@pytest.mark.parametrize("times", [2, 12])
@pytest.mark.parametrize("share", [0.1, 0.5])
@pytest.mark.parametrize("seed", range(3))
def test_copies_never_land_on_both_sides(times, share, seed):
    blank, (first, *others) = [10**6, 10**6], distinct(range(40, 340, 10))
    text = spooled([first, *(np.append(blank, d) for d in [*others, first] * times)][:-1])
    rest, taken = text.split(int(share * text.tokens), seed=seed)
    assert taken.tokens == int(share * text.tokens)
    assert rest.tokens >= 0.97 * (text.tokens - taken.tokens)
    assert set(ids(rest)) & set(ids(taken)) <= {10**6}


def test_copies_of_one_long_document_give_the_same_end():
    rest, taken = spooled(distinct([3000]) * 2).split(600, seed=0)
    assert (set(ids(rest)), set(ids(taken))) == (set(range(2700)), set(range(2700, 3000)))


def test_a_file_that_repeats_itself_loses_the_copy_of_its_end():
    whole = spooled([np.tile(np.arange(3000), 2)])
    rest, taken = whole.split(600, seed=0)
    assert ids(taken) == list(range(2400, 3000))
    # A section of 64 tokens at each edge of the copy may stay, or go.
    assert len(set(ids(rest)) & set(ids(taken))) < 2 * 64 and rest.tokens > 4800 - 2 * 64
    assert sorted(ids(rest.cut_like(whole, 50))) == sorted(ids(rest))


@pytest.mark.parametrize("seed", range(3))
def test_a_small_sample_comes_from_many_documents(seed):
    _, taken = spooled(distinct([2900, 600] * 20)).split(6000, seed=seed)
    assert len(set(taken.documents(101))) == 10


def test_copies_of_a_row_stay_together():
    rows = np.array([[0, 1], [2, 3], [4, 5], [6, 7], [2, 3], [0, 1]])
    found = copies.row_labels(rows)
    assert found.tolist() == [0, 1, 2, 3, 1, 0]
    assert [part.tolist() for part in split_rows(found, 2)] == [[1, 2, 3, 4], [0, 5]]
    assert [part.tolist() for part in split_rows(found, 3)] == [[2, 3], [0, 4, 5]]
    assert [part.tolist() for part in split_rows(np.zeros(4), 1)] == [[0, 1, 2], [3]]


def test_a_window_belongs_to_the_document_of_its_middle():
    a, b, c = distinct([25, 3, 22])
    assert spooled([a, b, c, a]).documents(11).tolist() == [0, 0, 1, 2, 2, 0, 0]


@given(st.lists(st.integers(1, 90), min_size=2, max_size=30), st.integers(1, 20), st.integers(0, 9))
def test_a_split_leaves_untouched_windows_as_they_were(lengths, width, seed):
    whole = spooled(distinct(lengths))
    rest, _ = whole.split(whole.tokens // 8, seed=seed)
    left, ordered = set(ids(rest)), ids(rest.cut_like(whole, width + 1))
    assert sorted(ordered) == sorted(left)
    before = np.arange(whole.tokens // width * width).reshape(-1, width).tolist()
    untouched = [*window for window in before if left >= set(window)]
    assert ordered[: len(untouched)] == untouched
