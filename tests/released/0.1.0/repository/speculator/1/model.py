# Written by `draftgate repository`.
from draftgate.serving.speculator import Speculator


class TritonPythonModel(Speculator):
    pass
