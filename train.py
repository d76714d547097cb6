"""The same as `octavo train`. See `python train.py --help`."""

from octavo.commands import main

if __name__ == "__main__":
    main("train")
