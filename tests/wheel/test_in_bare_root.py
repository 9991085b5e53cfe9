"""The main job, from the wheel alone."""

import importlib.util
import re
import shutil
import zipfile
from pathlib import Path

import pytest

from harness import files_of, write_run

DEBIAN_BUNDLE = "ssl/certs/ca-certificates.crt"


@pytest.fixture
def checkpoints(root):
    return write_run(root.home / "run", 3, rows=32)


@pytest.fixture(params=["folder", "https"])
def stream(request, root, authority):
    if request.param == "folder":
        return "stream"
    root.trust(authority)
    return request.getfixturevalue("s3_stream")


def publish(root, stream, **settings):
    return root.run("pulse", "publish", "run/0", stream, **settings)


def steps_in(output):
    return re.findall(r"^step (\d) arrived", output, re.MULTILINE)


def test_the_root_has_nothing_to_build_with_or_to_borrow(root):
    packages = root.run("dpkg-query", "--show", "-f", "${Package}\n").split()
    assert "python3" in packages
    unwanted = r".*-dev|(gcc|g\+\+|cpp|clang)(-\d+)?|binutils|make|lib(curl|hwy|isal|fmt|pugixml).*"
    assert not [name for name in packages if re.fullmatch(unwanted, name)]


def test_the_wheel_is_for_systems_as_old_as_rhel_9(wheel):
    assert "manylinux_2_34_" in wheel.name


def test_each_bundled_library_has_its_licence(wheel):
    archive = zipfile.ZipFile(wheel)
    (listing,) = (name for name in archive.namelist() if name.endswith("third-party/README.txt"))
    listed = re.findall(r"^(\S+): ", archive.read(listing).decode(), re.MULTILINE)
    assert {"libcurl4", "libssl3", "libisal2", "nlohmann-json3-dev", "nanobind"} <= set(listed)
    for name in listed:
        assert b"copyright" in archive.read(listing.replace("README", name)).lower()


def test_the_program_publishes_and_pulls_a_signed_stream(root, checkpoints, stream):
    root.run("pulse", "keygen", "trainer.key")
    root.run("pulse", "keygen", "other.key")
    for step, checkpoint in enumerate(checkpoints):
        root.run("pulse", "publish", f"run/{step}", stream, "--key", "trainer.key")
        root.run("pulse", "pull", stream, "served", "--trust", "trainer.key.pub")
        assert files_of(root.home / "served") == files_of(checkpoint)
    root.run("pulse", "pull", stream, "refused", "--trust", "other.key.pub", status=1)
    assert not (root.home / "refused").exists()


def test_python_publishes_and_subscribes_without_pytorch(root, stream):
    root.run("pulse", "keygen", "trainer.key")
    assert steps_in(root.run("python", "/opt/jobs/with_numpy.py", stream)) == ["0", "1", "2"]


def test_the_program_starts_from_a_users_own_folder(root):
    install = ["install", "--user", "--break-system-packages", "--no-index", "-f", "/opt/wheels"]
    (pip,) = root.run("sh", "-c", "ls /usr/share/python-wheels/pip-*.whl").split()
    root.run("/usr/bin/python3", f"{pip}/pip", *install, "--no-deps", "pulse-rl")
    assert root.run("/home/.local/bin/pulse", "--version").startswith("pulse ")


def test_https_is_refused_until_the_system_trusts_the_authority(
    root, checkpoints, https, s3_stream, authority
):
    root.run("pulse", "keygen", "trainer.key")
    refusal = "the server's TLS certificate was refused"
    assert refusal in publish(root, s3_stream, status=1)
    assert refusal in root.run("python", "/opt/jobs/with_numpy.py", s3_stream, status=1)
    assert https.count() == 0

    root.trust(authority)
    publish(root, s3_stream)
    assert https.count("PUT") > 0


@pytest.mark.parametrize(
    "place",
    [
        "pki/ca-trust/extracted/pem/tls-ca-bundle.pem",
        "pki/tls/certs/ca-bundle.crt",
        "ssl/ca-bundle.pem",
        "ssl/cert.pem",
    ],
)
def test_the_bundle_is_found_where_other_systems_keep_it(
    root, checkpoints, s3_stream, authority, place
):
    root.trust(authority)
    (root.etc / place).parent.mkdir(parents=True, exist_ok=True)
    (root.etc / DEBIAN_BUNDLE).rename(root.etc / place)
    shutil.rmtree(root.etc / "ssl/certs")
    publish(root, s3_stream)


def test_a_system_without_a_bundle_is_told_so_and_can_name_one(
    root, checkpoints, s3_stream, authority
):
    root.trust(authority)
    (root.etc / DEBIAN_BUNDLE).rename(root.home / "bundle.pem")
    shutil.rmtree(root.etc / "ssl/certs")
    assert "install its ca-certificates package" in publish(root, s3_stream, status=1)
    publish(root, s3_stream, SSL_CERT_FILE="/home/bundle.pem")


@pytest.mark.parametrize(
    "imports", ["pulse_rl,ssl,torch", "torch,ssl,pulse_rl", "libssl.so.3,ssl,pulse_rl,torch"]
)
def test_the_bundled_libraries_share_a_process_with_ssl_and_pytorch(
    root, https, s3_stream, authority, imports
):
    root.trust(authority)
    root.run("pulse", "keygen", "trainer.key")
    root.mounts += ["--ro-bind", Path(importlib.util.find_spec("torch").origin).parents[1], "/mnt"]
    url = s3_stream.replace("s3:/", https.url)
    output = root.run("python", "/opt/jobs/with_neighbours.py", s3_stream, url, imports)
    assert steps_in(output) == ["0", "1", "2"]
    assert "/pulse_rl.libs/libssl-" in output and "-linux-gnu/libssl.so.3" in output
