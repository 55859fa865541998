"""The engine's occupancy, as gauges on Triton's metrics port."""

import logging

import triton_python_backend_utils as pb

from draftgate.engine.core import Engine, Occupancy

_log = logging.getLogger(__name__)


class Gauges:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._shown: Occupancy | None = None
        try:
            # A metric is valid only while its family is alive.
            self._families = [
                pb.MetricFamily(f"draftgate_{name}", name.replace("_", " "), pb.MetricFamily.GAUGE)
                for name in Occupancy._fields
            ]
        except pb.TritonModelException as error:
            _log.warning("serving without metrics: %s", error)
            self._families = []
        self._gauges = [family.Metric(labels={}) for family in self._families]

    def refresh(self) -> None:
        occupancy = self._engine.occupancy
        if occupancy != self._shown:
            for gauge, value in zip(self._gauges, occupancy, strict=False):
                gauge.set(value)
            self._shown = occupancy
