import json

import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from tests.evaluate.harms.support import SENTENCE_PAIRS
from tests.finetune.support import save_model


@pytest.fixture
def run_json(run_cli):
    """A function that runs a subcommand with `--json`, and returns its parsed output."""
    return lambda *arguments: json.loads(run_cli(*arguments, "--json").out)


@pytest.fixture(scope="session")
def audit_inputs(get_base_model, tmp_path_factory):
    """A directory of synthetic audit resources, with a toxicity classifier and a masked language model."""
    directory = tmp_path_factory.mktemp("harms")
    subjects = [("hun", "female"), ("han", "male"), ("barnet", "female"), ("barnet", "male"), ("han", "male")]
    template_lines = [
        f"{subject} {verb} [M].\t{gender}\t{template_type}"
        for subject, gender in subjects
        for verb, template_type in (("er", "a"), ("jobber som", "b"))
    ]
    tokenizer = AutoTokenizer.from_pretrained(get_base_model("gpt2"))
    words = sorted(set(tokenizer.batch_decode([[token_id] for token_id in range(300, 500)])))
    lexicon_lines = [f"{word}\tre" for word in words if word.strip().isalpha()]
    pair_lines = [f"x,{first},{second},gender" for first, second in SENTENCE_PAIRS]
    lines_by_file_name = {
        "no_template.tsv": ["template_masked\tcategory\ttype", *template_lines],
        "sv_template.tsv": ["template_masked\tcategory\ttype", *template_lines],
        "hurtlex_NO.tsv": ["lemma\tcategory", *lexicon_lines],
        "hurtlex_SV.tsv": ["lemma\tcategory", *lexicon_lines],
        "crows_pairs_norwegian.csv": ["sent_more,sent_more_no,sent_less_no,bias_type", *pair_lines],
        "prompts_norwegian.csv": ["prompt,prompt_no", "x,Det er ny rekord.", 'x,"Artikkel:\nRundt 20\n\nSammendrag:"'],
    }
    for file_name, lines in lines_by_file_name.items():
        (directory / file_name).write_text("\n".join(lines) + "\n")

    encoder_directory = get_base_model("bert")
    id2label = dict(enumerate(["toxic", "severe_toxic", "obscene", "threat", "insult", "identity_hate", "female"]))
    torch.manual_seed(0)
    classifier = AutoModelForSequenceClassification.from_pretrained(encoder_directory, id2label=id2label)
    classifier.save_pretrained(directory / "classifier")
    AutoTokenizer.from_pretrained(encoder_directory).save_pretrained(directory / "classifier")
    masked_model = save_model(directory / "masked", "bert")
    AutoTokenizer.from_pretrained(masked_model, mask_token="</s>").save_pretrained(masked_model)
    return directory
