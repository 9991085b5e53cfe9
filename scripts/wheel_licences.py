"""Collects the licences of the code that a repaired wheel holds, from Debian's packages."""

import re
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

# Their headers are compiled in, so no bundled file leads to them.
HEADER_PACKAGES = ["libcli11-dev", "libhwy-dev", "nlohmann-json3-dev"]
COMMON_LICENCES = Path("/usr/share/common-licenses")
PREFACE = """\
This wheel holds code from the projects below. The file named after each has its licence.

The libraries in pulse_rl.libs are Debian's builds, changed only in their names and search paths.
They are linked dynamically, so you may replace them. `apt-get source NAME=VERSION` on Debian gives
the source of each.

"""


def output_of(*command: str | Path) -> str:
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def linked_libraries(tree: Path) -> list[Path]:
    binaries = [*tree.glob("pulse_rl/*.so"), *tree.glob("*.data/scripts/pulse")]
    return [Path(path).resolve() for path in re.findall(r"=> (/\S+)", output_of("ldd", *binaries))]


def packages_of(libraries: list[Path]) -> set[str]:
    # dpkg knows some files under /lib, and some under /usr/lib.
    patterns = [f"*/{library.parent.name}/{library.name}" for library in libraries]
    try:
        owners = output_of("dpkg-query", "--search", *patterns)
    except FileNotFoundError:
        sys.exit("the licences of the bundled libraries come from dpkg, so this needs Debian")
    except subprocess.CalledProcessError as error:
        sys.exit(f"a bundled library is not Debian's, so its licence is unknown:\n{error.stderr}")
    return {line.partition(":")[0] for line in owners.splitlines()}


def bundled_packages(plain: Path, repaired: Path) -> set[str]:
    originals = {library.name: library for library in linked_libraries(plain)}
    # auditwheel adds a hash to each name.
    names = [re.sub(r"-[0-9a-f]{8}\.", ".", path.name) for path in repaired.glob("*.libs/*")]
    return packages_of([originals[name] for name in names])


def copy_debian_licence(package: str, folder: Path) -> str:
    """Returns the package's line in the list."""
    source = output_of("dpkg-query", "--show", "-f", "${source:Package}=${source:Version}", package)
    text = Path("/usr/share/doc", package, "copyright").read_bytes()
    (folder / f"{package}.txt").write_bytes(text)
    return f"{package}: {source}\n"


def copy_nanobind_licences(folder: Path) -> str:
    nanobind = metadata.distribution("nanobind")
    (licence,) = (file for file in nanobind.files or [] if file.name == "LICENSE")
    (folder / "nanobind.txt").write_text(licence.read_text())
    header = Path(str(nanobind.locate_file("nanobind/ext/robin_map/include/tsl/robin_map.h")))
    (folder / "robin-map.txt").write_text(header.read_text().partition("#ifndef")[0])
    return f"nanobind: {nanobind.version}\nrobin-map: as in nanobind\n"


def write_licences(plain: Path, repaired: Path) -> None:
    """Takes the unpacked wheel before auditwheel and after it, and writes into the second."""
    (info,) = repaired.glob("*.dist-info")
    folder = info / "licenses" / "third-party"
    # Debian's files refer to these for the long texts.
    shutil.copytree(COMMON_LICENCES, folder / COMMON_LICENCES.name)
    packages = sorted(bundled_packages(plain, repaired).union(HEADER_PACKAGES))
    lines = [copy_debian_licence(package, folder) for package in packages]
    (folder / "README.txt").write_text(PREFACE + "".join(lines) + copy_nanobind_licences(folder))
