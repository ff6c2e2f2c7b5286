"""The ways to install a host of --naming extras, and what each of them promises."""

from __future__ import annotations

from packaging.utils import canonicalize_name

from wheelslim.errors import VerificationError
from wheelslim.options.model import Options
from wheelslim.verify.claims import Served, check_given_up, check_groups, listed_group
from wheelslim.verify.request import Claims


def settle_extras(claims: Claims, options: Options, served: Served | None) -> dict[str, Claims]:
    """What each extra has to keep. `served` is None for a wheel that no device code has left."""
    split, slimming = options.split, options.slimming
    asked = {str(canonicalize_name(label)): arch for label, arch in split.variants}
    cpu = canonicalize_name(split.cpu_extra)
    if cpu not in claims.extras:
        raise VerificationError(f"it lacks the extra {cpu}")
    if not served:
        return dict.fromkeys(claims.extras, Claims())
    groups = {
        extra: listed_group(asked[extra], claimed.group, may_lack_any=True)
        if extra in asked
        else claimed.group or ()
        for extra, claimed in claims.extras.items()
        if extra != cpu
    }
    check_groups(groups, asked, slimming.defaults.arch, served)
    settled = {}
    for extra, claimed in claims.extras.items():
        # An extra for no GPU, or for none that this wheel serves, keeps no code.
        if group := groups.get(extra, ()):
            check_given_up(claimed, slimming, may_search=False)
        settled[extra] = Claims(group, claimed.given_up)
    return settled
