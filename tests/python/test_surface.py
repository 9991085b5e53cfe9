"""Nothing public is ever removed or changed, and nothing becomes public by accident."""

import pickle

import pytest

import pulse_rl
import surface
from pulse_rl.__main__ import main


@pytest.mark.parametrize("part", surface.PARTS)
def test_the_public_surface_is_as_listed(part):
    promised, found = surface.promised(part), surface.found(part)
    gone, new = ("\n  ".join(sorted(lines)) for lines in (promised - found, found - promised))
    assert not gone, (
        f"users rely on these, so keep them, and add what is new beside them:\n  {gone}"
    )
    assert not new, (
        f"these would be public for good:\n  {new}\nMake them private, or list them in "
        f"{surface.listing(part)} with `PYTHONPATH=python:tests:tests/python python -m surface`"
    )


def test_the_package_shows_only_what_it_exports():
    shown = {name for name in dir(pulse_rl) if not name.startswith("_")}
    assert shown - {"integrations"} == set(pulse_rl.__all__)


def test_a_pickle_names_no_private_module():
    for value in (pulse_rl.Retention(anchors=3), pulse_rl.CorruptError("damaged")):
        assert b"pulse_rl._" not in pickle.dumps(value)
        assert repr(pickle.loads(pickle.dumps(value))) == repr(value)


def test_a_shortened_flag_is_wrong_usage(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["report", "--tit", "Run"])
    assert "unrecognized arguments: --tit" in capsys.readouterr().err
