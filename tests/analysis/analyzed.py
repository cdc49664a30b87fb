from tests.support import model
from trtserve import BuilderConfig, Network
from trtserve.analysis.analyze import Subject
from trtserve.analysis.analyzer import Question
from trtserve.analysis.fit import Room
from trtserve.analysis.targets import find_target


def analysed(source, shapes=None, max_batch=None, target=None, ram=None, flash=None, **question):
    network = Network.from_onnx(model(source) if isinstance(source, str) else source)
    room = Room(target and find_target(target), ram, flash)
    return Subject("m", network, BuilderConfig(shapes=shapes, max_batch=max_batch)).analyse(
        Question(room=room, **question)
    )
