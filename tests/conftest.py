import json
import os

import pytest
from hypothesis import HealthCheck, settings

os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["MPLBACKEND"] = "Agg"
settings.register_profile(
    "quick",
    derandomize=True,
    deadline=None,
    max_examples=int(os.environ.get("EXAMPLES", "15")),
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """A saved tiny GPT-2, a corpus, held-out text, a task, and the field fitted on the corpus."""
    import tiny

    import attnfield as af

    path = tmp_path_factory.mktemp("tiny")
    tiny.model().save_pretrained(path / "model")
    tiny.tokenizer().save_pretrained(path / "model")
    for seed, name in enumerate(("fit.jsonl", "held.jsonl")):
        lines = (json.dumps({"text": text}) + "\n" for text in tiny.documents(100, seed))
        (path / name).write_text("".join(lines))
    (path / "task.json").write_text(
        json.dumps([{"input": x, "output": y} for x, y in tiny.pairs()])
    )
    af.fit(path / "model", path / "fit.jsonl", context=64, rounds=2, out=path / "tiny.field")
    return path


@pytest.fixture
def field(folder):
    import attnfield as af

    return af.load(folder / "tiny.field")
