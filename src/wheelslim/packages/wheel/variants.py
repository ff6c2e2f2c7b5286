"""Write the metadata of wheel variants (PEP 825). uv reads it to pick the wheel for a GPU."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from wheelslim.errors import InputError
from wheelslim.packages.wheel.archive import Archive
from wheelslim.packages.wheel.identity import Identity
from wheelslim.packages.wheel.names import without_variant_label

_HEADER: dict[str, Any] = {
    "$schema": "https://variants-schema.wheelnext.dev/peps/850/v0.2.0.json",
    "default-priorities": {"namespace": ["nvidia"]},
    "providers": {
        "nvidia": {
            "requires": ["nvidia-variant-provider"],
            "plugin-api": "nvidia_variant_provider.plugin:NvidiaVariantPlugin",
        }
    },
}


def _properties(capabilities: Sequence[int]) -> dict[str, Any]:
    return {"nvidia": {"sm_arch": sorted({f"{number}_real" for number in capabilities})}}


def _dump(document: Mapping[str, Any]) -> bytes:
    return json.dumps(document, indent=2, sort_keys=True).encode() + b"\n"


def as_variant(archive: Archive, label: str, capabilities: Sequence[int]) -> Identity:
    """Return the file name and variant.json that make a wheel the variant `label`.

    `capabilities` are the compute capabilities, such as 90, of the GPUs that the variant is for.
    """
    if without_variant_label(archive.path.name) != archive.path.name:
        raise InputError(
            "the wheel is a variant already, so it cannot be split into variants",
            hint="Split the original wheel from which this variant was made.",
        )
    document = _HEADER | {"variants": {label: _properties(capabilities)}}
    return Identity(
        f"{archive.path.name.removesuffix('.whl')}-{label}.whl",
        contents={f"{archive.dist_info}/variant.json": _dump(document)},
    )


def index_name(file_name: str) -> str:
    """Return the name of the file that lists a release's variants: NAME-VERSION-variants.json."""
    return "-".join([*file_name.split("-")[:2], "variants.json"])


def merged_index(existing: Path, variants: Mapping[str, Sequence[int]]) -> bytes:
    """Return the content of a variants.json index that lists `variants`.

    `variants` maps each label to its compute capabilities. `existing` is the path of an earlier
    index. If that file exists, its variants are included too.
    """
    try:
        document = json.loads(existing.read_bytes()) if existing.exists() else {"variants": {}}
        for label, capabilities in variants.items():
            properties = _properties(capabilities)
            if document["variants"].setdefault(label, properties) != properties:
                raise InputError(
                    f"{existing} already gives the label {label} to other GPUs",
                    hint="Choose another label, or delete that file and the wheels that it lists.",
                )
        merged = _HEADER | document
        merged["providers"] = _HEADER["providers"] | merged["providers"]
        namespaces = merged["default-priorities"]["namespace"]
        if "nvidia" not in namespaces:
            namespaces.append("nvidia")
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{existing} is not a variants index ({error!r})") from error
    return _dump(merged)
