"""The backend for a local Hugging Face model. It selects each task's prediction method and defaults."""

from norglm.errors import UserError
from norglm.evaluate.backends.base import TaskPredictor
from norglm.evaluate.backends.huggingface_model import HuggingFaceModel
from norglm.evaluate.backends.predictors import GenerationPredictor, HeadPredictor, LabelLikelihoodPredictor
from norglm.evaluate.config import EvalTaskConfig
from norglm.io import files
from norglm.models.loading import is_encoder
from norglm.tasks import chat_template, labels
from norglm.tasks.chat_prompts import create_prompt_encoder
from norglm.tasks.config import SavedTask
from norglm.tasks.prompts import infer_answer_tokens

_ANSWER_LENGTH_FACTOR = 2  # The default token limit, as a multiple of `answer_tokens`.


class HuggingFaceBackend:
    def __init__(self, model: HuggingFaceModel, *, computes_perplexity: bool, uses_chat_template: bool | None) -> None:
        self.name = model.name
        self.fingerprint = model.fingerprint
        self.saved_task = model.saved_task
        self.chunk_size = model.chunk_size
        self.base_model = model.base_model
        self._model = model
        self._adapter = model.adapter
        self._computes_perplexity = computes_perplexity
        self._uses_chat_template = uses_chat_template

    def create_predictor(self, task: EvalTaskConfig, references: list[str]) -> TaskPredictor:
        finetuned_task = self.saved_task if self.saved_task and self.saved_task.matches_task(task) else None
        if finetuned_task:
            task = finetuned_task.apply_to_task(task)
        task = self.base_model.apply_max_length(task)

        if self._model.has_classification_head:
            if not task.label or (self.saved_task and not finetuned_task):
                raise UserError(f"{self.name} is a classifier for another task. Select the tasks with only=.")
            if task.choices or task.num_fewshot:
                key = task.key_prefix + ("choices" if task.choices else "num_fewshot")
                raise UserError(f"{key} needs a causal language model, but {self.name} has a classification head.")
            return self._create_head_predictor(task, finetuned_task)
        config = self.base_model.config
        if is_encoder(config) or config.is_encoder_decoder:
            raise UserError(
                f"{self.name} is a {config.model_type} model with no classification head. Use a causal model."
            )
        if self._adapter:
            self._adapter.check_base_model(self.base_model, ())
        if task.label:
            return self._create_likelihood_predictor(task)
        return self._create_generation_predictor(task, finetuned_task, references)

    def unload_model(self) -> None:
        self._model.unload_model()

    def _create_head_predictor(self, task: EvalTaskConfig, finetuned_task: SavedTask | None) -> TaskPredictor:
        config_class_names = [name for _, name in sorted((self.base_model.config.id2label or {}).items())]
        if finetuned_task:
            head_class_names = finetuned_task.task.class_names
        elif self._adapter:
            head_class_names = task.class_names
        else:
            head_class_names = config_class_names

        # A head whose outputs have no names is assumed to have the task's class order.
        placeholder_names = [f"LABEL_{index}" for index in range(len(task.class_names))]
        if not finetuned_task and (self._adapter or config_class_names == placeholder_names):
            label_index = {labels.normalize_label(name): index for index, name in enumerate(head_class_names)}
            method = f"head, taken to give {' then '.join(task.class_names)}"
        else:
            label_index = labels.build_label_index(task)
            method = "head"

        for name in head_class_names:
            if labels.normalize_label(name) not in label_index:
                raise UserError(f"{self.name} has the class {name}. Add it as an alias in {task.key_prefix}labels.")
        if self._adapter:
            self._adapter.check_base_model(self.base_model, head_class_names)
        class_indices = [label_index[labels.normalize_label(name)] for name in head_class_names]
        predictor = HeadPredictor(self._model, task, head_class_names, class_indices)
        return TaskPredictor(task, method, predictor.predict_examples)

    def _create_likelihood_predictor(self, task: EvalTaskConfig) -> TaskPredictor:
        prompt = task.question or (task.prompt if task.choices else f"{task.prompt}\nSvar:")
        question_task = task.model_copy(update={"prompt": prompt, "answer": task.label, "label": None})
        method = "label likelihoods"
        if self._should_wrap_prompt(question_task):
            question_task = self._wrap_prompt(question_task)
            method += ", in the chat template"
        predictor = LabelLikelihoodPredictor(self._model, task, question_task)
        return TaskPredictor(task, method, predictor.predict_examples)

    def _create_generation_predictor(
        self, task: EvalTaskConfig, finetuned_task: SavedTask | None, references: list[str]
    ) -> TaskPredictor:
        is_wrapped = not (finetuned_task or task.is_chat) and self._should_wrap_prompt(task)
        task = self._resolve_generation_settings(
            self._wrap_prompt(task) if is_wrapped else task, finetuned_task, references
        )
        if task.is_chat or (is_wrapped and self._model.uses_chat_template):
            # A chat model ends its own turn, and a stop string would truncate a reply after its opening line.
            task = task.model_copy(update={"stop": []})
        is_released_conversation = task.released_prompt and task.name == "conversation" and not finetuned_task
        predictor = GenerationPredictor(
            self._model,
            task,
            computes_perplexity=self._computes_perplexity,
            strips_speaker_labels=is_released_conversation and not self._model.input_rules.keeps_speaker_labels,
        )
        if not self._adapter:  # An adapter may add embeddings, which `check_base_model` covers.
            self.base_model.check_token_id(self.base_model.tokenizer.eos_token_id)

        method = "greedy decoding"
        if task.uses_chat_template:  # The prompt does not contain the template, so this adds it to the fingerprint.
            method += f", in the chat template {files.hash_values(self.base_model.tokenizer.chat_template)[:8]}"
        elif is_wrapped:
            method += ", in the chat template"
        if self._computes_perplexity:
            method += ", with perplexity"
        if len(self._model.eos_token_ids) > 1:
            method += f", with {len(self._model.eos_token_ids)} EOS tokens"
        return TaskPredictor(task, method, predictor.predict_examples)

    def _resolve_generation_settings(
        self, task: EvalTaskConfig, finetuned_task: SavedTask | None, references: list[str]
    ) -> EvalTaskConfig:
        if task.new_tokens and not task.answer_tokens:
            answer_tokens = max(min(task.new_tokens, (task.max_tokens or 0) // 2), 1)
            task = task.model_copy(update={"answer_tokens": answer_tokens})
        task = infer_answer_tokens(task, references, self.base_model.tokenizer, create_prompt_encoder)

        if finetuned_task:
            default_new_tokens = finetuned_task.longest_answer
        else:
            default_new_tokens = _ANSWER_LENGTH_FACTOR * (task.answer_tokens or 0)
        # An adapter from another program is assumed to be fine-tuned on this task.
        emits_eos_token = finetuned_task or (self._adapter and not self.saved_task)
        stop_strings = [] if emits_eos_token else task.stop
        return task.model_copy(update={"new_tokens": task.new_tokens or default_new_tokens, "stop": stop_strings})

    def _should_wrap_prompt(self, task: EvalTaskConfig) -> bool:
        """The task's own setting has precedence over the recipe's, and that over the kind of model."""
        for setting in (task.chat_template, self._uses_chat_template):
            if setting is not None:
                return setting
        return self._model.uses_chat_template and chat_template.can_wrap_prompt(task, self.base_model.tokenizer)

    def _wrap_prompt(self, task: EvalTaskConfig) -> EvalTaskConfig:
        """Store the template in the prompt, so that it is part of the predictions' fingerprint."""
        if task.num_fewshot:  # The number of turns depends on how many examples fit.
            return task.model_copy(update={"chat_template": True})
        prompt = chat_template.wrap_prompt(task.prompt, self.base_model.tokenizer)
        return task.model_copy(update={"prompt": prompt, "chat_template": None})
