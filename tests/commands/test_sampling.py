"""zstd slices of a large library are tried on a sample before all are encoded anew."""

import random
from pathlib import Path

import pytest
from support.elf import make_library
from support.fatbins import make_fatbin, make_slice
from support.synthetic import code
from support.wheels import make_wheel

import wheelslim
from wheelslim.formats.cuda import recode
from wheelslim.packing import encoder

COUNT = 120


@pytest.fixture
def encoded(monkeypatch):
    calls, real = [], recode.encode_zstd
    monkeypatch.setattr(encoder, "_WORTH_SAMPLING", 2**20)
    monkeypatch.setattr(recode, "encode_zstd", lambda *given: calls.append(1) or real(*given))
    return calls


def library(zstd_level):
    rng, words = random.Random(0), [code(number, 3 + number % 9) for number in range(400)]
    texts = (b"".join(rng.choices(words, k=6000)) for _ in range(COUNT))
    slices = (make_slice("sm_90", text, "zstd", zstd_level=zstd_level) for text in texts)
    return make_wheel(Path("in"), {"demo/a.so": make_library([make_fatbin([s]) for s in slices])})


def test_slices_that_cannot_shrink_are_only_sampled(encoded):
    assert not wheelslim.repair(library(19), min_driver=550).changed
    assert 0 < len(encoded) <= COUNT // 6


def test_slices_that_can_are_all_encoded(encoded):
    assert wheelslim.repair(library(-5), min_driver=550).changed
    assert len(encoded) == COUNT


def test_max_effort_tries_every_slice(encoded):
    wheelslim.repair(library(22), min_driver=550, effort="max")
    assert len(encoded) == COUNT
