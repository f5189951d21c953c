"""Step 1 of `norglm prepare`: read, clean, filter and deduplicate the documents.

python data_prep/filter_corpus.py corpus input='news/*.jsonl.gz' out=data/news
"""

import sys

from norglm.cli import main

if __name__ == "__main__":
    main(["prepare", "--until", "filter", *sys.argv[1:]])
