"""Asks AscendCL, in a child, which chips it sees. It opens none of them."""

from dataclasses import asdict

from npu_serving.cann.acl import Acl, AclError
from npu_serving.devices.numbering import Runtime
from npu_serving.devices.probe import answer


def _read_runtime() -> dict[str, object]:
    acl = Acl()
    acl.init()
    physical_ids = [_physical_id(acl, number) for number in range(acl.device_count())]
    return asdict(Runtime(physical_ids, acl.soc_name() or ""))


def _physical_id(acl: Acl, runtime_id: int) -> int | None:
    try:
        return acl.physical_id(runtime_id)
    except AclError:
        return None


if __name__ == "__main__":
    answer(_read_runtime)
