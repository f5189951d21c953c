"""The choices of `norglm export`. The command line imports this module at startup."""

from typing import Literal

ExportFormat = Literal["hf", "gguf"]
ExportPrecision = Literal["fp32", "bf16", "f16", "q8_0"]
