"""`npu-serving`, which prints the RPC methods that it served as it ends."""

import sys

from npu_serving.cli.main import main
from npu_serving.transport.routes import Routes

if __name__ == "__main__":
    tables, make = [], Routes.__init__
    Routes.__init__ = lambda routes: tables.append(routes) or make(routes)
    status = main()
    for routes in tables:
        print(*(f"RPC {path}" for path in routes.rpc), sep="\n")
        print(*(f"RPC {path} stream" for path in routes.streams), sep="\n")
    sys.exit(status)
