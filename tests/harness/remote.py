"""A stream in a bucket of its own, and the settings with which the program reaches it."""

from contextlib import ExitStack, contextmanager

import servers


class Remote:
    """Pass `**remote.direct` or `**remote.proxied` to a call of the program."""

    PREFIX = "runs/math"

    def __init__(self, s3, proxy):
        self.s3 = s3
        self.proxy = proxy
        self.body_sender = proxy  # The server from which objects' bytes come.
        self.bucket = s3.create_bucket(public=True)
        self.location = f"s3://{self.bucket}/{self.PREFIX}"
        self.direct = self.settings(s3.url)
        self.proxied = self.settings(proxy.url)

    @staticmethod
    def settings(endpoint, key=servers.ROOT_KEY, **variables):
        """Retries under these do not wait, and a command soon gives up."""
        quick = {"PULSE_STORE_BACKOFF": "0.002", "PULSE_STORE_PATIENCE": "2"}
        return {"env": servers.aws_environment(endpoint, key) | quick | variables}

    def public_url(self, server):
        """The address for readers without credentials, at the S3 server or at the proxy."""
        return f"{server.url}/{self.bucket}/{self.PREFIX}"

    def objects(self, under=""):
        """Sizes, by the key within the stream."""
        sizes = self.s3.sizes(self.bucket, f"{self.PREFIX}/{under}")
        return {key.removeprefix(f"{self.PREFIX}/"): size for key, size in sizes.items()}


class ServiceRemote(Remote):
    """The same at gs:// or hf://buckets/. Its direct way is a second mock, which gets no faults."""

    def __init__(self, s3, service, proxy, sound):
        self._service = service
        super().__init__(s3, proxy)
        root = f"hf://buckets/{servers.hub_gateway.OWNER}" if service == "hf" else "gs:/"
        self.location = f"{root}/{self.bucket}/{self.PREFIX}"
        self.direct = self.settings(sound.url)
        self.body_sender = proxy.cdn if service == "hf" else proxy

    @staticmethod
    @contextmanager
    def open(s3, service):
        """`service` is "s3", "hf", "gs" for an HMAC key, or "gs_token"."""
        with ExitStack() as stack:
            if service == "s3":
                yield Remote(s3, stack.enter_context(servers.S3Proxy(s3)))
                return
            mock = servers.HubGatewayMock if service == "hf" else servers.GoogleMock
            yield ServiceRemote(s3, service, *(stack.enter_context(mock(s3)) for _ in range(2)))

    def settings(self, endpoint, key=None, **variables):
        own = {"PULSE_HF_S3_ENDPOINT": endpoint, "PULSE_GCS_ENDPOINT": endpoint}
        if self._service == "gs_token":
            own["PULSE_GCS_TOKEN_COMMAND"] = f"echo {servers.google.ACCESS_TOKEN}"
        keys = {"hf": servers.hub_gateway.WRITE_KEY, "gs": servers.google.HMAC_KEY}
        key = key or keys.get(self._service, servers.ROOT_KEY)
        return super().settings(self.s3.url, key, **own | variables)
