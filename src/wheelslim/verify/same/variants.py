"""Check the JSON files that --naming variant writes, which let an installer pick a wheel by GPU.

Each variant wheel has a variant.json, and an index file beside the wheels lists all the variants.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from typing import Any

from wheelslim.errors import VerificationError, in_member
from wheelslim.gpus.archlist import ArchSpec
from wheelslim.gpus.table import CAPABILITIES
from wheelslim.submission import StagedFile
from wheelslim.verify.read.zips import Zip
from wheelslim.verify.same.naming import FileName

VARIANT_FILE = "variant.json"
# Unless the provider is written exactly like this, uv silently installs the fallback wheel.
_PROVIDER = {
    "requires": ["nvidia-variant-provider"],
    "plugin-api": "nvidia_variant_provider.plugin:NvidiaVariantPlugin",
}


def check_variant(
    content: bytes, label: str, group: Sequence[ArchSpec], allow_gpu_loss: bool
) -> None:
    """Check that a variant.json declares only the variant `label`, with the GPUs of `group`.

    With `allow_gpu_loss`, the file may leave out some of those GPUs.
    """
    document = json.loads(content)
    _check_provider(document)
    listed = _look_up(document, "variants", label, "nvidia", "sm_arch")
    if not listed or document["variants"] != {label: {"nvidia": {"sm_arch": listed}}}:
        raise VerificationError(f"{VARIANT_FILE} should describe the variant {label} and no other")
    allowed = set()
    needed = set()
    for spec in group:
        allowed |= {f"{gpu.number}_real" for gpu in spec.gpus}
        chip = CAPABILITIES.get(spec.gpu.number)
        # A label means the same on every platform, so it need not list a Jetson.
        if spec.real and chip and not chip.is_integrated and not allow_gpu_loss:
            needed.add(f"{spec.gpu.number}_real")
    if not allowed.issuperset(listed) or not needed.issubset(listed):
        names = ", ".join(str(name) for name in listed)
        raise VerificationError(
            f"{VARIANT_FILE} lists the wrong GPUs for the variant {label} "
            f"(a GPU is missing or does not belong); the file's whole list is {names}"
        )


def check_index(indexes: Sequence[StagedFile], wheels: Sequence[StagedFile]) -> None:
    """Check that the variant wheels come with one fallback wheel and one index of variants.

    If the output folder already has an index, the new index must keep the old index's entries.
    """
    variants = [file for file in wheels if FileName.parse(file.path.name).label]
    if not variants:
        raise VerificationError("--naming variant was given, but no wheel has a variant label")
    name = FileName.parse(variants[0].path.name)
    path = variants[0].path.with_name(f"{name.project}-{name.version}-variants.json")
    if [index.path for index in indexes] != [path] or len(wheels) != len(variants) + 1:
        raise VerificationError(
            f"the variant wheels should come with the index {path.name} and one fallback wheel"
        )
    earlier = json.loads(path.read_bytes()) if path.exists() else {}
    expected = earlier.get("variants", {})
    for file in variants:
        for label, properties in _variants_in(Zip(file.data)):
            if expected.setdefault(label, properties) != properties:
                message = f"this index already lists the variant {label}, but with different GPUs"
                raise VerificationError(message, member=path.name)
    with in_member(path.name):
        document = json.loads(indexes[0].data.read())
        _check_provider(document, _look_up(earlier, "providers", "nvidia"))
        keeps_providers = earlier.get("providers", {}).keys() <= document["providers"].keys()
        if document.get("variants") != expected or not keeps_providers:
            raise VerificationError(
                "this index of variants disagrees with the wheels, "
                "or lacks an entry of the index that it replaces"
            )


def _variants_in(wheel: Zip) -> Iterator[tuple[str, Any]]:
    """Yield the label and the properties of each variant in a wheel's variant.json."""
    for name in wheel.members:
        if name.endswith(f".dist-info/{VARIANT_FILE}") and name.count("/") == 1:
            yield from json.loads(wheel.read(name))["variants"].items()


def _check_provider(document: Any, earlier_provider: Any = None) -> None:
    """Check that a variants document tells installers to ask NVIDIA's plugin about the GPU."""
    namespaces = _look_up(document, "default-priorities", "namespace") or ()
    if (
        not _look_up(document, "$schema")
        or "nvidia" not in namespaces
        or _look_up(document, "providers", "nvidia") != (earlier_provider or _PROVIDER)
    ):
        raise VerificationError(
            "this file does not declare NVIDIA's variant provider correctly, "
            "so installers would ignore the variants"
        )


def _look_up(node: Any, *keys: str) -> Any:
    """Return the value under these nested keys of a JSON document, or None if there is none."""
    for key in keys:
        node = node.get(key) if isinstance(node, dict) else None
    return node
