"""Tell the publisher how to upload a split release: the commands, and what to know first.

The add-ons go up before the host wheels, so that no user gets a host whose add-ons are missing.
"""

from __future__ import annotations

import glob
import math
import shlex
from collections.abc import Sequence
from pathlib import Path

from packaging.version import Version

from wheelslim.commands.split.model import HostOutput
from wheelslim.commands.split.release_checks import SDIST_ENDING
from wheelslim.options.model import Options
from wheelslim.packages.wheel.names import escaped, is_universal
from wheelslim.reports.split import (
    DeviceWheel,
)
from wheelslim.support.sizes import is_for_pypi
from wheelslim.support.wording import counted, listed

_NEW_PROJECTS_A_DAY = 4  # how many projects PyPI lets one account create


def upload_commands(
    hosts: Sequence[HostOutput],
    addons: Sequence[DeviceWheel],
    given: Sequence[Path],
    options: Options,
) -> tuple[str, ...]:
    """Return the upload commands, in order: add-ons with code, empty add-ons, host wheels, sdist.

    If --max-size is pypi and PyPI would refuse a host wheel, a `wheelslim check` command comes
    first. That command fails, so a script stops before it uploads anything.
    """
    projects = hosts[0].projects
    first_host = hosts[0].packed.path
    folder = first_host.parent
    commands = []
    limits = [options.slimming.max_size, *(host.plan.slimming.max_size for host in hosts)]
    if any(map(is_for_pypi, limits)) and any(host.pypi_refusals for host in hosts):
        commands.append(["wheelslim", "check", "--max-size", "pypi", str(folder)])

    addon_paths = [Path(addon.output) for addon in addons]
    any_addon = f"{escaped(projects.stem)}*-{addons[0].version}"
    name, version, *_ = first_host.name.split("-")
    by_pattern = {
        f"{any_addon}-*linux*.whl": [path for path in addon_paths if not is_universal(path)],
        f"{any_addon}-*-any.whl": [path for path in addon_paths if is_universal(path)],
        f"{name}-{version}-*.whl": [host.packed.path for host in hosts],
    }
    steps = [_as_pattern(paths, folder / pattern) for pattern, paths in by_pattern.items()]
    steps.append(_sdists_beside(given, projects.host_name, projects.version))
    commands += (["twine", "upload", *map(str, paths)] for paths in steps if paths)
    return tuple(map(shlex.join, commands))


def _as_pattern(paths: list[Path], pattern: Path) -> list[Path]:
    """Return `[pattern]` if twine would expand that glob to exactly `paths`, or else `paths`."""
    folder = pattern.parent
    if glob.escape(str(folder)) != str(folder):
        return paths
    matched = set(folder.glob(pattern.name))
    # After a dry run, the paths themselves are not on disk.
    matched.update(path for path in paths if path.match(pattern.name))
    return [pattern] if matched == set(paths) else paths


def _sdists_beside(given: Sequence[Path], name: str, version: Version) -> list[Path]:
    """Return the release's source distributions that lie in the folders of the given files."""
    stem = escaped(f"{name}-{version}")
    folders = {path.parent for path in given}
    beside = sorted(path for folder in folders for path in folder.glob(f"*{SDIST_ENDING}"))
    return [path for path in beside if escaped(path.name.removesuffix(SDIST_ENDING)) == stem]


def upload_note(hosts: Sequence[HostOutput], projects: Sequence[str]) -> str:
    """Return the paragraph to print above the upload commands. `projects` names the add-ons."""
    sentences = []
    if refused := [host for host in hosts if host.pypi_refusals]:
        names = listed([host.packed.path.name for host in refused])
        reasons = dict.fromkeys(reason for host in refused for reason in host.pypi_refusals)
        sentences.append(
            f"PyPI will refuse {names}: {'; '.join(reasons)}. Upload no add-on to PyPI until you "
            "have mended that and split again, because PyPI never lets you replace a file."
        )
    sentences.append(
        f"The host wheels require {', '.join(projects)}. Your users will install whatever is "
        "published under those names, so upload the add-ons first. If you publish on a private "
        "index, own the names on PyPI too."
    )
    if len(projects) >= _NEW_PROJECTS_A_DAY:  # the host's project may be new too
        days = math.ceil(len(projects) / _NEW_PROJECTS_A_DAY)
        sentences.append(
            f"PyPI lets an account create {_NEW_PROJECTS_A_DAY} projects a day, so "
            f"{len(projects)} new add-ons take {counted(days, 'day')}. If PyPI answers 429, run "
            "the same commands again the next day. Sending the same file twice is harmless, and "
            "users see nothing until the host wheels are up."
        )
    return " ".join(sentences)
