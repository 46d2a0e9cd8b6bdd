"""The inside of a worker process: a thread an instance, each answering on its own channel.

Arguments: the parent's pid, then `socket,inputs,outputs` descriptors for each instance.
Messages are pickled; they come from our own parent, never from the network.
"""

import logging
import os
import pickle
import signal
import sys
import threading
from contextlib import suppress
from multiprocessing.connection import Connection

from npu_serving.backends.interface import Instance
from npu_serving.core.children import die_with_parent
from npu_serving.core.errors import Cause
from npu_serving.core.logs import log_to_stderr
from npu_serving.runtime.arena import Arena
from npu_serving.runtime.runner import Loaded, as_serving_error


def _host_instance(channel: Connection, inputs: Arena, outputs: Arena) -> None:
    with suppress(EOFError, ConnectionError):
        # The parent asks one thread at a time, so no two imports or loads overlap.
        order = channel.recv_bytes()
        try:
            open_instance, device = pickle.loads(order)
            instance: Instance = open_instance(device)
        except Exception as error:
            channel.send(as_serving_error(error, Cause.UNSUPPORTED))
            return
        try:
            channel.send(Loaded.of(instance))
            while True:
                channel.send(_run(instance, channel, inputs, outputs))
        finally:
            instance.close()


def _run(instance: Instance, channel: Connection, inputs: Arena, outputs: Arena) -> object:
    contents, rows, wanted, first_free = channel.recv()
    try:
        tensors = inputs.read(contents)
        if rows and (run_each := getattr(instance, "run_each", None)):
            return outputs.write_each(run_each(tensors, rows), first_free)
        # An engine has `run_for` if it can save the work of fetching the other outputs.
        run_for = getattr(instance, "run_for", None) if wanted else None
        results = run_for(tensors, wanted) if run_for else instance.run(tensors)
        return outputs.write([results], first_free)
    except Exception as error:
        return as_serving_error(error, Cause.ENGINE)


def _host_or_exit(descriptors: str) -> None:
    channel, inputs, outputs = map(int, descriptors.split(","))
    try:
        _host_instance(Connection(channel), Arena(inputs), Arena(outputs))
    except BaseException as error:
        # Left alone, this would end one thread and leave the worker half alive.
        if not isinstance(error, SystemExit):
            logging.getLogger("npu_serving").exception("a worker failed")
        os._exit(error.code if isinstance(error, SystemExit) and type(error.code) is int else 1)


def live_and_die_with(parent: int) -> None:
    die_with_parent(parent)
    # systemd signals every process of a service; the parent still needs us while it drains.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGINT, signal.SIG_IGN)


def main(parent: str, first: str, *others: str) -> None:
    live_and_die_with(int(parent))
    log_to_stderr()
    threads = [threading.Thread(target=_host_or_exit, args=(each,)) for each in others]
    for thread in threads:
        thread.start()
    _host_or_exit(first)
    for thread in threads:
        thread.join()


if __name__ == "__main__":
    main(*sys.argv[1:])
