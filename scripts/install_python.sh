#!/usr/bin/env bash
# Makes .venv, or the folder $VENV_FOLDER, and installs into it the groups named, which
# scripts/requirements.py knows.
set -euo pipefail
cd "$(dirname "$0")/.."
venv=${VENV_FOLDER:-.venv}

[[ -x $venv/bin/pip ]] || "${PYTHON:-python3}" -m venv "$venv"

for group in "$@"; do
  wanted=$($venv/bin/python scripts/requirements.py "$group")
  record=$venv/installed-$group.txt
  [[ -f $record && $(<"$record") == "$wanted" ]] && continue
  echo "Installing into $venv: ${wanted//$'\n'/ }" >&2
  mapfile -t requirements <<<"$wanted"
  # Byte-compiling all of PyTorch takes longer than importing the part that is used.
  flock $venv/install.lock $venv/bin/pip install --quiet --no-compile "${requirements[@]}"
  echo "$wanted" >"$record"
done
