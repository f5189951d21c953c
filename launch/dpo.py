"""Run DPO on every GPU: accelerate launch launch/dpo.py [RECIPE] [key=value ...]"""

import sys

from norglm.cli import main

if __name__ == "__main__":
    main(["dpo", *sys.argv[1:]])
