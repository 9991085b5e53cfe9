import numpy as np
import pytest

import pulse_rl

MARKUP = "<script>$x$</script>"


@pytest.fixture
def run(tmp_path):
    """At each of four steps, layer N changes 10 N of its 1,000 weights, and the head all."""
    model = {f"layers.{layer}.{MARKUP}": np.ones(1000, np.float32) for layer in range(3)}
    model["head"] = np.ones(10, np.float32)
    with pulse_rl.Publisher(tmp_path / "run", anchor_every=3) as publisher:
        for _ in range(5):
            publisher.publish(model)
            for layer in range(3):
                model[f"layers.{layer}.{MARKUP}"][: 10 * layer] += 1
            model["head"] *= -3
    pulse_rl.pin(tmp_path / "run", 2, "prod")
    return "run"


def test_a_stream_shows_its_history_and_where_it_changes(report, run):
    page = report(run)
    assert (page.facts["versions"], page.facts["changes counted in"]) == ("5", "versions 1 to 4")
    (changed,) = page.curves("Weights changed")
    assert [x for x, _ in changed] == pytest.approx([1, 2, 3, 4], abs=1e-3)
    assert [y for _, y in changed] == pytest.approx([40 / 3010] * 4, abs=1e-4)
    (by_layer,) = page.curves("Changes by layer")
    assert [y for _, y in by_layer] == pytest.approx([0, 0.01, 0.02], abs=1e-4)
    assert page.bars("Changes by kind of tensor") == {
        "head": ["100.00%"],
        f"layers.*.{MARKUP}": ["1.00%"],
    }
    cells = [cell.get("title") for cell in page.figures["Where the model changes"].iter("td")]
    assert cells == ["layer 0: 0.00%", "layer 1: 1.00%", "layer 2: 2.00%"]
    assert "pin prod" in page.text and "anchor" in page.text
    assert "<script" not in page.source
    assert "NaN or infinite weights" not in page.figures


def test_only_versions_that_are_kept_are_counted_and_nan_is_pointed_out(report, run):
    pulse_rl.collect_garbage(run, retention=pulse_rl.Retention(versions=1, anchors=1))
    assert report(run).facts["changes counted in"] == "versions 4 to 4"
    with pulse_rl.Publisher("diverged") as publisher:
        for value in (1, np.nan):
            publisher.publish({"w": np.full(4, value, np.float32)})
    page = report(run, "diverged", "--changes", "0", "--label", "a", "--label", "b")
    assert page.summary()["versions"] == ["5", "2"]
    assert "Changes by layer" not in page.figures
    assert "The first is version 1" in page.text and "NaN or infinite weights" in page.figures


def test_a_stream_whose_base_is_not_at_hand_still_shows_its_history(report, run):
    pulse_rl.pull(run, "base", version=0)
    with pulse_rl.Publisher("on-base", base="base") as publisher:
        for version in (1, 2):
            pulse_rl.pull(run, "saved", version=version)
            publisher.publish_checkpoint("saved")
    page = report("on-base")
    assert "give its base, the checkpoint 'base', as --seed" in page.text
    assert "Weights changed" in page.figures and "Changes by layer" not in page.figures
    assert "Changes by layer" in report("on-base", "--seed", "base").figures
