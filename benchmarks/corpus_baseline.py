"""The steps of `norglm prepare` in datatrove, as FineWeb-2 runs them but with its fastest options.

Words are split by a regular expression and not by spaCy, which is far slower. Languages are identified by CLD2,
since fastText's models need a download. Workers are forked, and the files between the stages are not compressed.
"""

import json
import re
import sys
from pathlib import Path

import numpy as np
import pycld2
from datatrove.executor import LocalPipelineExecutor
from datatrove.io import open_file
from datatrove.pipeline.decont import NGramsDecontConfig, NGramsDecontFilter
from datatrove.pipeline.dedup import minhash
from datatrove.pipeline.filters import FineWebQualityFilter, GopherQualityFilter, GopherRepetitionFilter, LambdaFilter
from datatrove.pipeline.formatters import FTFYFormatter, PIIFormatter
from datatrove.pipeline.readers import JsonlReader
from datatrove.pipeline.tokens import DocumentTokenizer
from datatrove.pipeline.writers import JsonlWriter, ParquetWriter
from datatrove.utils.hashing import create_hash_func
from datatrove.utils.text import TextNormConfig, ngrams, simplify_text
from datatrove.utils.word_tokenizers import WordTokenizer

from norglm.corpus.text import quality


class RegexWordTokenizer(WordTokenizer):
    word_tokenize = re.compile(r"\w+(?:[-'’.]\w+)*|\.+|[^\w\s]").findall
    sent_tokenize = span_tokenize = None

    # datatrove caches the last few splits by their arguments, so that three filters share one.
    def __hash__(self):
        return 0

    def __eq__(self, other):
        return isinstance(other, RegexWordTokenizer)


WORD_TOKENIZER = RegexWordTokenizer()
NORMALIZATION = TextNormConfig(norm_unicode_diacritics=False, norm_numbers=False)  # As in norglm.


def build_filters(profile, language):
    get_threshold = quality.resolve_thresholds(profile, language, {}, is_listed=False).get
    return [
        GopherRepetitionFilter(
            dup_line_frac=get_threshold("repeated_lines"),
            dup_para_frac=None,
            dup_line_char_frac=None,
            dup_para_char_frac=None,
            top_n_grams=[(n, get_threshold(f"top_{n}gram")) for n in range(2, 5)],
            dup_n_grams=[(n, get_threshold(f"repeated_{n}grams")) for n in range(5, 11)],
            language=WORD_TOKENIZER,
        ),
        FineWebQualityFilter(
            line_punct_thr=get_threshold("unpunctuated_lines", 0),
            stop_chars=(".", "!", "?", "…"),
            short_line_thr=999,
            char_duplicates_ratio=get_threshold("repeated_line_characters"),
            new_line_ratio=get_threshold("many_newlines", 999),
            language=WORD_TOKENIZER,
        ),
        GopherQualityFilter(
            min_doc_words=get_threshold("too_short"),
            max_doc_words=get_threshold("too_long"),
            min_avg_word_length=get_threshold("short_words"),
            max_avg_word_length=get_threshold("long_words"),
            max_symbol_word_ratio=get_threshold("many_hashes"),
            max_bullet_lines_ratio=get_threshold("bullet_lines"),
            max_ellipsis_lines_ratio=get_threshold("ellipsis_lines"),
            max_non_alpha_words_ratio=get_threshold("few_letters"),
            min_stop_words=get_threshold("few_stop_words"),
            stop_words=quality.STOP_WORDS[language].split(),
            language=WORD_TOKENIZER,
        ),
    ]


def build_document_filter(profile):
    filters = {language: build_filters(profile, language) for language in quality.STOP_WORDS}

    def is_accepted(document):
        document.text = "\n".join(line.rstrip() for line in document.text.split("\n")).strip()
        if profile == "library":
            document.text = re.sub(r"-\n(?=[a-zæøå])", "", document.text)
        try:
            language_code = pycld2.detect(document.text, isPlainText=True, bestEffort=True)[2][0][1]
        except pycld2.error:
            return False
        language = {"no": "nb"}.get(language_code, language_code)
        return language in filters and all(rule.filter(document) is True for rule in filters[language])

    return LambdaFilter(is_accepted)


def index_benchmarks(paths, config, directory):
    """datatrove's own indexer reads only lighteval's tasks."""
    texts = set()
    hash_text = create_hash_func(config.hash_config)
    for path in paths:
        with open_file(path, "rt", compression="infer") as file:
            texts |= {value for line in file for value in json.loads(line).values() if isinstance(value, str)}
    words = (WORD_TOKENIZER.word_tokenize(simplify_text(text, config.norm_config)) for text in texts)
    hashes = {hash_text(" ".join(gram)) for text in words for gram in ngrams(text, config.n_grams)}
    directory.mkdir(parents=True)
    np.array(list(hashes), config.hash_config.np_descr).tofile(directory / "benchmarks.index.hashes")


def main(input_directory, output_directory, profile, tokenizer, workers, *benchmarks):
    output_directory = Path(output_directory)
    file_count = len(list(Path(input_directory).iterdir()))
    minhash_config = minhash.MinhashConfig(norm_config=NORMALIZATION)
    decontamination_config = NGramsDecontConfig(13, norm_config=NORMALIZATION)
    index_benchmarks(benchmarks, decontamination_config, output_directory / "index")
    stages = [
        (
            file_count,
            JsonlReader(input_directory, add_file_path=False),
            FTFYFormatter(),
            PIIFormatter(),
            build_document_filter(profile),
            JsonlWriter(f"{output_directory}/filtered", compression=None),
            minhash.MinhashDedupSignature(f"{output_directory}/signatures", minhash_config, WORD_TOKENIZER),
        ),
        (
            minhash_config.num_buckets,
            minhash.MinhashDedupBuckets(
                f"{output_directory}/signatures", f"{output_directory}/buckets", config=minhash_config
            ),
        ),
        (
            1,
            minhash.MinhashDedupCluster(
                f"{output_directory}/buckets", f"{output_directory}/duplicates", minhash_config
            ),
        ),
        (
            file_count,
            JsonlReader(f"{output_directory}/filtered", add_file_path=False),
            minhash.MinhashDedupFilter(f"{output_directory}/duplicates"),
            NGramsDecontFilter(f"{output_directory}/index", decontamination_config, language=WORD_TOKENIZER),
            ParquetWriter(
                f"{output_directory}/documents", adapter=lambda _, document: {"id": document.id, "text": document.text}
            ),
            DocumentTokenizer(
                f"{output_directory}/shards", tokenizer, eos_token="<|endoftext|>", shuffle_documents=False
            ),
        ),
    ]
    for index, (tasks, *pipeline) in enumerate(stages):
        logs = f"{output_directory}/logs/{index}"
        LocalPipelineExecutor(pipeline, tasks, min(int(workers), tasks), logs, start_method="fork").run()


if __name__ == "__main__":
    main(*sys.argv[1:])
