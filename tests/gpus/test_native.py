"""--arch native."""

import logging
import os
import shlex
import sys
from pathlib import Path

import pytest
from support.samples import kept, sample_wheel
from support.wheels import make_wheel

import wheelslim
from wheelslim.cli import main
from wheelslim.gpus import native
from wheelslim.gpus.archlist import parse_list

pytestmark = pytest.mark.skipif(os.name != "posix", reason="stands in for nvidia-smi with a script")


@pytest.fixture
def machine(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(native, "KFD_NODES", tmp_path / "nodes")

    def equip(nvidia=None, amd=(), status=0):
        if nvidia is not None:
            script = f"open('asked', 'w'); print({nvidia!r}); raise SystemExit({status})"
            Path("nvidia-smi").write_text(f"#!{sys.executable}\n{script}")
            Path("nvidia-smi").chmod(0o755)
        for number, version in enumerate((0, *amd)):
            Path(f"nodes/{number}").mkdir(parents=True)
            Path(f"nodes/{number}/properties").write_text(f"x 1\ngfx_target_version {version}\n")

    return equip


@pytest.mark.parametrize(
    ("text", "nvidia", "amd", "gpus"),
    [
        ("native", "9.0\n8.6\n9.0", (), "8.6 9.0"),
        ("T4,Native", "12.0", (), "7.5 12.0"),
        ("-arch=native", None, (90010, 90402, 110000), "gfx90a gfx942 gfx1100"),
    ],
)
def test_the_machines_gpus_are_found(machine, text, nvidia, amd, gpus):
    machine(nvidia, amd)
    assert [spec.gpu.id for spec in native.resolve_native_gpus(parse_list(text))] == gpus.split()


@pytest.mark.parametrize("amd", [(), (100306,)], ids=["alone", "beside built-in graphics"])
def test_repair_and_split_accept_native(machine, amd):
    machine("8.6", amd)
    assert kept(wheelslim.repair(sample_wheel(), arch="native").output) == "sm_80"
    (variant,) = wheelslim.split(sample_wheel(), naming="local", arch="native").variants
    assert kept(variant.report.output) == "sm_80"


@pytest.mark.parametrize(
    ("nvidia", "status", "cause"),
    [(None, 0, "not installed"), ("No devices", 6, "No devices"), ("9.0\n[N/A]", 0, "N/A")],
)
def test_native_fails_clearly_without_a_gpu(machine, capsys, nvidia, status, cause):
    machine(nvidia, status=status)
    assert main(["repair", str(make_wheel(Path(), {"a.py": b""})), "--arch", "native"]) == 2
    error = capsys.readouterr().err
    assert "no GPU" in error and cause in error and not Path("wheelhouse").exists()


def native_log(caplog):
    """Look up this machine's GPUs, and return the messages that were logged, all at DEBUG."""
    with caplog.at_level(logging.DEBUG, logger="wheelslim.gpus.native"):
        native.resolve_native_gpus(parse_list("native"))
    sources = {(record.name, record.levelno) for record in caplog.records}
    assert sources == {("wheelslim.gpus.native", logging.DEBUG)}
    return caplog.messages


@pytest.mark.parametrize("status", [0, 6])
def test_the_command_and_exit_status_of_nvidia_smi_are_logged(machine, caplog, tmp_path, status):
    machine("9.0", amd=[90402], status=status)
    program = shlex.quote(str(tmp_path / "nvidia-smi"))
    assert native_log(caplog) == [
        f"running {program} --query-gpu=compute_cap --format=csv,noheader",
        f"nvidia-smi exited with status {status}",
    ]


def test_an_nvidia_smi_that_cannot_start_is_logged(machine, caplog):
    machine("9.0", amd=[90402])
    Path("nvidia-smi").write_text("#!/no/such/interpreter\n")
    started, failed = native_log(caplog)
    assert started.startswith("running ")
    assert failed.startswith("nvidia-smi failed: [Errno 2]")


def test_nvidia_smi_runs_only_if_the_command_uses_native(machine):
    machine("9.0")
    Path("pyproject.toml").write_text('[tool.wheelslim]\narch = "native"\n')
    assert main(["check", str(sample_wheel())]) == 0
    assert main(["repair", str(sample_wheel()), "--arch", "A100"]) == 0
    assert not Path("asked").exists()
    assert main(["repair", str(sample_wheel())]) == 0 and Path("asked").exists()


@pytest.mark.parametrize(("key", "other"), [("arch", "require"), ("require", "arch")])
def test_show_goes_on_without_a_gpu_and_heeds_the_other_list(machine, capsys, key, other):
    machine()
    wheel, outputs = str(sample_wheel()), []
    for settings in ("", f'{other} = "A100"', f'{other} = "A100"\n{key} = "native"'):
        Path("pyproject.toml").write_text(f"[tool.wheelslim]\n{settings}\n")
        assert main(["show", "--json", wheel]) == 0
        outputs.append(capsys.readouterr().out)
    unconfigured, without_native, with_native = outputs
    assert with_native == without_native != unconfigured
