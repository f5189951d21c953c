"""Step 2 of `norglm prepare`: train the tokenizer. Runs step 1 first if it is incomplete.

python data_prep/train_tokenizer.py corpus input='news/*.jsonl.gz' out=data/news
"""

import sys

from norglm.cli import main

if __name__ == "__main__":
    main(["prepare", "--until", "tokenizer", *sys.argv[1:]])
