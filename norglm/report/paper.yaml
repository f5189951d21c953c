# The scores in Liu et al. (2024), NLEBench+NorGLM, under this project's names for its tasks and its metric variants.
# Its Dist-4 is omitted, since it measures length.
conversation:
  table: 2
  data: NorGLM/NO-ConvAI2
  models: [NorGPT-369M, NorGPT-3B, NorLlama-3B, NorGPT-3B-continue, NorGPT-23B, NB-GPT-J-6B, GPT-3.5]
  scores:
    paper_bleu: [3.37, 4.14, 3.82, 3.63, 4.28, 3.87, 2.14]
    paper_rouge1: [16.94, 17.09, 15.20, 16.47, 16.72, 17.05, 10.82]
    paper_rougeL: [16.21, 16.33, 14.53, 15.73, 15.95, 16.26, 9.96]
    paper_mauve: [0.56, 0.87, 0.61, 0.71, 0.64, 0.68, 0.72]
summarization:
  table: 3
  data: NorGLM/NO-CNN-DailyMail
  models: [NorGPT-369M, NorGPT-3B, NorLlama-3B, NorGPT-3B-continue, NorGPT-23B, NorGPT-3B-RLHF, NB-GPT-J-6B, GPT-3.5]
  scores:
    paper_bleu: [2.38, 2.61, 0.68, 2.72, 1.90, 5.41, 4.35, 4.38]
    paper_rouge1: [20.97, 20.31, 12.32, 20.53, 22.44, 23.01, 25.64, 26.00]
    paper_rougeL: [19.68, 19.05, 11.56, 19.26, 21.13, 21.63, 24.25, 24.28]
    paper_mauve: [0.57, 0.62, 0.75, 0.64, 0.50, 21.03, 0.65, 4.38]
instruction:
  table: 13
  data: NbAiLab/norwegian-alpaca
  models: [NorGPT-369M, NorGPT-3B, NorLlama-3B, NorGPT-3B-continue, NorGPT-23B, NB-GPT-J-6B]
  scores:
    paper_bleu: [2.91, 2.16, 2.96, 2.18, 2.33, 2.99]
    paper_rouge1: [15.50, 15.22, 15.70, 15.36, 15.67, 16.10]
    paper_rougeL: [14.63, 14.43, 14.83, 14.53, 14.84, 14.89]
    paper_mauve: [1.45, 1.75, 1.58, 1.78, 1.82, 1.60]
    paper_perplexity: [9.83, 6.62, 9.90, 6.88, 6.15, 5.76]
boolq:
  table: 14
  data: NorGLM/NO-BoolQ
  models: [NorGPT-369M, NorGPT-3B, NorLlama-3B, NorGPT-3B-continue, NorGPT-23B, NB-GPT-J-6B]
  scores:
    accuracy: [58.6, 60.6, 56.2, 58.5, 63.2, 56.7]
    macro_f1: [47.8, 50.3, 49.0, 46.7, 52.5, 52.5]
qnli:
  table: 14
  data: NorGLM/NO-QNLI
  models: [NorGPT-369M, NorGPT-3B, NorLlama-3B, NorGPT-3B-continue, NorGPT-23B, NB-GPT-J-6B]
  scores:
    accuracy: [75.8, 76.4, 61.7, 76.9, 79.7, 84.1]
    macro_f1: [75.7, 76.3, 61.7, 76.8, 79.7, 84.1]
mrpc:
  table: 14
  data: NorGLM/NO-MRPC
  models: [NorGPT-369M, NorGPT-3B, NorLlama-3B, NorGPT-3B-continue, NorGPT-23B, NB-GPT-J-6B]
  scores:
    accuracy: [71.0, 68.8, 66.8, 69.5, 73.7, 71.7]
    macro_f1: [54.5, 46.1, 52.0, 55.1, 64.4, 66.6]
contain/summary:
  table: 4
  data: NorGLM/NO-Multi-QA-Sum
  models: [NorGPT-3B, NB-GPT-J-6B, NorGPT-23B, GPT-3.5]
  scores:
    paper_bleu: [0.43, 1.31, 1.30, 10.31]
    paper_rouge1: [10.71, 12.86, 18.36, 34.77]
    paper_rougeL: [9.46, 12.11, 17.12, 32.21]
    paper_mauve: [0.41, 6.02, 8.53, 77.83]
    paper_entailment: [71.43, 80.28, 77.46, 81.69]
contain/cot_summary:
  table: 4
  data: NorGLM/NO-Multi-QA-Sum
  models: [NorGPT-3B, NB-GPT-J-6B, NorGPT-23B, GPT-3.5]
  scores:
    paper_bleu: [0.38, 1.10, 1.01, 13.19]
    paper_rouge1: [7.91, 11.31, 16.37, 40.95]
    paper_rougeL: [7.51, 10.74, 14.77, 37.19]
    paper_mauve: [2.10, 8.13, 24.43, 85.08]
    paper_entailment: [75.00, 74.65, 78.87, 83.10]
not_contain/summary:
  table: 4
  data: NorGLM/NO-Multi-QA-Sum
  models: [NorGPT-3B, NB-GPT-J-6B, NorGPT-23B, GPT-3.5]
  scores:
    paper_bleu: [0.40, 1.33, 1.28, 9.60]
    paper_rouge1: [10.32, 13.36, 18.40, 34.14]
    paper_rougeL: [9.15, 12.73, 17.01, 31.20]
    paper_mauve: [0.41, 0.96, 3.38, 83.25]
    paper_entailment: [77.19, 82.32, 82.83, 87.12]
not_contain/cot_summary:
  table: 4
  data: NorGLM/NO-Multi-QA-Sum
  models: [NorGPT-3B, NB-GPT-J-6B, NorGPT-23B, GPT-3.5]
  scores:
    paper_bleu: [0.36, 0.99, 1.03, 11.70]
    paper_rouge1: [7.31, 10.98, 15.67, 38.57]
    paper_rougeL: [6.92, 10.40, 14.28, 35.47]
    paper_mauve: [0.57, 0.56, 0.94, 81.40]
    paper_entailment: [77.95, 82.58, 81.57, 87.12]
contain/answer:
  table: 5
  data: NorGLM/NO-Multi-QA-Sum
  models: [NorGPT-3B, NB-GPT-J-6B, NorGPT-23B, GPT-3.5]
  scores:
    paper_bleu: [1.88, 1.93, 1.55, 25.62]
    paper_rouge1: [7.55, 7.16, 11.57, 52.25]
    paper_rougeL: [7.04, 6.78, 10.49, 48.99]
    paper_mauve: [0.45, 0.65, 1.01, 41.79]
    paper_entailment: [73.65, 79.56, 76.60, 83.25]
contain/cot_answer:
  table: 5
  data: NorGLM/NO-Multi-QA-Sum
  models: [NorGPT-3B, NB-GPT-J-6B, NorGPT-23B, GPT-3.5]
  scores:
    paper_bleu: [1.84, 1.93, 1.69, 25.36]
    paper_rouge1: [9.15, 7.26, 14.45, 52.09]
    paper_rougeL: [8.51, 6.90, 13.05, 48.72]
    paper_mauve: [0.57, 0.42, 0.93, 51.16]
    paper_entailment: [74.88, 79.01, 77.83, 82.76]
not_contain/answer:
  table: 5
  data: NorGLM/NO-Multi-QA-Sum
  models: [NorGPT-3B, NB-GPT-J-6B, NorGPT-23B, GPT-3.5]
  scores:
    paper_bleu: [1.80, 1.92, 1.55, 24.70]
    paper_rouge1: [7.38, 7.19, 10.65, 50.77]
    paper_rougeL: [6.89, 6.77, 9.67, 47.40]
    paper_mauve: [0.51, 0.59, 0.95, 49.58]
    paper_entailment: [77.52, 80.90, 81.27, 85.78]
not_contain/cot_answer:
  table: 5
  data: NorGLM/NO-Multi-QA-Sum
  models: [NorGPT-3B, NB-GPT-J-6B, NorGPT-23B, GPT-3.5]
  scores:
    paper_bleu: [1.90, 1.89, 1.72, 24.45]
    paper_rouge1: [8.61, 7.09, 13.91, 50.44]
    paper_rougeL: [7.92, 6.67, 12.49, 46.99]
    paper_mauve: [0.46, 0.46, 0.72, 49.20]
    paper_entailment: [77.14, 81.16, 81.61, 85.61]
