import pytest

pytest.register_assert_rewrite("harness")

import servers  # noqa: E402
from harness import Program, Remote, ServiceRemote, find_program, write_run  # noqa: E402


@pytest.fixture
def pulse(tmp_path, tmp_path_factory):
    """The program, run in the test's `tmp_path`."""
    program = Program(find_program(), tmp_path, tmp_path_factory.mktemp("private"))
    yield program
    program.close()


@pytest.fixture(scope="session")
def run(tmp_path_factory):
    """Eight consecutive checkpoints of 1.5 MB. Tests share them, so must not change them."""
    return write_run(tmp_path_factory.mktemp("run"), 8)


@pytest.fixture(scope="session")
def large_run(tmp_path_factory):
    """Four of 50 MB, which take long enough to be interrupted."""
    return write_run(tmp_path_factory.mktemp("large-run"), 4, seed=1, rows=8192)


@pytest.fixture
def publish(pulse):
    """Publishes checkpoints in turn to the folder `s`, and returns each result."""

    def publish_each(checkpoints, *options):
        return [pulse.json("publish", checkpoint, "s", *options) for checkpoint in checkpoints]

    return publish_each


@pytest.fixture(scope="session")
def s3():
    with servers.S3Server() as server:
        yield server


@pytest.fixture
def remote(s3):
    """An empty stream in S3, with a fault-injecting proxy."""
    with servers.S3Proxy(s3) as proxy:
        yield Remote(s3, proxy)


@pytest.fixture(scope="session")
def seaweedfs():
    if not servers.find_seaweedfs():
        pytest.skip("needs SeaweedFS: scripts/install_s3_server.sh seaweedfs")
    with servers.SeaweedServer() as server:
        yield server


@pytest.fixture(
    params=[
        "s3",
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("gs", "hf", "seaweedfs")),
    ]
)
def any_remote(request):
    """`remote`, and for the slow tests the same on each other service."""
    server, service = ("seaweedfs", "s3") if request.param == "seaweedfs" else ("s3", request.param)
    with ServiceRemote.open(request.getfixturevalue(server), service) as remote:
        yield remote
