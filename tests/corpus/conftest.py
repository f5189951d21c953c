import pytest

from tests.corpus.support import make_articles, write_jsonl


@pytest.fixture
def run_prepare(run_cli, tmp_path, monkeypatch):
    """A function that runs `norglm prepare` in a directory with raw/news-{0,1}.jsonl, which have 100 articles each."""
    monkeypatch.chdir(tmp_path)
    for index in range(2):
        write_jsonl(f"raw/news-{index}.jsonl", make_articles(100 * index, 100 * index + 100))

    def run_subcommand(*arguments, expected_status=0, recipe="corpus"):
        overrides = ["out=data", "tokenizer.vocab_size=400", "workers=1"]
        if recipe == "corpus" and not any(argument.startswith(("input=", "sources.")) for argument in arguments):
            overrides.append("input=raw/news-*.jsonl")
        return run_cli("prepare", recipe, *overrides, *arguments, expected_status=expected_status)

    return run_subcommand
