"""Tables on the device that the host writes to. All of a round's writes travel in one copy."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch

from draftgate.base.arrays import on_device


class Table:
    """A [rows, columns] part of the buffer."""

    def __init__(self, tensor: torch.Tensor, pending: dict[int, int]) -> None:
        self.tensor, self._pending = tensor, pending
        self._offset, self._columns = int(tensor.storage_offset()), tensor.shape[1]

    def write(self, row: int, values: Sequence[int], column: int = 0) -> None:
        """They reach the device at the next `flush`."""
        assert column + len(values) <= self._columns
        self._pending.update(enumerate(values, self._offset + row * self._columns + column))

    def write_floats(self, row: int, values: Sequence[float], column: int = 0) -> None:
        """For a table that the device views as float64."""
        self.write(row, np.array(values, np.float64).view(np.int64).tolist(), column)


class StagedTables:
    """The tables share one int64 buffer, so that one scatter can write to any of them."""

    def __init__(self, shapes: Mapping[str, tuple[int, int]], device: torch.device) -> None:
        sizes = [rows * columns for rows, columns in shapes.values()]
        self._buffer = torch.zeros(sum(sizes), dtype=torch.int64, device=device)
        self._pending: dict[int, int] = {}  # by index, so that the later of two writes wins
        parts = zip(shapes.items(), self._buffer.split(sizes), strict=True)
        self._tables = {
            name: Table(part.view(shape), self._pending) for (name, shape), part in parts
        }

    def __getitem__(self, name: str) -> Table:
        return self._tables[name]

    def flush(self) -> None:
        """The writes land after the work that the device has been given, and the host does not wait."""
        if self._pending:
            writes = np.array([[*self._pending], [*self._pending.values()]], np.int64)
            self._pending.clear()
            indices, values = on_device({"writes": writes}, self._buffer.device)["writes"].unbind()
            self._buffer.put_(indices, values)
