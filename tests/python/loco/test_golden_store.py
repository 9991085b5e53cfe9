"""A run that two sites left in a store. Run this module to write one in a new format."""

import json
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

import torch

import pulse_rl
from golden.loco_round import Replica

from .sites import make_keys, on_threads

GOLDEN = Path(__file__).parents[2] / "golden/loco-store"


def new_site(number, store, key, trust, **options):
    site = Replica(number, "dense")
    site.loco = pulse_rl.LoCo(
        site.model, site._optimizer, sync_every=2, store=store, key=key, trust=trust, **options
    )
    return site


def shared(site):
    return {part: site.digests()[part] for part in ("theta", "momentum")}


def write_golden():
    """Site 0 stops with a message on its way. Site 1 then ends that round, and flushes."""
    with tempfile.TemporaryDirectory() as private:
        keys = make_keys(Path(private), 2)
        (GOLDEN / "keys").mkdir(parents=True)
        for key in keys:
            shutil.copy(f"{key}.pub", GOLDEN / "keys")
        shutil.copy(keys[0], GOLDEN)
        place = GOLDEN / "store"
        sites = [new_site(n, place, keys[n], GOLDEN / "keys", quorum=2) for n in range(2)]
        on_threads(2, lambda number: sites[number].run(range(6)))
        stopped = new_site(0, place, keys[0], GOLDEN / "keys", quorum=2, overlap=1)
        stopped.run(range(6, 8))
        state = {"model": stopped.model.state_dict(), "loco": stopped.loco.state_dict()}
        torch.save(state, GOLDEN / "site-0.pt")
        last = new_site(1, place, keys[1], GOLDEN / "keys", deadline=0.5)
        with last.loco:
            last._optimizer.step()
        (GOLDEN / "shared.json").write_text(json.dumps(shared(last)) + "\n")


def test_sites_reach_the_stored_runs_last_weights(tmp_path):
    copy = shutil.copytree(GOLDEN, tmp_path / "copy")
    expected = json.loads((copy / "shared.json").read_text())
    for start in ("the first weights", "other weights", "a state"):
        site = new_site(0, copy / "store", copy / "site-0.key", copy / "keys", timeout=1)
        if start == "other weights":
            site.model["wide"].detach().zero_()
        if start == "a state":
            state = torch.load(copy / "site-0.pt")
            assert state["loco"]["site"]["parts"]
            site.model.load_state_dict(state["model"])
            site.loco.load_state_dict(state["loco"])
        with suppress(InterruptedError), site.loco:
            raise InterruptedError
        assert shared(site) == expected, start


if __name__ == "__main__":
    write_golden()
