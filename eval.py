"""The same as `octavo eval`. See `python eval.py --help`."""

from octavo.commands import main

if __name__ == "__main__":
    main("eval")
