"""Usage: repair_wheel.py WHEEL FOLDER

Writes a self-contained copy of a wheel into a folder, with the libraries that it links and their
licences.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from wheel_licences import write_licences

LAUNCHER = Path(__file__).with_name("wheel_launcher.py")


def run(module: str, *arguments: str | Path) -> None:
    # auditwheel looks for patchelf on PATH.
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    command = [sys.executable, "-m", module, *arguments]
    done = subprocess.run(command, env=os.environ | {"PATH": path}, capture_output=True, text=True)
    if done.returncode != 0:
        sys.exit(f"{module} failed:\n{done.stdout}{done.stderr}")


def unpack(wheel: Path, folder: Path) -> Path:
    run("wheel", "unpack", "--dest", folder, wheel)
    (tree,) = folder.iterdir()
    return tree


def repair(wheel: Path, folder: Path) -> None:
    with tempfile.TemporaryDirectory(prefix="pulse-wheel-") as name:
        work = Path(name)
        run("auditwheel", "repair", "--zip-compression-level=0", "--wheel-dir", work, wheel)
        (repaired,) = work.glob("*.whl")
        tree = unpack(repaired, work / "repaired")
        write_licences(unpack(wheel, work / "plain"), tree)
        (launcher,) = tree.glob("*.data/scripts/pulse")
        launcher.write_text(f"#!python\n{LAUNCHER.read_text()}")
        folder.mkdir(parents=True, exist_ok=True)
        run("wheel", "pack", "--dest-dir", folder, tree)
    made = folder / repaired.name
    print(f"Made {made}, {made.stat().st_size / 1e6:.1f} MB.")


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    repair(Path(sys.argv[1]), Path(sys.argv[2]))
