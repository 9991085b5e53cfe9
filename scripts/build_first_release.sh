#!/usr/bin/env bash
# Builds the program of the first release into build/first-release, for tests/first_release.
set -euo pipefail
commit=bcadf63
root=$(cd "$(dirname "$0")/.." && pwd)
folder=$root/build/first-release
[[ -x $folder/bin/pulse ]] && exit

rm -rf "$folder"
mkdir -p "$folder/source"
git -C "$root" archive "$commit" | tar -x -C "$folder/source"
# The tests use tiny models, so an unoptimised program is fast enough, and it builds sooner.
cmake -S "$folder/source" -B "$folder" -G Ninja --log-level=WARNING -DCMAKE_BUILD_TYPE=None \
  -DPULSE_TESTS=OFF -DPULSE_PYTHON=OFF -DPULSE_UNITY=ON
cmake --build "$folder" --target pulse_cli -j "${JOBS:-2}"
