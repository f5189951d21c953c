"""Step 3 of `norglm prepare`: write the shards and the manifest. Runs any earlier step that is incomplete.

python data_prep/build_shards.py corpus input='news/*.jsonl.gz' out=data/news
"""

import sys

from norglm.cli import main

if __name__ == "__main__":
    main(["prepare", "--until", "shards", *sys.argv[1:]])
