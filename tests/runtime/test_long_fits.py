"""Fits that are interrupted, and fits that are shared between processes."""

import os
import signal
import subprocess
import sys
from itertools import product
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

import attnfield as af
from attnfield.runtime.checkpoint import Checkpoint
from attnfield.theory.fitting.corpus_sums import CorpusSums

OPTIONS = {"context": 64, "rounds": 2}
KILLED_IN_THE_SECOND_BATCH = """
import os, sys, attnfield as af
from attnfield.runtime import checkpoint
from attnfield.theory.fitting.corpus_sums import CorpusSums
checkpoint.LEAST_SECONDS, checkpoint.BYTES_PER_SECOND, add = 0, float("inf"), CorpusSums.add
def add_and_die(self, tokens):
    add(self, tokens)
    if self.windows_added > len(tokens):
        os.kill(os.getpid(), 9)
CorpusSums.add = add_and_die
af.fit(sys.argv[1], sys.argv[2], context=64, rounds=2, out=sys.argv[3])
"""


def resume_and_compare(folder, out, monkeypatch):
    """The same call must skip the first batch, and give the uninterrupted field."""
    assert not out.exists()
    add, held = CorpusSums.add, []
    monkeypatch.setattr(
        CorpusSums, "add", lambda self, x: held.append(int(self.windows_added)) or add(self, x)
    )
    af.fit(folder / "model", folder / "fit.jsonl", out=out, **OPTIONS)
    assert held[0] > 0
    assert_close(load_file(out), load_file(folder / "tiny.field"))
    assert list(out.parent.iterdir()) == [out]


def interrupt(folder, out, monkeypatch):
    add = CorpusSums.add
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(
            CorpusSums, "add", lambda self, x: signal.raise_signal(signal.SIGINT) or add(self, x)
        )
        af.fit(folder / "model", folder / "fit.jsonl", out=out, **OPTIONS)


def test_resume_after_ctrl_c(folder, tmp_path, monkeypatch):
    handler = signal.getsignal(signal.SIGINT)
    interrupt(folder, tmp_path / "a", monkeypatch)
    assert signal.getsignal(signal.SIGINT) is handler
    resume_and_compare(folder, tmp_path / "a", monkeypatch)


def test_resume_after_a_kill(folder, tmp_path, monkeypatch):
    arguments = folder / "model", folder / "fit.jsonl", tmp_path / "a"
    assert (
        subprocess.run([sys.executable, "-c", KILLED_IN_THE_SECOND_BATCH, *arguments]).returncode
        == -9
    )
    resume_and_compare(folder, tmp_path / "a", monkeypatch)


def test_a_damaged_checkpoint_is_reported_and_not_used(folder, tmp_path, monkeypatch):
    interrupt(folder, tmp_path / "a", monkeypatch)
    (path,) = tmp_path.glob("*.checkpoint")
    whole = path.read_bytes()
    middle = len(whole) // 2
    flipped = whole[:middle] + bytes([whole[middle] ^ 1]) + whole[middle + 1 :]
    zeroed = whole[:middle] + bytes(2**16) + whole[middle + 2**16 :]
    for damaged in (flipped, zeroed, whole[:middle], b""):
        path.write_bytes(damaged)
        with pytest.raises(af.AttnfieldError, match=f"{path.name} is damaged"):
            af.fit(folder / "model", folder / "fit.jsonl", out=tmp_path / "a", **OPTIONS)
        assert list(tmp_path.iterdir()) == [path]
    path.write_bytes(whole)
    resume_and_compare(folder, tmp_path / "a", monkeypatch)


def test_no_bit_of_a_checkpoint_changes_the_sums_unnoticed(tmp_path):
    """The zip's own headers and directory have no checksum, so every byte is tried."""

    def holding(*state):
        sums = SimpleNamespace(state=lambda: list(state), windows_added=1)
        return Checkpoint(tmp_path / "a", sums)

    saved = holding(torch.arange(3.0), torch.arange(5.0, 8.0))
    saved.save()
    whole, refused = saved.path.read_bytes(), 0
    for place, bit in product(range(len(whole)), (1, 8, 64)):
        saved.path.write_bytes(whole[:place] + bytes([whole[place] ^ bit]) + whole[place + 1 :])
        restored = holding(torch.zeros(3), torch.zeros(3))
        try:
            restored.restore()
        except af.AttnfieldError:
            refused += 1
        else:
            assert all(map(torch.equal, restored.state, saved.state, strict=True))
    assert refused > len(whole)


def test_another_job_neither_uses_nor_removes_a_checkpoint(folder, tmp_path, monkeypatch):
    interrupt(folder, tmp_path / "a", monkeypatch)
    other = af.fit(folder / "model", folder / "held.jsonl", out=tmp_path / "a", **OPTIONS)
    assert other.kernel(1, 1).equals(
        af.fit(folder / "model", folder / "held.jsonl", **OPTIONS).kernel(1, 1)
    )
    assert len(list(tmp_path.glob("*.checkpoint"))) == 1


def test_two_processes_give_the_field_of_one(folder, tmp_path):
    launch = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--rdzv-backend=c10d",
    ]
    launch += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", "-m", "attnfield", "--"]
    fit = ["fit", folder / "fit.jsonl", "--model", folder / "model", "--context=64", "--rounds=2"]
    loopback = {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    run = subprocess.run(
        [*launch, *fit, "--out", tmp_path / "a", "--json"],
        capture_output=True,
        text=True,
        env=loopback,
    )
    assert run.returncode == 0, run.stderr
    assert len(run.stdout.splitlines()) == 1 and "Process 2 of 2" in run.stderr
    # Activations of size 30 are summed in float32, in another order.
    assert_close(load_file(tmp_path / "a"), load_file(folder / "tiny.field"), rtol=1e-4, atol=1e-4)
