"""The three public ports that stand in for Triton's own."""

from draftgate.gate.grpc import GrpcPort
from draftgate.gate.http import http_app, metrics_app
from draftgate.gate.ports import HttpPort, Ports
from draftgate.serving.launcher import Address


class TritonPorts:
    def __init__(self, inner: Address, public: Address) -> None:
        """Triton itself listens at `inner`."""
        self._inner, self._grpc = inner, public.binding(public.grpc_port)
        self._http, self._metrics = public.listen("http"), public.listen("metrics")

    def open(self, ports: Ports) -> None:
        upstream, options, largest = ports.upstream, ports.options, ports.limits["max_body_bytes"]
        metrics = metrics_app(upstream, f"http://{self._inner.authority(self._inner.metrics_port)}")
        http = http_app(upstream, self._inner.url, largest)
        ports.open(lambda: GrpcPort(upstream, self._grpc, largest, options))
        ports.open(lambda: HttpPort(metrics, self._metrics, options))
        ports.open(lambda: HttpPort(http, self._http, options))

    def reload(self) -> None:
        """They read no file."""
