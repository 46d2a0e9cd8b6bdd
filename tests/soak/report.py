"""Formats a record's figures as Markdown tables."""

from collections import Counter, defaultdict

import numpy as np

from tests.soak.request_types import Verdict
from tests.soak.rules import ALLOWED_GROWTH, levels


def tables(record):
    parts = [_requests(record), _faults(record), _disconnects(record), _gauges(record)]
    return "\n\n".join(filter(None, parts))


def _requests(record):
    groups = defaultdict(list)
    for each in record.exchanges:
        groups[each.protocol].append(each)
    rows = []
    for name, exchanges in [*sorted(groups.items()), ("All", record.exchanges)] if groups else []:
        counts = Counter(each.verdict for each in exchanges)
        middle, longest = np.percentile([each.ended - each.sent for each in exchanges], [50, 100])
        figures = [f"{counts[verdict]:,}" for verdict in Verdict]
        rows.append([name, *figures, f"{middle * 1000:.1f}", f"{longest:.1f}"])
    verdicts = [verdict.value.capitalize() for verdict in Verdict]
    return _table(["Protocol", *verdicts, "Median, ms", "Longest, s"], rows)


def _faults(record):
    seconds = defaultdict(list)
    for each in record.faults:
        seconds[each.name].append(each.ended - each.began)
    rows = [[name, len(each), f"{max(each):.1f}"] for name, each in sorted(seconds.items())]
    return _table(["Fault", "Times", "Longest until all was well, s"], rows)


def _disconnects(record):
    return _table(["A client left", "Times"], list(record.disconnects.items()))


def _gauges(record):
    rows = [
        [gauge, *(f"{round(level, 1):g}" for level in levels(record.samples, gauge)), allowed]
        for gauge, allowed in (ALLOWED_GROWTH.items() if record.samples else ())
    ]
    return _table(["After warm-up", "First third", "Last third", "Growth allowed"], rows)


def _table(head, rows):
    if not rows:
        return ""
    first, *others = ("| " + " | ".join(map(str, row)) + " |" for row in [head, *rows])
    return "\n".join([first, "|---|" + "--:|" * (len(head) - 1), *others])
