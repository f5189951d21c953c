# NLEBench. Set model=, and only=[...] to select tasks. See docs/evaluation.md.
stage: evaluate
out: runs/nlebench

tasks:
  conversation:
    name: conversation
    data: NorGLM/NO-ConvAI2
    new_tokens: 64
  summarization:
    name: summarization
    data: NorGLM/NO-CNN-DailyMail
    new_tokens: 200
    stop: "\n\n"
    source: article
  instruction:
    name: instruction
    data: NbAiLab/norwegian-alpaca      # The last 20% is the test split.
    new_tokens: 200
    stop: "\nOppgave:"
    no_repeat: 2                        # As in the paper.
  culture:
    name: instruction
    data: NorGLM/NO-Alpaca-Plus
    file: instruction_culture.csv
    new_tokens: 200
    stop: "\nOppgave:"
    no_repeat: 2
  expressions:
    name: instruction
    data: NorGLM/NO-Alpaca-Plus
    file: instruction_special_expression.csv
    new_tokens: 200
    stop: "\nOppgave:"
    no_repeat: 2

  # A model without a classification head is prompted with `question`, and predicts the most likely of `label_words`.
  boolq:
    name: boolq
    data: NorGLM/NO-BoolQ
    split: validation
    question: "{passage}\n\nSpørsmål: {question}\nSvar ja eller nei:"
    label_words: [nei, ja]
  qnli:
    name: qnli
    data: NorGLM/NO-QNLI
    split: validation
    question: "{premise}\n{hypothesis}\n\nSpørsmål: Svarer setningen på spørsmålet?\nSvar ja eller nei:"
    label_words: [nei, ja]
  mrpc:
    name: mrpc
    data: NorGLM/NO-MRPC
    split: validation
    question: "Setning 1: {text_a}\nSetning 2: {text_b}\n\nSpørsmål: Betyr de det samme?\nSvar ja eller nei:"
    label_words: [nei, ja]

  contain:
    name: multi_qa
    data: NorGLM/NO-Multi-QA-Sum
    file: data_contain.csv
    new_tokens: 200
    stop: "\n\n"
    source: article
  not_contain:
    name: multi_qa
    data: NorGLM/NO-Multi-QA-Sum
    file: data_not_contain.csv
    new_tokens: 200
    stop: "\n\n"
    source: article

mauve:
  featurizer: sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2
  # paper_featurizer: openai-community/gpt2-large     # For paper_mauve. It is 3 GB, and English.
# entailment:
#   model: NorGLM/Entailment                          # The paper's classifier. Any NLI model or run also works.
