"""Settings and fixtures that every test shares."""

from dataclasses import dataclass
from pathlib import Path

import pytest
from support.wheels import assert_record_valid, make_wheel, members

import wheelslim
from wheelslim.support import workers
from wheelslim.support.processes import Processes


@pytest.fixture(scope="session", autouse=True)
def _clean_environment():
    """Session-wide, so that it holds for module-scoped fixtures too."""
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("GITHUB_STEP_SUMMARY", raising=False)
        patch.delenv("SOURCE_DATE_EPOCH", raising=False)
        patch.setenv("COLUMNS", "80")
        yield


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class _LastingProcesses(Processes):
    def close(self):
        pass

    def end_idle(self):
        pass


@pytest.fixture(scope="session")
def _lasting_processes():
    processes = _LastingProcesses()
    yield processes
    Processes.close(processes)


@pytest.fixture(scope="module")
def shared_lief(_lasting_processes):
    """One LIEF process for all of a module's runs, since each start takes half a second."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(workers, "Processes", lambda purpose: _lasting_processes)
        yield


@dataclass
class Slimmed:
    report: wheelslim.RepairReport
    source: Path
    output: Path
    before: dict[str, bytes]
    after: dict[str, bytes]

    def library(self, name):
        (found,) = (each for each in self.report.libraries if each.member == name)
        return found

    def gpu(self, capability):
        (found,) = (each for each in self.report.gpus if each.gpu == capability)
        return found

    def extract(self, name):
        path = self.output.with_name(name.replace("/", "_"))
        path.write_bytes(self.after[name])
        path.chmod(0o755)
        return path


@pytest.fixture(scope="module")
def slim(tmp_path_factory, shared_lief):
    """Repair a wheel, or one made of these members, and check what holds for every run."""

    def run(given, **options):
        folder = tmp_path_factory.mktemp("slim")
        source = given if isinstance(given, Path) else make_wheel(folder, given)
        original = source.read_bytes()
        try:
            report = wheelslim.repair(source, wheel_dir=folder / "out", **options)
        except wheelslim.WheelslimError:
            assert not list(folder.glob("out/*"))
            raise
        finally:
            assert source.read_bytes() == original
        output = folder / "out" / source.name
        assert list(output.parent.iterdir()) == [output]
        assert (report.size_before, report.size_after) == (len(original), output.stat().st_size)
        assert_record_valid(output)
        return Slimmed(report, source, output, members(source), members(output))

    return run
