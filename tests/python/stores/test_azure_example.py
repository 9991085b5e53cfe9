"""examples/azure_store, on Microsoft's SDK and a mock of the service."""

import base64
import sys
from pathlib import Path

import pytest
from numpy_weights import raw, weights

import pulse_rl
import servers

from .test_python_stores import publish, received

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

pytest.importorskip("azure.storage.blob")

EXAMPLE = Path(__file__).parents[3] / "examples/azure_store"
URL = "az://testaccount/runs/math"


@pytest.fixture(autouse=True)
def azure(provide, monkeypatch):
    project = tomllib.loads((EXAMPLE / "pyproject.toml").read_text())["project"]
    provide(project["entry-points"]["pulse_rl.stores"], EXAMPLE)
    with servers.AzureBlobMock() as mock:
        monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", mock.connection_string())
        monkeypatch.setenv("no_proxy", "*")
        yield mock


@pytest.mark.slow
def test_it_conforms(azure):
    pulse_rl.check_store(URL)
    assert azure.blobs == {} and azure.count("GET", "marker=") > 0


def test_a_stream_goes_through_it(azure):
    from pulse_azure import AzureStore

    publish(AzureStore(URL), 0, 1, 2, anchor_every=2)
    assert pulse_rl.collect_garbage(
        URL, retention=pulse_rl.Retention(versions=1, anchors=1)
    ).patches
    assert received(URL) == raw(weights(2))
    assert all(name.startswith("math/") for name in azure.blobs)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "method"),
    [(name, method) for name in ("429", "503", "reset", "lost_reply") for method in ("PUT", "GET")]
    + [("short_body", "GET"), ("error_page", "PUT"), ("error_page", "GET")],
)
def test_a_fault_that_passes_loses_nothing(azure, name, method):
    faults = [azure.inject(name, method, place, times=1) for place in ("/data/", "/versions/")]
    publish(URL, 0, 1)
    assert received(URL) == raw(weights(1))
    assert [entry.full for entry in pulse_rl.log(URL)] == [True, False]
    assert [fault.fired for fault in faults] == [1, 1]


def test_a_wrong_set_up_is_not_an_empty_stream(azure, monkeypatch):
    with pytest.raises(pulse_rl.DeniedError, match="ContainerNotFound"):
        pulse_rl.log("az://testaccount/mistyped/math")
    with pytest.raises(pulse_rl.InvalidArgumentError, match="is for testaccount"):
        pulse_rl.log("az://other/runs/math")
    wrong = azure.connection_string(base64.b64encode(b"mistyped").decode())
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", wrong)
    with pytest.raises(pulse_rl.DeniedError, match="AuthenticationFailed"):
        pulse_rl.log(URL)
