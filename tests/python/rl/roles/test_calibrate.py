"""`pulse-rl calibrate`."""

import pytest

from pulse_rl.__main__ import main
from pulse_rl._rl.roles.config import load_config
from pulse_rl._rl.roles.uploads import pack
from pulse_rl._rl.tolerances import Tolerances

from ..tiny_policy import save_tiny_policy


@pytest.mark.slow
def test_its_tolerances_pass_that_machine_and_suspend_what_the_defaults_allow(cluster, capsys):
    file, sample = cluster.config({"sampling.rollouts": 64}).file, cluster.folder / "sample.json"
    calibrate = ["calibrate", str(file), "--blocks=8"]
    assert main([*calibrate, "--worker-compute=bf16", f"--save={sample}"]) == 0
    assert main([*calibrate, "--check", str(sample)]) == 0
    table = capsys.readouterr().out
    assert table.startswith("# For workers in bfloat16 on cpu, and validators in float32 on cpu.")
    file.write_text(file.read_text() + table)
    fitted = load_config(file).settings.tolerances
    assert fitted.logprobs_pooled < Tolerances().logprobs_pooled / 10

    other = save_tiny_policy(cluster.folder / "other", seed=1)
    for flags, status, problem in [
        ([f"--model={other}", "--check", sample], 2, "differs from this run in its weights"),
        (["--check", other / "config.json"], 1, "is not from `pulse-rl calibrate --save`"),
        ([f"--save={sample}"], 2, "exists"),
    ]:
        assert main([*calibrate, *map(str, flags)]) == status
        assert problem in capsys.readouterr().err

    assert (fitted.proof_burst, fitted.logprobs_drift) == (0.7, 0.1)

    cluster.settings |= {f"tolerances.{name}": value for name, value in vars(fitted).items()}
    cluster.settings |= {"sampling.rollouts": 64, "windows.groups": 72, "sampling.prompts": 512}
    honest = cluster.start("worker", changes={"model.compute": "bf16"})
    cheat = cluster.start("worker cheat")
    cluster.start("validator", "trainer")
    window = cluster.newest_window()
    low = [
        [r._replace(logprobs=tuple(x - 0.02 for x in r.logprobs)) for r in group]
        for group in cheat.generate(window)
    ]
    cluster.upload(window, "worker cheat", pack(window, low, cheat.member.key))
    assert honest.work()
    (line,) = cluster.run_windows(1, "validator", "trainer")
    assert (line["accepted"], line["reasons"]) == (72 * 64, {"suspended": 72 * 64})
    assert list(cluster.run_until(lambda: cluster.newest_window().suspended, "trainer")) == [
        cheat.member.name
    ]
