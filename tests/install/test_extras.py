"""What each extra asks for. Whether an index can supply it is a resolver's question, and not asked here."""

import tomllib

import pytest
from packaging.requirements import Requirement

from tests.support import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
LINUX = {"sys_platform": "linux", "platform_system": "Linux"}
MACOS = {"sys_platform": "darwin", "platform_system": "Darwin"}


def requirements(extra, system):
    found = {}
    for requirement in map(Requirement, PROJECT["optional-dependencies"][extra]):
        if requirement.marker and not requirement.marker.evaluate(system):
            continue
        if requirement.name == PROJECT["name"]:
            for included in requirement.extras:
                found |= requirements(included, system)
        else:
            found[requirement.name] = requirement
    return found


def from_nvidia(names):
    return {name for name in names if name.startswith(("cuda-", "cupy", "nvidia-"))}


@pytest.mark.parametrize("extra", ["emulator", "dev"])
def test_macos_is_asked_for_nothing_of_nvidias(extra):
    on_linux = requirements(extra, LINUX).keys()
    assert from_nvidia(on_linux)
    assert requirements(extra, MACOS).keys() == on_linux - from_nvidia(on_linux)


@pytest.mark.parametrize(
    ("extra", "majors"), [("cuda12", [12]), ("cuda13", [13]), ("emulator", [12, 13, 14]), ("dev", [12, 13, 14])]
)
def test_only_the_gpu_extras_choose_a_cuda_version(extra, majors):
    bindings = requirements(extra, LINUX)["cuda-bindings"]
    assert bindings.extras == {"all"}  # which is what brings NVRTC
    assert [int(version[:2]) for version in bindings.specifier.filter(["12.9.4", "13.0.3", "14.0.0"])] == majors


@pytest.mark.parametrize("extra", ["emulator", "dev"])
def test_nothing_hides_a_gpu_extras_libraries(extra):
    """Of two NVRTCs or two sets of headers, CUDA 13's are found first. Its wheels have no suffix."""
    wheels = [name for name in requirements(extra, LINUX) if name.startswith("nvidia-")]
    assert [name for name in wheels if "nvrtc" in name or not name.endswith("-cu12")] == []


def test_numpy_is_new_enough_for_cupys_bfloat16():
    (numpy,) = (found for found in map(Requirement, PROJECT["dependencies"]) if found.name == "numpy")
    assert list(numpy.specifier.filter(["2.0.2", "2.1.1", "2.1.2"])) == ["2.1.2"]
