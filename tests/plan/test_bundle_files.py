"""Files of code that are HIP bundles."""

from pathlib import Path

import pytest
from support.environments import assert_record_true, install, snapshot
from support.synthetic import bundle_of
from support.wheels import fixture, make_wheel, members

import wheelslim
from wheelslim.formats.bare_code import CodeObject
from wheelslim.gpus.table import AMD
from wheelslim.gpus.targets import Target
from wheelslim.inventory import unmanaged
from wheelslim.plan import removals

pytestmark = pytest.mark.usefixtures("shared_lief")

FORMS = [{}, {"version": 1, "method": 0}, {"version": 2}, {"version": 3}]
OLD = bundle_of("gfx906")
DOUBTFUL = {
    "unknown target": bundle_of("gfx906", "amdgcnspirv"),
    "unknown target, compressed": bundle_of("gfx906", "gfx99-generic", version=2),
    "other bytes behind": OLD + b"more",
    "cut short": OLD[:-9],
    "wrong hash": bundle_of("gfx906", version=2)[:16]
    + bytes(8)
    + bundle_of("gfx906", version=2)[24:],
    "host code": bundle_of("gfx906", "gfx908").replace(
        b"hipv4-amdgcn-amd-amdhsa--gfx908", b"host-".ljust(31, b"x")
    ),
}


def files_of(**form):
    return {
        "old.co": bundle_of("gfx906", "gfx908", **form),
        "both.hsaco": bundle_of("gfx906", "gfx942", **form),
        "new.co": bundle_of("gfx942", **form),
        "joined.co": bundle_of("gfx908", **form) + bytes(7) + bundle_of("gfx942", **form),
    }


@pytest.mark.parametrize("form", FORMS, ids=str)
def test_entries_are_counted_under_their_targets(form):
    report = wheelslim.show(make_wheel(Path(), files_of(**form)))
    found = sorted((code.member, code.target) for code in report.unmanaged)
    assert [target for member, target in found if member == "old.co"] == ["gfx906", "gfx908"]
    assert len(found) == 7


@pytest.mark.parametrize("form", FORMS, ids=str)
@pytest.mark.parametrize(
    ("options", "removed"),
    [
        ({}, ()),
        ({"arch": "MI300X"}, ("old.co",)),
        ({"arch": "gfx906"}, ("joined.co", "new.co")),
        ({"drop_arch": "gfx942", "allow_gpu_loss": True}, ("new.co",)),
        ({"drop_arch": "gfx942"}, ()),
    ],
    ids=str,
)
def test_a_bundle_goes_only_if_no_kept_gpu_could_run_any_entry(slim, form, options, removed):
    files = files_of(**form)
    result = slim(files, **options)
    assert result.report.removed == removed
    assert all(result.after[name] == files[name] for name in files.keys() - set(removed))
    record = install(Path("site"), files)
    wheelslim.repair("site", in_place=True, **options)
    assert files.keys() - snapshot(Path("site")).keys() == set(removed)
    assert_record_true(record)


def test_each_variant_has_its_own_bundles():
    wheel = make_wheel(Path(), {**files_of(version=3), "hip.so": fixture("hip.so")})
    (variant,) = wheelslim.split(wheel, naming="local", variants={"mi300": "gfx942"}).variants
    assert files_of().keys() - members(variant.report.output).keys() == {"old.co"}


@pytest.mark.parametrize("kind", DOUBTFUL)
def test_in_doubt_a_bundle_stays_whatever_the_writer_reads(slim, monkeypatch, kind):
    files = {"odd.co": DOUBTFUL[kind], "old.co": OLD, "hip.so": fixture("hip.so")}
    assert slim(files, arch="MI300X").report.removed == ("old.co",)
    misread = CodeObject(AMD, Target(AMD, 0x906), 1)
    monkeypatch.setattr(unmanaged, "_bundle_entries", lambda file: [misread])
    with pytest.raises(wheelslim.VerificationError, match="not GPU code for a known architecture"):
        slim(files, arch="MI300X")


@pytest.mark.parametrize("name", ["both.hsaco", "joined.co"])
@pytest.mark.parametrize("form", FORMS, ids=str)
def test_the_verifier_weighs_every_entry(slim, monkeypatch, form, name):
    monkeypatch.setattr(removals, "_is_wanted", lambda target, options: False)
    with pytest.raises(wheelslim.VerificationError, match="could run its gfx942 code"):
        slim({name: files_of(**form)[name], "hip.so": fixture("hip.so")}, arch="MI300X")
