"""What survives when a wheel's zip is written anew."""

import stat
import zipfile
import zlib

import pytest
from support.elf import make_library
from support.fatbins import targets
from support.images import sections
from support.synthetic import fatbin_of
from support.wheels import fixture, make_wheel, members

from wheelslim import InputError
from wheelslim.packages.wheel import deflater

FATBIN = {"demo/k.fatbin": fatbin_of("sm_80", "sm_90")}
PROSE = b"".join(b"line %d of %d\n" % (n, n * n % 977) for n in range(20_000))


def rows(path):
    with zipfile.ZipFile(path) as archive:
        return {row.filename: row for row in archive.infolist()}


def rezip(path, method=zipfile.ZIP_DEFLATED, level=None, comment=b""):
    files = members(path)
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in files.items():
            row = zipfile.ZipInfo(name)
            row.comment = comment
            archive.writestr(row, data, method, level)
    return path


def test_modes_links_order_and_dates_survive(slim, tmp_path):
    modes = {"demo/a.so": 0o755, "demo/b.so": stat.S_IFLNK | 0o777, "demo/secret": 0o600}
    files = {"demo/secret": b"x", "demo/b.so": b"a.so", "demo/a.so": fixture("host.so")}
    result = slim(make_wheel(tmp_path, files, modes=modes))
    before, after = (
        [(name, row.external_attr, row.date_time) for name, row in rows(path).items()]
        for path in (result.source, result.output)
    )
    assert result.report.changed
    assert after == before
    assert result.after["demo/b.so"] == b"a.so"


@pytest.mark.parametrize("name", ["a,b.py", 'a"b".py', "a b.py", " a ", "größe/模型.py", "a'b"])
@pytest.mark.parametrize("options", [{}, {"arch": "8.0"}], ids=["passed through", "rewritten"])
def test_awkward_names(slim, name, options):
    result = slim({name: b"x", **FATBIN}, **options)
    assert result.after[name] == b"x"
    assert name.isascii() or rows(result.output)[name].flag_bits & 0x800


def test_the_top_level_dist_info_is_used(slim, tmp_path):
    vendored = {"foo/_vendor/bar-2.0.dist-info/RECORD": b"stale,,\n"}
    wheel = make_wheel(tmp_path, {**vendored, **FATBIN}, name="foo")
    result = slim(wheel.rename(wheel.with_name("Foo" + wheel.name[3:])), arch="8.0")
    assert vendored.items() <= result.after.items()
    assert result.after["foo-1.0.dist-info/RECORD"] != result.before["foo-1.0.dist-info/RECORD"]


def test_a_build_tag_and_several_platforms_stay(slim, tmp_path):
    wheel = make_wheel(tmp_path, FATBIN, tag="py3-none-manylinux2014_x86_64.manylinux_2_17_x86_64")
    wheel = wheel.rename(wheel.with_name(wheel.name.replace("-py3", "-7b-py3")))
    result = slim(wheel, arch="8.0")
    assert result.output.name == wheel.name
    assert result.after["demo-1.0.dist-info/WHEEL"] == result.before["demo-1.0.dist-info/WHEEL"]


@pytest.mark.parametrize(
    ("epoch", "date"),
    [
        ("1700000000", (2023, 11, 14, 22, 13, 20)),
        ("0", (1980, 1, 1, 0, 0, 0)),
        ("-5", (1980, 1, 1, 0, 0, 0)),
        ("99999999999", (2107, 12, 31, 23, 59, 58)),
    ],
)
def test_source_date_epoch(slim, monkeypatch, epoch, date):
    monkeypatch.setenv("SOURCE_DATE_EPOCH", epoch)
    assert {row.date_time for row in rows(slim(FATBIN, arch="8.0").output).values()} == {date}


def test_a_source_date_that_is_no_number(slim, monkeypatch):
    monkeypatch.setenv("SOURCE_DATE_EPOCH", "today")
    with pytest.raises(InputError, match="SOURCE_DATE_EPOCH"):
        slim(FATBIN)


def test_unchanged_members_are_compressed_again_only_at_max_effort(slim, tmp_path):
    wheel = rezip(make_wheel(tmp_path, {"a.txt": PROSE, **FATBIN}), level=1)
    size = rows(wheel)["a.txt"].compress_size
    assert rows(slim(wheel, arch="8.0").output)["a.txt"].compress_size == size
    assert rows(slim(wheel, effort="max").output)["a.txt"].compress_size < size


@pytest.mark.parametrize("effort", ["fast", "default", "max"])
def test_a_well_compressed_wheel_never_grows(slim, effort):
    library = make_library([fatbin_of("sm_80")], debug_size=1)
    best = slim({"a.so": library, "a.txt": PROSE}, effort="max", strip="none")
    assert slim(best.output, effort=effort).report.size_after <= best.report.size_after


@pytest.mark.parametrize("method", [zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_methods_that_pypi_refuses_are_converted(slim, tmp_path, method):
    result = slim(rezip(make_wheel(tmp_path, {"a.txt": PROSE, "empty": b""}), method))
    assert result.after == result.before
    assert {row.compress_type for row in rows(result.output).values()} <= {0, 8}


def test_comments_that_pypi_refuses_are_dropped(slim, tmp_path):
    result = slim(rezip(make_wheel(tmp_path, FATBIN), comment=b"hello"))
    assert {row.comment for row in rows(result.output).values()} == {b""}


def test_a_member_deflated_in_pieces_is_one_stream(slim, monkeypatch):
    monkeypatch.setattr(deflater, "CHUNK_SIZE", 40_000)
    files = {"a.so": fixture("debug.so")}
    one, many = slim(files, jobs=1), slim(files, jobs=4)
    assert one.output.read_bytes() == many.output.read_bytes()
    assert zlib.crc32(one.after["a.so"]) == rows(one.output)["a.so"].CRC


def test_zeroed_space_does_not_make_a_zip_bomb(slim):
    # Nothing may move a fatbin without a wrapper, so the space before it can only be zeroed.
    fatbins = [fatbin_of("sm_90", size=2 * 2**20), fatbin_of("sm_80")]
    library = make_library(fatbins, unwrapped=[1])
    result = slim({"a.so": library, "zeros": bytes(63 * 2**20)}, arch="8.0")
    assert targets(result.after["a.so"]) == [[], ["sm_80"]]
    assert 64 * 2**20 < sum(map(len, result.after.values())) <= 50 * result.report.size_after
    assert result.report.size_after < result.report.size_before
    assert slim(result.output, arch="8.0").output.read_bytes() == result.output.read_bytes()


def test_an_edit_that_zips_worse_is_not_made_but_stripping_still_is(slim):
    # These small LZ4 slices deflate against one another, which zstd frames would not.
    files = {"a.so": fixture("lz4.so")}
    assert slim(files).report.size_after <= slim(files, exclude="*").report.size_after
    stripped = slim(files, strip="all")
    assert stripped.report.size_after < stripped.report.size_before
    assert ".symtab" not in sections(stripped.after["a.so"])
