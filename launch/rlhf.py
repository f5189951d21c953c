"""Run RL on every GPU: accelerate launch launch/rlhf.py rlhf_chat [key=value ...]"""

import sys

from norglm.cli import main

if __name__ == "__main__":
    main(["rlhf", *sys.argv[1:]])
