# Written by `draftgate repository`.
from draftgate.serving.preprocess import Preprocess


class TritonPythonModel(Preprocess):
    pass
