"""Prove that variant.json and the index lead an installer to the wheel that serves its GPU."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

from wheelslim.errors import VerificationError, in_member
from wheelslim.gpus.archlist import ArchSpec
from wheelslim.gpus.table import CAPABILITIES
from wheelslim.submission import StagedFile
from wheelslim.verify.read.zips import Zip
from wheelslim.verify.same.naming import FileName

VARIANT_FILE = "variant.json"
# uv takes the fallback, and says nothing, unless the provider is spelt so.
_PROVIDER = {
    "requires": ["nvidia-variant-provider"],
    "plugin-api": "nvidia_variant_provider.plugin:NvidiaVariantPlugin",
}


def check_variant(content: bytes, label: str, group: Sequence[ArchSpec], may_lose: bool) -> None:
    """Raise unless it names the GPUs of its group. `may_lose` says that some may be given up."""
    document = json.loads(content)
    _check_provider(document)
    listed = _look_up(document, "variants", label, "nvidia", "sm_arch")
    if not listed or document["variants"] != {label: {"nvidia": {"sm_arch": listed}}}:
        raise VerificationError(f"it does not describe the variant {label}")
    allowed = {f"{gpu.number}_real" for spec in group for gpu in spec.gpus}
    chips = {spec.gpu.number: CAPABILITIES.get(spec.gpu.number) for spec in group if spec.real}
    # A label means the same on every platform, so it need not name a Jetson.
    needed = {f"{n}_real" for n, chip in chips.items() if chip and not chip.is_integrated}
    if not allowed.issuperset(listed) or not (may_lose or needed.issubset(listed)):
        raise VerificationError(f"it names {', '.join(map(str, listed))}, and not its own GPUs")


def check_index(indexes: Sequence[StagedFile], wheels: Sequence[StagedFile]) -> None:
    """Variants need one index beside them. It lists them, and the variants that it did."""
    variants = [file for file in wheels if FileName.parse(file.path.name).label]
    if not variants:
        raise VerificationError("it holds no variant")
    project, version, *_ = FileName.parse(variants[0].path.name)
    path = variants[0].path.with_name(f"{project}-{version}-variants.json")
    if [index.path for index in indexes] != [path] or len(wheels) != len(variants) + 1:
        raise VerificationError(f"the variants need {path.name} and one fallback beside them")
    earlier = json.loads(path.read_bytes()) if path.exists() else {}
    expected = earlier.get("variants", {})
    for wheel in map(Zip, (file.data for file in variants)):
        for name in wheel.members:
            if name.endswith(f".dist-info/{VARIANT_FILE}") and name.count("/") == 1:
                for label, properties in json.loads(wheel.read(name))["variants"].items():
                    if expected.setdefault(label, properties) != properties:
                        raise VerificationError(f"{label} means other GPUs", member=path.name)
    with in_member(path.name):
        document = json.loads(indexes[0].data.read())
        _check_provider(document, _look_up(earlier, "providers", "nvidia"))
        is_whole = earlier.get("providers", {}).keys() <= document["providers"].keys()
        if document.get("variants") != expected or not is_whole:
            raise VerificationError("it disagrees with the wheels, or with what it said before")


def _check_provider(document: Any, earlier: Any = None) -> None:
    if (
        not _look_up(document, "$schema")
        or "nvidia" not in (_look_up(document, "default-priorities", "namespace") or ())
        or _look_up(document, "providers", "nvidia") != (earlier or _PROVIDER)
    ):
        raise VerificationError("an installer would not ask NVIDIA's provider about it")


def _look_up(node: Any, *keys: str) -> Any:
    for key in keys:
        node = node.get(key) if isinstance(node, dict) else None
    return node
