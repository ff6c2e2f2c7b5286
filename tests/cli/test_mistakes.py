"""What people get wrong, and what they are told."""

from pathlib import Path

import pytest
from support.samples import sample_wheel
from support.wheels import DEMO_WHEEL


@pytest.mark.parametrize(
    ("words", "status", "told"),
    [
        ("repair WHEEL --dryrun", 2, "Did you mean --dry-run? See wheelslim repair --help"),
        ("check WHEEL --max_size=1", 2, "Did you mean --max-size? See wheelslim check --help"),
        ("repair WHEEL --arch A100 H100", 2, "join a LIST with commas"),
        ("repair --strip WHEEL", 2, "stripped by default"),
        ("repair WHEEL --arch Blackwel", 2, "Did you mean Blackwell?"),
        ("repair WHEEL --min-driver 12.4", 2, "not the CUDA version"),
        ("repair WHEEL --max-size 100.5", 2, "is not a size"),
        ("repair WHEEL --max-size 100", 1, "Did you mean 100MiB?"),
        ("diff dist missing", 2, "no such file"),
        ("repair demo-1.0.tar.gz", 2, "neither a wheel nor"),
        ("check WHEEL --require V100", 1, "cannot run it: it holds sm_75"),
    ],
)
def test_a_mistake_is_explained(cli, words, status, told):
    wheel = sample_wheel()
    Path("demo-1.0.tar.gz").write_bytes(b"\x1f\x8b")
    outcome = cli(*(wheel if word == "WHEEL" else word for word in words.split()))
    assert outcome.status == status
    assert told in outcome.out + outcome.err


def test_a_warning_names_the_variant_that_it_is_about(cli):
    flags = ["--naming=local", "--variant=sm90=H100,B200", "--drop-arch=compute_90"]
    outcome = cli("split", sample_wheel(), *flags, "--variant=sm80=A100", "--allow-gpu-loss")
    assert "sm90: stops running: B200" in outcome.err


def test_a_gpu_that_no_variant_serves_is_named(cli):
    outcome = cli("split", sample_wheel(), "--naming=local", "--variant=sm80=8.0")
    assert "ran the input, but can run no variant: T4" in outcome.out


def test_a_gpu_that_lacks_code_in_a_variant_is_not_said_to_run_it(cli):
    outcome = cli("split", DEMO_WHEEL, "--naming", "local", "--variant", "ampere=80")
    (also,) = (line for line in outcome.out.splitlines() if "also runs on" in line)
    assert also.endswith("8.6, 8.9")
