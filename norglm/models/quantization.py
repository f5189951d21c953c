"""Imports bitsandbytes, where it is installed, before peft or TRL do.

On a CPU with bf16, importing it would download a kernel from the hub and run it. Only CPU inference uses that kernel.
"""

import importlib.util
import logging
import sys

IS_INSTALLED = importlib.util.find_spec("bitsandbytes") is not None

if IS_INSTALLED:
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    _kernels_module = sys.modules.pop("kernels", None)
    sys.modules["kernels"] = None  # type: ignore[assignment]  # Makes its import fail.
    try:
        importlib.import_module("bitsandbytes")
    finally:
        del sys.modules["kernels"]
        sys.modules |= {"kernels": _kernels_module} if _kernels_module else {}
