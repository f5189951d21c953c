"""Writes a GGUF file for llama.cpp, with one tensor in memory at a time."""

import math
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType, LlamaFileType

from norglm.errors import UserError
from norglm.export import gguf_architecture
from norglm.export.gguf_architecture import TensorSpec, UnsupportedModelError
from norglm.export.gguf_card import CARD_KEY
from norglm.export.gguf_vocabulary import add_vocabulary
from norglm.io import files
from norglm.models.rounding import round_stochastically
from norglm.tokenizer.llama_cpp import UnsupportedTokenizerError

_TYPES_BY_PRECISION = {
    "fp32": (GGMLQuantizationType.F32, LlamaFileType.ALL_F32),
    "f16": (GGMLQuantizationType.F16, LlamaFileType.MOSTLY_F16),
    "bf16": (GGMLQuantizationType.BF16, LlamaFileType.MOSTLY_BF16),
    "q8_0": (GGMLQuantizationType.Q8_0, LlamaFileType.MOSTLY_Q8_0),
}
_DTYPES = {
    GGMLQuantizationType.F32: torch.float32,
    GGMLQuantizationType.F16: torch.float16,
    GGMLQuantizationType.BF16: torch.bfloat16,
}
_CHUNK_ELEMENT_COUNT = 2**20


@dataclass(frozen=True)
class CausalModel:
    """A model whose weights are read on demand."""

    location: str
    """The model's path or hub id, for error messages."""
    config: Any
    tokenizer: Any
    eos_token_ids: list[int]
    read_weight: Callable[[str], torch.Tensor]
    """Returns a parameter's values, given its name in transformers."""
    card: str = ""
    """The text of the model card, if there is one."""


def write_gguf(model: CausalModel, path: Path, precision: str | None = None) -> None:
    """Write `model` to `path` atomically. `precision` defaults to `bf16` for a model in bf16, and to `f16`."""
    try:
        _write_file(model, path, precision or ("bf16" if model.config.dtype == torch.bfloat16 else "f16"))
    except UnsupportedModelError as error:
        raise UserError(f"{model.location} cannot be exported as GGUF: {error}.") from None
    except UnsupportedTokenizerError as error:
        raise UserError(
            f"The tokenizer of {model.location} cannot be represented exactly in GGUF: {error}. To replace it, "
            "prepare a corpus with a new tokenizer, and run `norglm pretrain continue` from this model on it."
        ) from None


def _write_file(model: CausalModel, path: Path, precision: str) -> None:
    config = model.config
    gguf_architecture.check_config(config)
    matrix_type, file_type = _TYPES_BY_PRECISION[precision]
    writer = gguf.GGUFWriter(None, gguf.MODEL_ARCH_NAMES[gguf_architecture.ARCHITECTURES[config.model_type]])
    writer.add_name(path.stem)
    writer.add_type(gguf.GGUFType.MODEL)
    writer.add_file_type(file_type)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_string(CARD_KEY, model.card)  # It omits an empty string.
    gguf_architecture.add_hyperparameters(writer, config)
    add_vocabulary(writer, model.tokenizer, config.vocab_size, model.eos_token_ids)

    tensors = gguf_architecture.list_tensors(config, model.read_weight)
    tensor_types = [_select_type(tensor, matrix_type) for tensor in tensors]
    for tensor, tensor_type in zip(tensors, tensor_types, strict=True):
        byte_shape = gguf.quant_shape_to_byte_shape(tensor.shape, tensor_type)
        writer.add_tensor_info(tensor.name, byte_shape, np.dtype(np.uint8), math.prod(byte_shape), tensor_type)
    with files.write_atomically(path) as temporary_path, closing(writer):
        writer.write_header_to_file(temporary_path)
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for tensor, tensor_type in zip(tensors, tensor_types, strict=True):
            writer.write_tensor_data(_encode_tensor(tensor, tensor_type))


def _select_type(tensor: TensorSpec, matrix_type: GGMLQuantizationType) -> GGMLQuantizationType:
    """llama.cpp's element-wise operations need fp32, and a quantized row must consist of complete blocks."""
    if len(tensor.shape) == 1 or tensor.name == "position_embd.weight":
        return GGMLQuantizationType.F32
    block_size, _ = gguf.GGML_QUANT_SIZES[matrix_type]
    return GGMLQuantizationType.F16 if tensor.shape[-1] % block_size else matrix_type


@torch.no_grad()
def _encode_tensor(tensor: TensorSpec, tensor_type: GGMLQuantizationType) -> np.ndarray:
    """Return the bytes of `tensor`. It is converted in chunks, so that no second copy is in fp32."""
    rows = torch.atleast_2d(tensor.read_values())
    encoded_rows = np.empty(gguf.quant_shape_to_byte_shape(rows.shape, tensor_type), np.uint8)
    chunk_size = math.ceil(_CHUNK_ELEMENT_COUNT / rows.shape[1])
    dtype = _DTYPES.get(tensor_type, torch.float32)
    for start in range(0, len(rows), chunk_size):
        chunk = round_stochastically(rows[start : start + chunk_size], dtype, f"{tensor.name}:{start}").contiguous()
        if not chunk.isfinite().all():
            raise UnsupportedModelError(
                f"{tensor.name} has values that are not finite in {tensor_type.name}. "
                "If the model has not diverged, use --precision bf16"
            )
        is_quantized = tensor_type not in _DTYPES
        encoded_chunk = gguf.quantize(chunk.numpy(), tensor_type) if is_quantized else chunk.view(torch.uint8).numpy()
        encoded_rows[start : start + chunk_size] = encoded_chunk
    return encoded_rows
