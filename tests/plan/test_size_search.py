import random
import threading
from pathlib import Path

import pytest
from support.elf import make_library
from support.fatbins import make_fatbin, make_slice
from support.samples import sample_wheel
from support.wheels import make_wheel

import wheelslim
from wheelslim.cli import terminal
from wheelslim.packing.builder import Builder

pytestmark = pytest.mark.usefixtures("shared_lief")


def remedies(wheel, limit):
    with pytest.raises(wheelslim.SizeError) as caught:
        wheelslim.repair(wheel, max_size=limit)
    return caught.value.remedies


def test_a_remedy_spares_the_most_used_gpus_before_one_spares_the_most():
    wheel = sample_wheel(names="sm_60 sm_90", size=20_000)
    assert [remedy.flags[1] for remedy in remedies(wheel, 25_000)] == ["sm_60", "sm_90"]


def test_remedies_that_keep_every_gpu_come_first():
    contents = {name: random.Random(name).randbytes(80_000) * 3 for name in ("sm_80", "sm_90")}
    data = make_fatbin(make_slice(name, content, "lz4") for name, content in contents.items())
    wheel = make_wheel(Path("dist"), {"demo/lib.so": make_library([data])})
    assert [remedy.flags[0] for remedy in remedies(wheel, 300_000)] == [
        "--min-driver",
        "--drop-arch",
    ]


def test_max_effort_is_tried_only_where_samples_say_that_it_could_fit(monkeypatch):
    chance = random.Random(0)
    words = [chance.randbytes(chance.randint(3, 12)) for _ in range(3000)]
    content = b"".join(chance.choices(words, k=40_000))
    data = make_fatbin([make_slice("sm_100", content, "zstd")])
    files = {"demo/lib.so": make_library([data]), "demo/table": bytes(2**22)}
    wheel = make_wheel(Path("dist"), files)
    least = wheelslim.repair(wheel, effort="max").size_after
    assert wheelslim.repair(wheel, max_size=least).effort == "max"

    efforts, build = set(), Builder.build

    def noting_effort(self, plan, *rest):
        efforts.add(plan.slimming.effort)
        return build(self, plan, *rest)

    monkeypatch.setattr(Builder, "build", noting_effort)
    remedies(wheel, int(least * 0.8))
    assert efforts == {"default"}


def test_a_log_is_not_silent_during_a_long_stage(monkeypatch):
    lines, repeated = [], threading.Event()

    def emit(new, stream):
        lines.extend(new)
        if "done" in lines[-1]:
            repeated.set()

    monkeypatch.setattr(terminal, "emit", emit)
    monkeypatch.setattr(terminal, "LONGEST_SILENCE", 0.01)
    with terminal.progress_for("demo.whl", enabled=True) as progress:
        progress("encode", 3, 1200)
        assert repeated.wait(60)
    assert lines[0] == "wheelslim: demo.whl"
    assert any(line.endswith("encoding slices, 3 of 1,200 done") for line in lines)
