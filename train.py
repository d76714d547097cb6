"""The same as `octavo train`. See `python train.py --help`.

octavo/commands/train.py reads the flags, octavo/training.py is the loop, and lm_core/training/step.py is the step.
"""

from octavo.commands import launch

if __name__ == "__main__":
    launch("train")
