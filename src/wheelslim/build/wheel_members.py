"""Zip entries for new content, and the wheel that they make."""

from __future__ import annotations

import zipfile
from collections.abc import Mapping
from dataclasses import replace

from wheelslim.build.model import Content
from wheelslim.support.spans import Piece, Span, total_size
from wheelslim.wheel import pypi
from wheelslim.wheel.archive import Member
from wheelslim.wheel.compress import padded
from wheelslim.wheel.zip_writer import DateTime, zip_pieces


def with_content(member: Member, content: Content, deflated: Span) -> Member:
    """The entry with other bytes, stored if deflating does not shrink them."""
    stored = len(content.data) <= len(deflated)
    return replace(
        member,
        method=zipfile.ZIP_STORED if stored else zipfile.ZIP_DEFLATED,
        crc=content.crc,
        size=len(content.data),
        data=content.data if stored else deflated,
    )


def zipped(members: Mapping[str, Member], date_time: DateTime | None = None) -> tuple[Piece, ...]:
    """The zip file that holds these entries, dated as they are unless `date_time` is given."""
    return tuple(zip_pieces(list(members.values()), date_time))


def padded_against_bomb_rule(members: Mapping[str, Member]) -> dict[str, Member]:
    """Zeros that could not be cut out may deflate too well for PyPI, so pad one member."""
    unpacked = sum(member.size for member in members.values())
    if not (shortfall := pypi.bomb_shortfall(total_size(zipped(members)), unpacked)):
        return dict(members)
    deflated = (name for name in members if members[name].method == zipfile.ZIP_DEFLATED)
    name = max(deflated, key=lambda name: members[name].size)
    return {
        **members,
        name: replace(members[name], data=padded(members[name].data, shortfall)),
    }
