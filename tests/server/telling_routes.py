"""`npu-serving`, with one more route that tells which others the running server has.

It is posted paths to try, since those with a part that varies are found and never listed.
"""

import json
import sys

from npu_serving.cli.main import main
from npu_serving.server.reports import Reports

_add_usual = Reports.add_to


def _add_to(reports, routes):
    def tell(call):
        found = {path: methods for path, methods in routes.http.items() if path != b"/routes"}
        for path in map(str.encode, json.loads(bytes(call.body))):
            found.setdefault(path, next(filter(None, (find(path) for find in routes.finders)), ()))
        pairs = [[method.decode(), path.decode()] for path in found for method in found[path]]
        call.respond(json.dumps(pairs).encode())

    _add_usual(reports, routes)
    routes.http[b"/routes"] = {b"POST": tell}


if __name__ == "__main__":
    Reports.add_to = _add_to
    sys.exit(main())
