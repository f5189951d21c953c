"""The sequence classifiers that transformers lacks for Gemma 4. RLHF needs one as its reward model."""

from transformers import Gemma4PreTrainedModel, Gemma4TextConfig, Gemma4UnifiedPreTrainedModel, Gemma4UnifiedTextConfig
from transformers.modeling_layers import GenericForSequenceClassification


class Gemma4TextForSequenceClassification(GenericForSequenceClassification, Gemma4PreTrainedModel):
    config_class = Gemma4TextConfig


class Gemma4UnifiedTextForSequenceClassification(GenericForSequenceClassification, Gemma4UnifiedPreTrainedModel):
    config_class = Gemma4UnifiedTextConfig


CLASSES = {
    "gemma4_text": Gemma4TextForSequenceClassification,
    "gemma4_unified_text": Gemma4UnifiedTextForSequenceClassification,
}
