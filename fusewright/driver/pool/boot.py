"""The script that starts a build server.

`fusewright/__init__.py` imports PyTorch, which takes longer than a build. So here it only runs if
a backend asks for one of its names.
"""

import gc
import importlib.util
import os
import sys
from typing import Any


def _defer_package() -> None:
    here = os.path.dirname(__file__)
    init = os.path.normpath(os.path.join(here, "..", "..", "__init__.py"))
    spec = importlib.util.spec_from_file_location("fusewright", init)
    assert spec is not None and spec.loader is not None
    package, loader = importlib.util.module_from_spec(spec), spec.loader

    def on_first_use(name: str) -> Any:
        if name.startswith("_") and name != "__version__":
            raise AttributeError(name)
        del package.__getattr__
        loader.exec_module(package)
        return getattr(package, name)

    vars(package)["__getattr__"] = on_first_use
    sys.modules["fusewright"] = package


if __name__ == "__main__":
    # The server only imports, and a worker only lives for one build.
    gc.disable()
    _defer_package()
    from fusewright.driver.pool.server import main

    main()
