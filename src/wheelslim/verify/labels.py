"""Tell from a wheel's file name and the options which GPUs it is for, and how large it may be."""

from __future__ import annotations

from functools import cached_property

from packaging.metadata import parse_email

from wheelslim.errors import VerificationError
from wheelslim.options.model import Options
from wheelslim.verify.claims import Group, Served, check_groups, listed_group
from wheelslim.verify.read.zips import Zip
from wheelslim.verify.request import Claims
from wheelslim.verify.same.naming import FileName, expected_naming, label_of


class Labels:
    """The names of the wheels that are made from one input, which is called `name`."""

    def __init__(self, name: str, wheel: Zip, options: Options, is_split: bool) -> None:
        self._name, self._input, self._slimming = name, wheel, options.slimming
        self._naming, self._asked = options.split.naming, dict(options.split.variants)
        self._is_release = is_split and options.split.takes_a_release
        self.are_given = is_split and not self._is_release
        self._groups: dict[str, Group] = {}

    @cached_property
    def project(self) -> str:
        """As the input's METADATA states it. A new name mends a file name that disagrees."""
        dist_info = expected_naming(self._input, self._name, self._name).dist_info
        fields = parse_email(self._input.read(f"{dist_info}/METADATA"))[0]
        return fields.get("name", FileName.parse(self._name).project).strip()

    def settle(self, name: str, size: int, claims: Claims) -> Claims:
        """The claims that count for the wheel with this file name and size."""
        label, group, has_limit, asked = None, None, True, self._asked
        if self.are_given:
            label = label_of(self._name, self.project, name, self._naming, asked)
            has_limit = label is not None  # the fallback has to serve every GPU
        elif name != self._name:
            raise VerificationError(f"{name} is not the name that it had")
        if label:
            group = listed_group(asked[label], claims.group, False) if asked else claims.group
            if not group:
                raise VerificationError(f"the group {label} is for no GPU")
            self._groups[label] = group
        if has_limit and size > (self._slimming.max_size or size):
            raise VerificationError("it is over the size limit")
        return claims._replace(group=group)

    def check_complete(self, served: Served) -> None:
        """Raise unless the wheels so far are all that the split has to give."""
        check_groups(self._groups, self._asked, self._slimming.defaults.arch, served)
