import pytest

from wheelslim.formats.kernels import demangle, template_of


@pytest.mark.parametrize(
    ("library", "namespace"),
    [
        ("cub", "CUB_300001_SM_800"),
        ("cub", "CUB_300001_SM_800_900"),
        ("cub", "CUB_200500_800_900_NS"),
        ("cub", "_V_300200_SM_800"),
        ("thrust", "THRUST_300001_SM_800_900_NS"),
    ],
)
def test_a_template_is_the_same_for_every_list_of_targets(library, namespace):
    mangled = f"_ZN{len(library)}{library}{len(namespace)}{namespace}6detail4sortIvEEvv"
    assert demangle(mangled) == f"void {library}::{namespace}::detail::sort<void>()"
    assert template_of(mangled) == f"{library}::detail::sort"


@pytest.mark.parametrize("name", ["plain", "_Z", "_Z99short", "_Z3f\0o", "_Z\ufffd"])
def test_a_name_that_is_not_understood_stays(name):
    assert demangle(name) == name
