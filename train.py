"""The same as `octavo train`. See `python train.py --help`."""

from octavo.commands import launch

if __name__ == "__main__":
    launch("train")
