"""Each module here is a family of cases, with these names:

`generate(rng, repository, count)` fills a `Repository`, and returns `count` of `Case`.
`FLAGS` go to both servers. They must let the server become ready.
`LISTED` has each `Difference` that we accept.
"""

import importlib
import pkgutil

NAMES = [module.name for module in pkgutil.iter_modules(__path__)]


def family_named(name):
    return importlib.import_module(f"{__name__}.{name}")
