from tests.support import model
from trtserve import Network, analyze


def analyzed(source, shapes=None, **options):
    return analyze(Network.from_onnx(model(source) if isinstance(source, str) else source), shapes=shapes, **options)
