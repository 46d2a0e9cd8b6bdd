"""The table of `npu-smi info`."""

import json

from npu_serving.core.errors import Cause
from npu_serving.devices.npu_smi import parse_npu_smi
from tests.fuzz.oracles import unless_refused
from tests.fuzz.targets import Form

COVERS = ["devices/npu_smi.py", "devices/probe.py"]
WORDS = [
    *("|", "+----+", "====", "/", " / ", "NA", "N/A", "...", "%", "\x1b[32m", "\r\n", "\xa0", "²"),
    *("NPU", "NPU ID", "Chip", "Phy-ID", "Device", "Logic ID", "Name", "Health", "Bus-Id"),
    *("AICore(%)", "NPU Util", "Memory-Usage(MB)", "HBM-Usage(MB)", "DDR-Usage", "Process id"),
    *("OK", "Alarm", "0000:C1:00.0", "-8020", "507899", "liba.so: cannot open shared object"),
]
_TABLES = [
    """\
+---------------+--------------+---------------------------------------------+
| NPU   Name    | Health       | Power(W)   Temp(C)    Hugepages-Usage(page) |
| Chip  Phy-ID  | Bus-Id       | AICore(%)  Memory-Usage(MB)  HBM-Usage(MB)  |
+===============+==============+=============================================+
| 4     910B3   | OK           | 90.1       40         7    / 9              |
| 0     8       | 0000:C1:00.0 | 12         0    / 0          20000/ 65536   |
| 5     910B3   | Warning      | NA         41         7    / 9              |
| 0     9       | NA           |            0    / 0          3000 / 65536   |
+===============+==============+=============================================+
| NPU   Chip    | Process id   | Process name | Process memory(MB)           |
| 4     0       | 1234         | python       | 17000                        |
""",
    """\
| NPU  Name   | Health | Power(W) Temp(C)          |
| Chip Device | Bus-Id | AICore(%) Memory-Usage(MB) |
| 2144 310P3  | OK     | NA 50 |
| 1    3      | 0000:86:00.0 | 0 1500 / 21527 |
""",
    "| Health | NPU ID Chip ID | HBM-Usage(MB) AI Core(%) | Name |\n| OK | 3 1 | 1/2 5 | A 9X |\n",
]


def _cards(text):
    return unless_refused([Cause.UNAVAILABLE], parse_npu_smi, text)


def check(data):
    text = data.decode(errors="replace")
    cards = _cards(text)
    assert cards != []
    for card in cards or ():
        assert card.card >= 0 and (card.memory_free_mb or 0) >= 0
        json.dumps(card.as_json())
    assert _cards(f"$ npu-smi info\n{text}".replace("\n", "\r\n")) == cards or "\r" in text
    return cards


FORMS = [Form(check, [table.encode() for table in _TABLES])]
