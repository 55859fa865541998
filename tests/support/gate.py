"""The gate in this process, before a Triton that is already running."""

from contextlib import contextmanager

from draftgate.cli.openai_port import Front
from draftgate.gate.options import PortOptions
from draftgate.gate.processes import Plan, running_gate
from draftgate.gate.triton_ports import TritonPorts
from draftgate.gate.upstream import Backend
from draftgate.serving.launcher import Address, listen
from tests.support.triton import Triton


@contextmanager
def gate_before(triton, **options):
    public, inner = Address.on_free_ports(), triton.address
    front = Front(listen(public.host, 0, "--port"), None, None, None)
    plan = Plan(
        Backend(inner.authority(inner.grpc_port)),
        PortOptions.parse({"port_processes": 1} | options),
        [TritonPorts(inner, public), front],
    )
    with running_gate(plan):
        gated = Triton(public, triton.process)
        gated.openai_url = front.url
        yield gated
