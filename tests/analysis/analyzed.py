from tests.support import model
from trtserve import BuilderConfig, Network
from trtserve.analysis.analyze import Subject
from trtserve.analysis.analyzer import AnalysisOptions
from trtserve.analysis.fit import MemoryBudget
from trtserve.analysis.targets import find_target


def analyzed(source, shapes=None, max_batch=None, target=None, ram=None, flash=None, **question):
    network = Network.from_onnx(model(source) if isinstance(source, str) else source)
    room = MemoryBudget(target and find_target(target), ram, flash)
    return Subject("m", network, BuilderConfig(shapes=shapes, max_batch=max_batch)).analyze(
        AnalysisOptions(room=room, **question)
    )
