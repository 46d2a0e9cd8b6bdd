"""What the tests' programs share. It runs on the emulator."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np

from npu_serving.backends.ascend.session import AclSession
from npu_serving.cann import abi
from npu_serving.cann.hccl import HcclGroup
from npu_serving.core.errors import ServingError

UP, DOWN = (abi.CONSTANTS[f"ACL_MEMCPY_{way}"] for way in ("HOST_TO_DEVICE", "DEVICE_TO_HOST"))


class Card(ExitStack):
    def __init__(self, runtime_id):
        super().__init__()
        self.session = AclSession(runtime_id, self)
        self.acl, self.stream, self.wait = self.session.acl, self.session.stream, self.session.wait

    def allocate(self, size):
        address = ctypes.c_void_p()
        self.acl.aclrtMalloc(address, size, 0)
        return address.value

    def put(self, values):
        values = np.asarray(values, np.float32)
        address = self.allocate(values.nbytes)
        self.callback(self.acl.aclrtFree, address)
        self.acl.aclrtMemcpy(address, values.nbytes, values.ctypes.data, values.nbytes, UP)
        return address

    def get(self, address, count):
        values = np.empty(count, np.float32)
        self.acl.aclrtMemcpy(values.ctypes.data, values.nbytes, address, values.nbytes, DOWN)
        return values


def on_rings(work, *groups):
    """Run `work(card, member, rank)` on a thread for each card. Prints the errors."""

    def serve(ring, rank, runtime_id):
        with Card(runtime_id) as card:
            try:
                member = ring.join(rank)
                card.callback(member.close)
                return work(card, member, rank)
            except ServingError as error:
                print(f"{rank} {error.cause.name} {error}\n", end="", flush=True)
                return None

    with ExitStack() as roots, ThreadPoolExecutor(sum(map(len, groups))) as threads:
        places = []
        for ids in groups:
            root = Card(ids[0])
            roots.callback(lambda root=root: (root.session.make_current(), root.close()))
            ring = HcclGroup(ids)
            places += [(ring, rank, runtime_id) for rank, runtime_id in enumerate(ids)]
        return list(threads.map(lambda place: serve(*place), places))
