"""Facts about the models that NorGLM's authors released, which their config files lack or state wrongly."""

import re

ENTAILMENT_MODEL = "NorGLM/Entailment"
ENTAILMENT_LABEL = "LABEL_1"
# `base_model_name_or_path` of these adapters is a directory on their authors' machine.
_BASE_IDS = {"NorGLM-369M/NorGLM-369M": "NorGLM/NorGPT-369M", "NorLlama_3B_HF": "NorGLM/NorLlama-3B"}


def get_base_id(adapter_location: str, configured_base: str) -> str:
    """Return the hub id of a released adapter's base, and `configured_base` for any other adapter."""
    match = re.fullmatch(r"(NorGLM/Nor(?:GPT|Llama)-\d+[MB](?:-continue)?)-\w+-peft", adapter_location)
    return match[1] if match else _BASE_IDS.get(configured_base, configured_base)


def get_licence(hub_id: str) -> str | None:
    return "cc-by-nc-sa-4.0" if re.match(r"norglm/nor(gpt|llama)-", hub_id, re.IGNORECASE) else None


def strip_speaker_labels(conversation: str) -> str:
    """Remove the first `Human:` and a final `Robot:`, which the released conversation prompt adds itself."""
    return re.sub(r"\A\s*Human:\s*|\s*Robot:\s*(\|\|\|(\\n)?\s*)?\Z", "", conversation)
