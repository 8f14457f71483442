"""The right field is read, or the error lists the fields. No other column is ever fitted."""

import json

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from attnfield.corpus import Corpus, read_pairs, read_rows, records
from attnfield.corpus.hub import HubSpec, parse_spec
from attnfield.theory.core.errors import AttnfieldError

TEXTS = ["The cat sat.", "Rain fell, all day.", "Café."]


def documents(source, **options):
    corpus = Corpus(source, **options)
    return [*one.documents() for one in corpus.sources], corpus.field_read


def save(rows, path):
    if path.suffix == ".parquet":
        pd.DataFrame(rows).to_parquet(path)
    else:
        path.write_text("\n".join(map(json.dumps, rows)))
    return path


def written(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    return tmp_path / name


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
@pytest.mark.parametrize(
    ("record", "field", "needs_naming"),
    [
        (lambda text: {"id": "a1", "text": text, "turns": ["b"]}, "text", False),
        (lambda text: {"id": 1, "ok": True, "body": text}, "body", False),
        (lambda text: {"n": {"stars": 5}, "doc": {"text": text}}, "doc.text", False),
        (lambda text: {"url": "http://x", "doc": {"text": text}}, "doc.text", True),
        (lambda text: {"url": "http://x", "a.b": {"c.d": text}}, "a.b.c.d", True),
        (lambda text: {"kind": "travel", "turns": [text]}, "turns.0", True),
        (lambda text: {"conversation": "talk_7", "body": text}, "body", True),
        (
            lambda text: {"id": "a1", "chosen": [{"role": "user", "content": text}]},
            "chosen.0.content",
            True,
        ),
    ],
)
def test_a_field_is_read_or_listed(tmp_path, name, record, field, needs_naming):
    path = save(list(map(record, TEXTS)), tmp_path / name)
    assert documents(path, text_field=field) == (TEXTS, field)
    if needs_naming:
        with pytest.raises(AttnfieldError, match=f"--text-field .*'{field.split('.0')[0]}'"):
            documents(path)
    else:
        assert documents(path) == (TEXTS, field)


def test_a_categorical_column_counts_as_text(tmp_path):
    path = tmp_path / "a.parquet"
    pd.DataFrame({"url": list("abc"), "body": pd.Categorical(TEXTS)}).to_parquet(path)
    assert documents(path, text_field="body")[0] == TEXTS
    with pytest.raises(AttnfieldError, match="'url', 'body'"):
        documents(path)


@pytest.mark.parametrize("blank", [{"body": None}, {}, {"body": ""}])
def test_a_text_that_comes_late_is_not_passed_over(blank):
    rows = [{"kind": "a1", **blank}] * 100 + [{"kind": "a2", "body": "At last."}]
    with pytest.raises(AttnfieldError, match="'kind', 'body'"):
        documents(rows)


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.csv", 'Reviews,,\nid,review,stars\n0,"a, b",5\n1,c,4\n', ["a, b", "c"]),
        ("a.csv", "Reviews\n\nid;review\n0;a, b\n1;c\n", ["a, b", "c"]),
        ("a.csv", "Reviews, May\nid,text,stars\n0,a,5\nid,text,stars\n1,b,5\n", ["a", "b"]),
        ("a.csv", "n,review,at\n1e3,a,2024-05-01T09:00Z\nNA,b,\n3,c,1/2/24\n", ["a", "b", "c"]),
        ("a.csv", ",review\n0,a\n1,b\n", ["a", "b"]),
        ("a.csv", "review\n1,000 came\n", "line 2: 2 cells"),
        ("a.csv", "id,kind,body\n1,text,a\n2,image,b\n", "'kind', 'body'"),
        ("a.csv", "id,kind,\n1,x,a b\n", "'kind', 'column 3'"),
        ("a.csv", "talk_id,tokens\nt1,5 6 7\n", "'talk_id', 'tokens'"),
        ("a.csv", "0,Rain\n1,Snow\n", "header may be missing"),
        ("a.csv", "The first of many lines\nThe second\n", "header may be missing"),
        ("a.csv", "text,Text\na,b\n", "two columns"),
        ("a.tsv", 'id\ttext\n1\t"Hi," she said.\n2\tb\n', ['"Hi," she said.', "b"]),
        ("a.tsv", 'id\ttext\n1\t"Open\n2\tb\n3\tc\n', ['"Open', "b", "c"]),
        ("a.tsv", 'id\ttext\n1\t"if a:\n\tb"\n2\tc\n', ["if a:\n\tb", "c"]),
        ("a.tsv", 'id\ttext\n1\t"Open\n2\tb\n3\t12"\n4\tc\n', "line 2: a quote opens"),
    ],
)
def test_tables_as_people_save_them(tmp_path, name, content, expected):
    if isinstance(expected, str):
        with pytest.raises(AttnfieldError, match=expected):
            documents(written(tmp_path, name, content))
    else:
        assert documents(written(tmp_path, name, content))[0] == expected


@pytest.mark.parametrize(
    ("content", "answer"),
    [
        ("text,answer\nto, Mary", " Mary"),
        ("text, answer\nto, Mary", "Mary"),
        ("text, answer\nto,  Mary", " Mary"),
        ('text, answer\nto, " Mary,  Ann"', " Mary,  Ann"),
        ("text,  answer\nto,    Mary", "Mary"),
    ],
)
def test_a_cell_keeps_the_spaces_that_the_header_does_not_have(tmp_path, content, answer):
    rows = read_rows(written(tmp_path, "a.csv", content), "utf-8", ["text"])
    assert [row for _, row in rows] == [{"text": "to", "answer": answer}]


def test_a_task_is_split_at_the_mark_that_is_not_prose(tmp_path):
    assert read_pairs(written(tmp_path, "a.csv", "Lima, Peru;America\n")) == [
        ("Lima, Peru", "America")
    ]
    with pytest.raises(AttnfieldError, match=r"ambiguous.*sep=;"):
        read_pairs(written(tmp_path, "a.csv", "1,5;one and a half\n"))
    assert read_pairs(written(tmp_path, "a.csv", "sep=;\n1,5;half\n")) == [("1,5", "half")]


VALUES = st.recursive(
    st.none() | st.booleans() | st.floats(allow_nan=False) | st.text(max_size=90),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=12,
)


@given(st.lists(st.dictionaries(st.text(), VALUES, max_size=3)), st.integers(1, 99), st.booleans())
def test_streamed_json_equals_json_read_whole(tmp_path_factory, rows, piece, as_list):
    path = tmp_path_factory.getbasetemp() / "streamed.json"
    path.write_text(json.dumps(rows, indent=1) if as_list else "\n".join(map(json.dumps, rows)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(records, "PIECE_CHARS", piece)
        assert [row for _, row in read_rows(path, "utf-8", [])] == rows


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ("a/b:en@test", HubSpec("a/b", "en", "test")),
        ("a/b@test?revision=v1", HubSpec("a/b", None, "test", "v1")),
        ("datasets/squad", HubSpec("squad")),
        ("datasets/a/b/", HubSpec("a/b")),
        ("datasets/a/b@v1?config=en&split=test", HubSpec("a/b", "en", "test", "v1")),
        ("datasets/a/b@refs%2Fpr%2F3", HubSpec("a/b", revision="refs/pr/3")),
        ("datasets/a/b@refs/pr/3/x/y.csv", HubSpec("a/b", revision="refs/pr/3", files="x/y.csv")),
        ("datasets/a/b/x/*.parquet", HubSpec("a/b", files="x/*.parquet")),
    ],
)
def test_a_data_set_address_reaches_the_library(monkeypatch, spec, expected):
    import datasets

    def load_dataset(name, config, *, data_files, revision, streaming):
        assert (name, config, revision, data_files) == (*expected[:2], *expected[3:]) and streaming
        return {split: [{"text": split}] for split in ("train", "test")}

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    assert parse_spec(f"hf://{spec}") == expected
    assert documents(f"hf://{spec}")[0] == [expected.split or "train"]


@pytest.mark.parametrize("spec", ["datasets/a/b@x?revision=y", "a/b?branch=x", ".?revision=x"])
def test_a_revision_is_never_ignored(spec):
    with pytest.raises(AttnfieldError, match="revision"):
        Corpus(f"hf://{spec}")


def test_saved_data_sets(tmp_path):
    import datasets

    splits = {"train": TEXTS, "test": ["Held out."]}
    saved = {name: datasets.Dataset.from_dict({"text": texts}) for name, texts in splits.items()}
    datasets.DatasetDict(saved).save_to_disk(tmp_path / "set")
    for source in (tmp_path, tmp_path / "set", tmp_path / "set/train", f"hf://{tmp_path}/set"):
        assert documents(source)[0] == TEXTS
    for source in (tmp_path / "set/test", f"hf://{tmp_path}/set@test"):
        assert documents(source)[0] == ["Held out."]
    assert tmp_path / "set/train/state.json" in Corpus(tmp_path).files
