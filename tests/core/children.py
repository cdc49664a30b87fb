"""Functions for a child process. They import little, so that it starts quickly."""

import os
import sys
import threading

from trtserve.core.option_names import option
from trtserve.core.subprocesses import ChildProcess


def echo(channel, status):
    os.write(1, b"native output" + sys.stdin.buffer.read())
    channel.send(option("int8", True))
    channel.send(channel.receive())
    sys.exit(status)


def hang(channel):
    channel.send(os.getpid())
    threading.Event().wait()


def start_a_child(channel):
    child = ChildProcess(hang)
    channel.send(child.receive())
    channel.receive()
