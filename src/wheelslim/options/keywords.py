"""The types of the Python API's arguments."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias, TypedDict

from wheelslim.options.model import Effort, Strip

StrPath: TypeAlias = "str | os.PathLike[str]"
ArchList: TypeAlias = "str | Sequence[str]"


class SlimOptions(TypedDict, total=False):
    """Keyword arguments of `repair` and `split`. Each is the flag of the same name."""

    wheel_dir: StrPath
    strip: Strip
    arch: ArchList | None
    drop_arch: ArchList | None
    allow_gpu_loss: bool
    keep_unreachable: bool
    keep_twins: bool
    remove: str | Sequence[str]
    cache_dir: StrPath | None
    exclude: str | Sequence[str]
    min_driver: int | str | None
    effort: Effort
    max_size: int | str | None
    require: ArchList | None
    debug_dir: StrPath | None
    remove_signature: bool
    ignore_checksums: bool
    auditwheel: bool
    auditwheel_args: str | Sequence[str]
    overrides: Sequence[Mapping[str, Any]]
    dry_run: bool
    jobs: int | None
