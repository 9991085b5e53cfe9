import os
import signal
from contextlib import ExitStack

import pytest

import servers

# The models are tiny and the processes many, so more threads would mostly spin, waiting for a core.
os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture(scope="session", autouse=True)
def package_for_child_processes(pytestconfig):
    """pytest.ini puts the package on the path of this process only."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(pytestconfig.rootpath / "python"), prepend=os.pathsep)
        yield


@pytest.fixture(scope="session", autouse=True)
def ctrl_c_for_child_processes():
    """A shell's background job starts with SIGINT ignored, which its children would inherit."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def stream(tmp_path):
    return tmp_path / "stream"


@pytest.fixture
def publisher_for(stream):
    """Makes publishers to `stream`, and closes them after the test."""
    import pulse_rl

    with ExitStack() as stack:
        yield lambda **options: stack.enter_context(pulse_rl.Publisher(stream, **options))


@pytest.fixture(scope="session")
def s3_server():
    with servers.S3Server() as server:
        yield server


@pytest.fixture
def faulty_s3(s3_server, monkeypatch):
    """A new stream, and the loopback proxy through which this process and its children reach it."""
    with servers.S3Proxy(s3_server) as proxy:
        environment = servers.aws_environment(proxy.url)
        for name in os.environ.keys() - environment.keys():
            monkeypatch.delenv(name)
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        yield f"s3://{s3_server.create_bucket()}/run", proxy
