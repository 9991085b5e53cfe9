"""Source and target folders as users have them: shared, linked, mounted and full."""

import os
import resource
import stat
import subprocess

import pytest
from checkpoint_files import Workspace, folder_of, model, read, safetensors, stepped, write

OLD = folder_of(model(), 3) | {"tokenizer.model": b"dropped by the step"}
NEW = folder_of(stepped(model()), 2) | {"templates/chat.jinja": b"added by the step"}
MINE = {"notes.txt": b"mine", ".git/HEAD": b"mine", "templates/own.txt": b"mine"}
TRAINING_STATE = {"optimizer.pt": b"PK\3\4", "rng_state.pth": b"PK\3\4", ".cache/lock": b""}


@pytest.fixture
def here(pulse, tmp_path):
    here = Workspace(pulse, tmp_path)
    here.pair(OLD, NEW)
    return here


@pytest.fixture(params=["apply", "pull"])
def deliver(request, here):
    """The words of a command that writes NEW, all but the target."""
    if request.param == "apply":
        return ["apply", here / "old", here / "patch", "-o"]
    here.publish("old")
    here.publish("new")
    return ["pull", here / "stream"]


def link_into_cache(here, name, tree):
    write(here / "blobs", tree)
    (here / name).mkdir()
    for file in tree:
        (here / name / file).symlink_to(f"../blobs/{file}")


def on_small_disk(size, then="true"):
    """Runs a command with a private disk at ./disk, and `then` while that is still mounted."""
    script = f'mount -t tmpfs -o size={size} tmpfs disk && {{ "$@"; s=$?; {then}; exit $s; }}'
    return ["unshare", "--map-root-user", "--mount", "sh", "-c", script, "sh"]


@pytest.fixture
def disk(here):
    (here / "disk").mkdir()
    probe = subprocess.run([*on_small_disk("1m"), "true"], cwd=here.root, capture_output=True)
    if probe.returncode != 0:
        pytest.skip("this user may not mount")


def test_training_state_is_left_out_and_named(here):
    write(here / "new", TRAINING_STATE)
    for words in (
        ["diff", "old", "new", "-o", "patch"],
        ["verify", "new"],
        ["publish", "new", "stream", "--state", "state"],
    ):
        done = here.pulse(*words)
        assert all(name in done.stderr for name in ["optimizer.pt", "rng_state.pth", ".cache"])
    here.ok("apply", "old", "patch", "-o", "applied")
    here.ok("pull", "stream", "pulled")
    assert read(here / "applied") == read(here / "pulled") == NEW


def test_applying_in_place_drops_what_the_step_dropped_and_keeps_training_state(here):
    write(here / "old", TRAINING_STATE)
    here.ok("apply", "old", "patch", "-o", "old")
    assert read(here / "old") == NEW | TRAINING_STATE


def test_a_dense_patch_applied_in_place_keeps_the_users_files(here):
    here.ok("diff", "old", "new", "-o", "patch", "--codec", "dense")
    write(here / "out", folder_of(model(), 3) | MINE)
    here.ok("apply", "out", "patch", "-o", "out")
    assert read(here / "out") == NEW | MINE


def test_a_patch_that_is_saved_in_the_folder_is_no_part_of_it(here):
    here.ok("diff", "old", "new", "-o", "old/step.patch")
    here.ok("apply", ".", "step.patch", "-o", ".", cwd=here / "old")
    assert read(here / "old") == NEW | {"step.patch": read(here / "patch")}


def test_a_source_of_links_is_read_and_updated_without_writing_the_cache(here):
    link_into_cache(here, "snapshot", OLD)
    here.ok("diff", "snapshot", "new", "-o", "linked.patch")
    assert read(here / "linked.patch") == read(here / "patch")
    here.ok("apply", "snapshot", "patch", "-o", "snapshot")
    assert read(here / "snapshot") == NEW
    assert read(here / "blobs") == OLD


def test_a_linked_file_is_replaced_without_writing_the_cache(here):
    old, new = safetensors(model()), safetensors(stepped(model()))
    link_into_cache(here, "snapshot", {"model.safetensors": old})
    link = "snapshot/model.safetensors"
    here.ok("diff", link, write(here / "next.safetensors", new), "-o", "patch")
    here.ok("apply", link, "patch", "-o", link)
    assert read(here / link) == new
    assert read(here / "blobs/model.safetensors") == old


def test_a_target_of_links_is_replaced_without_writing_the_cache(here, deliver):
    cached = folder_of(stepped(model(), 5), 3) | {"config.json": b"{}"}
    link_into_cache(here, "snapshot", cached)
    here.ok(*deliver, "snapshot")
    assert read(here / "snapshot") == NEW
    assert read(here / "blobs") == cached


def test_the_users_files_stay_and_nothing_is_left_beside_the_folder(here, deliver):
    write(here / "models/out", MINE)
    here.ok(*deliver, "models/out/")
    assert read(here / "models/out") == NEW | MINE
    assert [path.name for path in (here / "models").iterdir()] == ["out"]


def test_the_current_folder_can_be_the_target(here, deliver):
    write(here / "out", MINE)
    shell = ["sh", "-c", '"$@" && test -f config.json -a -f notes.txt', "sh"]
    here.ok(*deliver, ".", cwd=here / "out", wrapper=shell)
    assert read(here / "out") == NEW | MINE


def test_pull_does_not_overwrite_a_model_that_it_did_not_write(here):
    here.publish("new")
    write(here / "out", {"model.safetensors": safetensors(stepped(model(), 5))})
    here.refuses("pull", "stream", "out", saying="not written by PULSE", status=2)


@pytest.mark.parametrize("copy", [OLD, NEW, folder_of(model())], ids=["old", "new", "resharded"])
def test_pulling_into_a_copy_of_a_version_keeps_the_users_files(here, copy):
    here.publish("old")
    here.publish("new")
    write(here / "out", copy | MINE)
    assert here.ok("pull", "stream", "out")["anchor"] is None
    assert read(here / "out") == NEW | MINE


def test_a_later_version_does_not_overwrite_a_file_of_the_users(here):
    here.publish("old")
    here.ok("pull", "stream", "out")
    write(here / "out", {"templates/chat.jinja": b"mine"})
    here.publish("new")
    here.refuses("pull", "stream", "out", saying="chat.jinja' was not written by PULSE", status=2)


def test_a_damaged_record_is_written_again(here):
    here.publish("old")
    here.ok("pull", "stream", "out")
    write(here / "out", MINE | {".pulse.json": b"{"})
    here.publish("new")
    here.ok("pull", "stream", "out")
    assert read(here / "out") == NEW | MINE
    assert here.ok("verify", "out")["version"] == 1


@pytest.mark.parametrize("damage", ["flipped", "truncated", "deleted"])
def test_a_damaged_pulled_folder_is_noticed_and_repaired(here, damage):
    here.publish("new")
    here.ok("pull", "stream", "out")
    write(here / "out", MINE)
    shard = here / "out/model-00001-of-00002.safetensors"
    data = read(shard)
    if damage == "deleted":
        shard.unlink()
    else:
        write(shard, data[:-1] + (bytes([data[-1] ^ 1]) if damage == "flipped" else b""))
    here.refuses("verify", "out")
    here.ok("pull", "stream", "out")
    assert read(here / "out") == NEW | MINE


@pytest.mark.parametrize("umask", [0o022, 0o002], ids=oct)
def test_modes_follow_the_umask(here, umask):
    def names():
        return {path for path in here.root.rglob("*") if here / "state" not in path.parents}

    lone = write(here / "lone.safetensors", safetensors(model()))
    before = names() | {here / "state"}
    here.ok("diff", lone, lone, "-o", "made/patch", umask=umask)
    here.ok("apply", lone, "made/patch", "-o", "made/file.safetensors", umask=umask)
    here.ok("apply", "old", "patch", "-o", "made/folder", umask=umask)
    here.publish("new", umask=umask)
    here.ok("pull", "stream", "made/pulled", umask=umask)
    for path in names() - before:
        assert stat.S_IMODE(path.stat().st_mode) == (0o777 if path.is_dir() else 0o666) & ~umask


def test_a_mount_point_is_refused_with_a_remedy_that_works(here, deliver, disk):
    here.refuses(*deliver, "disk", saying="use a subfolder", wrapper=on_small_disk("4m"))
    here.ok(*deliver, "disk/model", wrapper=on_small_disk("4m", "cp -r disk/model copy"))
    assert read(here / "copy") == NEW


def test_a_full_disk_is_refused_and_left_empty(here, deliver, disk):
    full = on_small_disk("64k", "find disk -type f | grep . && exit 9")
    here.refuses(*deliver, "disk/model", saying="space left", wrapper=full)
    dense = ["diff", "old", "new", "--codec", "dense", "-o", "disk/patch"]
    here.refuses(*dense, saying="space left", wrapper=full)


def small_files_only():
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))


def test_a_write_that_fails_midway_leaves_the_old_version(here, deliver):
    write(here / "out", MINE)
    if deliver[0] == "pull":
        here.ok(*deliver, "out", "--version", "0")
    else:
        write(here / "out", OLD)
    here.refuses(*deliver, "out", saying="too large", preexec_fn=small_files_only)
    here.ok(*deliver, "out")
    assert read(here / "out").items() >= (NEW | MINE).items()


def test_a_publish_that_cannot_write_commits_nothing(here):
    words = ["publish", "old", "stream", "--state", "state"]
    assert "too large" in here.pulse.fails(*words, preexec_fn=small_files_only)
    assert here.publish("new")["version"] == 0
    here.ok("pull", "stream", "out")
    assert read(here / "out") == NEW


def test_names_that_look_like_commands_stay_names(here):
    name = os.fsdecode(b"-a $(b) 'c' \xe9\x87\x8d \xff")
    here.ok("apply", "old", "patch", "-o", f"./{name}")
    assert read(here / name) == NEW
