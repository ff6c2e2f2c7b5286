"""The values of --naming that give each group of GPUs a complete wheel."""

import json
from pathlib import Path

import pytest
from support.releases import release_library, release_wheel
from support.samples import MEMBER, USUAL, fatbin, has_debug_info, kept, sample_wheel
from support.wheels import DEMO_WHEEL, assert_record_valid, fixture, make_wheel, members

import wheelslim

TAG = "py3-none-linux_x86_64"
INDEX = Path("wheelhouse/demo-1.0-variants.json")
METADATA = (
    "Metadata-Version: 2.1\r\nName: {}\r\nVersion: {}\r\nAuthor: Zoë\r\nLicense: one\r\n"
    "        Name: two\r\nRequires-Dist: other>=1.0\r\n\r\nName: demo\nVersion: 1.0\n"
)


def split(wheel, naming="local", **options):
    return wheelslim.split(wheel, naming=naming, **options)


def outputs(report):
    return {variant.label: Path(variant.report.output) for variant in report.variants}


def written():
    return sorted(path.name for path in Path().glob("wheelhouse/*"))


def hopper(wheel, **options):
    return split(wheel, variants={"sm90": "H100"}, **options)


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (USUAL, {"sm75": "sm_75", "sm80": "sm_80", "sm90": "sm_90 compute_90"}),
        ("sm_80 sm_86 sm_90a", {"sm80": "sm_80 sm_86", "sm90": "sm_90a"}),
        ("sm_75 sm_80 compute_90", {"sm75": "sm_75", "sm80": "sm_80 compute_90"}),
        ("compute_70 sm_86 sm_120", {"sm86": "compute_70 sm_86", "sm120": "compute_70 sm_120"}),
    ],
)
def test_default_groups_serve_every_gpu_as_the_input_did(names, expected):
    report = split(sample_wheel(names=names))
    assert {label: kept(path) for label, path in outputs(report).items()} == expected
    served = [each.gpu for each in report.variants[0].report.gpus if each.before.targets]
    assert sorted(gpu for variant in report.variants for gpu in variant.gpus) == sorted(served)
    assert report.left_out == ()
    for variant in report.variants:
        assert all(c.after == c.before for c in variant.report.gpus if c.gpu in variant.gpus)


def test_real_libraries_are_slimmed_and_pass_check():
    report = split(DEMO_WHEEL)
    assert kept(outputs(report)["sm80"], "demo/libdemo.so") == "sm_80 | sm_80"
    assert not has_debug_info(members(outputs(report)["sm80"])["demo/libdemo.so"])
    assert wheelslim.check(outputs(report)["sm90"], require="H100 B200").ok


def test_chosen_groups_and_who_is_left_out():
    report = split(sample_wheel(), variants={"ampere": "80,86,89", "sm90": "H100"})
    assert [variant.gpus for variant in report.variants] == [("8.0", "8.6", "8.9"), ("9.0",)]
    assert {"7.5", "10.0", "future"} <= set(report.left_out)
    assert not {"7.0", "8.6", "9.0"} & set(report.left_out)


@pytest.mark.parametrize(
    ("naming", "old", "name", "version"),
    [
        ("local", "1.0", "demo", "1.0+sm90"),
        ("local", "1.0+cu12", "demo", "1.0+cu12.sm90"),
        ("name", "1.0", "demo-sm90", "1.0"),
    ],
)
def test_a_new_identity_is_stated_alike_everywhere(naming, old, name, version):
    purl = f"pkg:pypi/demo@{old}?file_name=demo-{old}-{TAG}.whl"
    own = {"name": "demo", "version": old, "purl": purl, "bom-ref": purl}
    grafted = {"name": "libgomp", "version": "1.0", "purl": "pkg:deb/debian/libgomp@1.0"}
    sbom = {"metadata": {"component": own}, "components": [own, grafted], "refs": [{"ref": purl}]}
    files = {
        MEMBER: fatbin(),
        "demo/_vendor/demo-1.0.dist-info/METADATA": b"Name: demo\n",
        f"demo-{old}.data/scripts/tool": b"#!python\n",
        f"demo-{old}.dist-info/METADATA": METADATA.format("demo", old).encode(),
        f"demo-{old}.dist-info/sboms/auditwheel.cdx.json": json.dumps(sbom).encode(),
    }
    report = hopper(make_wheel(Path("dist"), files, version=old), naming=naming)
    path, stem = outputs(report)["sm90"], f"{name.replace('-', '_')}-{version}"
    assert written() == [f"{stem}-{TAG}.whl"]
    assert_record_valid(path)
    found = members(path)
    assert {key.partition("/")[0] for key in found} == {"demo", f"{stem}.data", f"{stem}.dist-info"}
    assert found[f"{stem}.dist-info/METADATA"] == METADATA.format(name, version).encode()
    assert found["demo/_vendor/demo-1.0.dist-info/METADATA"] == b"Name: demo\n"
    sbom = json.loads(found[f"{stem}.dist-info/sboms/auditwheel.cdx.json"])
    own = sbom["metadata"]["component"]
    assert f"{own['name']}-{own['version']}" == stem
    assert own["purl"] == own["bom-ref"] == sbom["refs"][0]["ref"]
    assert own["purl"].endswith(path.name)
    assert sbom["components"] == [own, grafted]
    assert {"local": "PyPI refuses", "name": "only one"}[naming] in report.note


@pytest.mark.parametrize(
    ("source", "warns"),
    [
        ("import importlib.metadata as m\nm.version('my_demo')", True),
        ('import pkg_resources\npkg_resources.get_distribution(\n"My-Demo")', True),
        ("from importlib.metadata import version\nversion(__name__)", True),
        ("from importlib.metadata import version\nversion('numpy')", False),
        # This one takes a package, whose name stays.
        ("from importlib.resources import files\nfiles('my_demo')", False),
    ],
)
def test_a_lookup_of_the_old_name_is_warned_of(source, warns):
    files = {MEMBER: fatbin(), "demo/about.py": source.encode()}
    wheel = make_wheel(Path("dist"), files, name="my-demo")
    warnings = hopper(wheel, naming="name").warnings
    assert ["demo/about.py" in text for text in warnings] == [True] * warns
    assert hopper(wheel).warnings == ()


def test_variant_naming_writes_variants_an_index_and_a_fallback():
    report = split(sample_wheel(), naming="variant")
    paths, index = outputs(report), json.loads(INDEX.read_text())
    assert "experimental" in report.note
    fallback = paths.pop(None)
    assert (fallback.name, kept(fallback)) == (f"demo-1.0-{TAG}.whl", USUAL)
    assert "demo-1.0.dist-info/variant.json" not in members(fallback)
    assert paths.keys() == index["variants"].keys() == {"sm75", "sm80", "sm90"}
    for label, path in paths.items():
        assert path.name == f"demo-1.0-{TAG}-{label}.whl"
        own = json.loads(members(path)["demo-1.0.dist-info/variant.json"])
        assert own == index | {"variants": {label: index["variants"][label]}}
        assert wheelslim.check(path).ok


def test_the_index_is_merged_and_a_conflict_refused():
    wheel = sample_wheel()
    hopper(wheel, naming="variant")
    split(wheel, naming="variant", variants={"sm75": "T4"})
    before = INDEX.read_text()
    assert json.loads(before)["variants"] == {
        "sm75": {"nvidia": {"sm_arch": ["75_real"]}},
        "sm90": {"nvidia": {"sm_arch": ["90_real"]}},
    }
    with pytest.raises(wheelslim.InputError, match="already gives the label sm90"):
        split(wheel, naming="variant", variants={"sm90": "A100"})
    assert INDEX.read_text() == before


def test_x86_and_arm_wheels_share_one_index():
    for tag in (TAG, "py3-none-linux_aarch64"):
        assert split(sample_wheel(tag=tag), naming="variant").warnings == ()
    assert len(written()) == 2 * 4 + 1
    assert json.loads(INDEX.read_text())["variants"].keys() == {"sm75", "sm80", "sm90"}


def test_a_gpu_that_uv_would_give_a_variant_it_cannot_run_is_warned_of():
    wheel = sample_wheel(names="sm_120a compute_120")
    report = split(wheel, naming="variant", variants={"sm120": "12.0"})
    (warning,) = report.warnings
    assert warning.startswith("uv gives sm120 to GB10 (12.1)")


@pytest.mark.parametrize("text", ["{", "[]", '{"variants": 1}'])
def test_a_broken_index_is_not_overwritten(text):
    INDEX.parent.mkdir()
    INDEX.write_text(text)
    with pytest.raises(wheelslim.InputError, match="not a variants index"):
        hopper(sample_wheel(), naming="variant")
    assert (written(), INDEX.read_text()) == ([INDEX.name], text)


def test_a_variant_is_not_labelled_twice():
    variant = outputs(hopper(sample_wheel(), naming="variant", wheel_dir="first"))["sm90"]
    with pytest.raises(wheelslim.InputError, match="a variant already"):
        hopper(variant, naming="variant")


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"max_size": 4000}, wheelslim.SizeError),  # only the last one, with PTX too, is over
        ({"variants": {"a": "A100", "b": "V100"}}, wheelslim.RequirementError),
        ({"variants": {"a.b": "A100", "a_b": "H100"}}, wheelslim.InputError),
    ],
)
def test_all_variants_appear_or_none(options, error):
    with pytest.raises(error):
        split(sample_wheel(), **options)
    assert written() == []


def test_the_limit_is_for_each_variant_and_not_the_fallback():
    *variants, fallback = split(sample_wheel(), naming="variant", max_size=7000).variants
    assert max(each.report.size_after for each in variants) <= 7000 < fallback.report.size_after


def test_the_fallback_never_replaces_the_input():
    with pytest.raises(wheelslim.InputError, match="overwrite the input"):
        split(sample_wheel(), naming="variant", wheel_dir="dist")


def test_dry_run_writes_nothing():
    assert len(split(sample_wheel(), naming="variant", dry_run=True).variants) == 4
    assert written() == []


def test_ptx_alone_gives_no_default_groups():
    with pytest.raises(wheelslim.InputError, match="no cubins"):
        split(sample_wheel(names="compute_80"))


def test_amd_wheels_split_by_any_naming_but_variant():
    wheel = make_wheel(Path("dist"), {"demo/hip.so": fixture("hip.so")})
    with pytest.raises(wheelslim.InputError, match="cannot name AMD GPUs"):
        split(wheel, naming="variant")
    assert written() == []
    report = split(wheel)
    assert {"gfx90a", "gfx942", "gfx1100"} <= outputs(report).keys()
    assert report.left_out == ()
    library = members(outputs(report)["gfx942"])["demo/hip.so"]
    assert b"--gfx942" in library and b"--gfx90a" not in library


def test_a_limit_costs_no_gpu_of_a_variant():
    with pytest.raises(wheelslim.SizeError, match="sm90"):
        split(sample_wheel(), naming="variant", max_size=4000, require="A100 H100")


def test_a_variant_over_the_limit_is_not_offered_a_drop_that_would_regroup():
    with pytest.raises(wheelslim.SizeError, match=r"\+sm90") as caught:
        split(sample_wheel(), max_size=4000)
    assert caught.value.remedies == ()
    assert "--variant" in caught.value.hint


def test_a_dry_run_overwrites_nothing_and_so_is_not_refused():
    wheel = sample_wheel()
    before = {path: path.read_bytes() for path in wheel.parent.iterdir()}
    report = split(wheel, naming="variant", wheel_dir=wheel.parent, dry_run=True)
    assert Path(report.variants[-1].report.output).name == wheel.name
    assert {path: path.read_bytes() for path in wheel.parent.iterdir()} == before


@pytest.mark.parametrize("naming", ["local", "name", "variant"])
def test_a_removed_library_brings_no_group(naming):
    files = {"demo/a.so": release_library(), "demo/old.so": release_library("old", ["sm_70"])}
    removed = split(release_wheel(files), naming=naming, remove=["demo/old.so"])
    plain = split(release_wheel(), naming=naming, wheel_dir="plain")
    assert [(v.label, v.gpus) for v in removed.variants] == [
        (v.label, v.gpus) for v in plain.variants
    ]
    assert (removed.left_out, removed.warnings) == (plain.left_out, plain.warnings)


def test_renaming_warns_of_a_requirement_on_the_old_name():
    fields = 'Requires-Dist: Demo[a]; extra == "all"\nRequires-Dist: demo-data>=1\n'
    (warning,) = hopper(release_wheel(fields=fields), naming="name").warnings
    assert 'Demo[a]; extra == "all" still names demo' in warning
    assert not hopper(release_wheel(fields=fields), naming="local").warnings
