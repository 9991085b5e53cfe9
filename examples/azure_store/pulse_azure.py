"""A PULSE store for Azure Blob Storage, on Microsoft's SDK.

    pulse_rl.Publisher(AzureStore("az://ACCOUNT/CONTAINER/PREFIX"))

It signs in with `credential`, or AZURE_STORAGE_CONNECTION_STRING, or DefaultAzureCredential.
"""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from azure.core import exceptions
from azure.storage.blob import ContainerClient, ContentSettings

import pulse_rl


class AzureStore(pulse_rl.Store):
    def __init__(self, url: str, credential: Any = None) -> None:
        parts = re.fullmatch(r"az://([a-z0-9]+)/([a-z0-9-]+)(?:/(.+))?", url.rstrip("/"))
        if not parts:
            raise pulse_rl.InvalidArgumentError("the URL must be az://ACCOUNT/CONTAINER/PREFIX")
        self.url = url
        self._root = f"{parts[3]}/" if parts[3] else ""
        self._container = _connect(parts[1], parts[2], credential)

    def get(self, key: str, limit: int) -> bytes | None:
        with suppress(_Absent), _translated():
            try:
                return bytes(self._container.download_blob(self._root + key, 0, limit).readall())
            except exceptions.HttpResponseError as error:
                if error.status_code == 416:  # An empty blob has no first byte.
                    return b""
                raise
        return None

    def size(self, key: str) -> int | None:
        with suppress(_Absent), _translated():
            return int(self._container.get_blob_client(self._root + key).get_blob_properties().size)
        return None

    def create(self, key: str, body: bytes) -> bool:
        with suppress(_Taken), _translated():
            # Without `overwrite`, the SDK sends If-None-Match: *.
            self._container.upload_blob(self._root + key, body, overwrite=False)
            return True
        return False

    def put(self, key: str, body: bytes) -> None:
        uncached = ContentSettings(cache_control="no-cache")
        with _translated():
            self._container.upload_blob(
                self._root + key, body, overwrite=True, content_settings=uncached
            )

    def remove(self, key: str) -> None:
        with suppress(_Absent), _translated():
            self._container.delete_blob(self._root + key)

    def list(self, prefix: str) -> Iterator[tuple[str, int]]:
        with _translated():
            for blob in self._container.list_blobs(self._root + prefix):
                yield blob.name.removeprefix(self._root), blob.size


def _connect(account: str, container: str, credential: Any) -> ContainerClient:
    options: dict[str, Any] = {
        "retry_total": 0,  # PULSE does the retrying.
        "read_timeout": 30,
        "max_single_get_size": 65 << 20,  # One request cannot meet two versions of a blob.
        "raw_response_hook": _raise_if_passing,
    }
    connection = os.environ.get("AZURE_STORAGE_CONNECTION_STRING")
    if connection and credential is None:
        client = ContainerClient.from_connection_string(connection, container, **options)
        if client.account_name != account:
            raise pulse_rl.InvalidArgumentError(
                f"AZURE_STORAGE_CONNECTION_STRING is for {client.account_name}, not {account}"
            )
        return client
    if credential is None:
        from azure.identity import DefaultAzureCredential

        credential = DefaultAzureCredential()
    address = f"https://{account}.blob.core.windows.net"
    return ContainerClient(address, container, credential, **options)


def _raise_if_passing(reply: Any) -> None:
    status, headers = reply.http_response.status_code, reply.http_response.headers
    if status in (408, 429) or status >= 500:
        raise pulse_rl.UnavailableError(f"the server answered {status}")
    if headers.get("content-type", "").startswith("text/html"):
        raise pulse_rl.UnavailableError(
            "the answer is a web page, as from a proxy or a login portal"
        )


class _Absent(Exception):
    pass


class _Taken(Exception):
    pass


@contextmanager
def _translated() -> Iterator[None]:
    """Sorts the SDK's errors by Azure's code. By status, a missing container would look empty."""
    try:
        yield
    except (
        exceptions.ServiceRequestError,
        exceptions.ServiceResponseError,
        exceptions.IncompleteReadError,
    ) as error:
        raise pulse_rl.UnavailableError(str(error)) from error
    except exceptions.HttpResponseError as error:
        code = getattr(error, "error_code", None)
        if code == "BlobNotFound":
            raise _Absent from error
        if code == "BlobAlreadyExists":
            raise _Taken from error
        # Without a status, the connection broke during the body.
        kind = pulse_rl.DeniedError if error.status_code else pulse_rl.UnavailableError
        raise kind(str(error)) from error
