"""The same as `octavo eval`. See `python eval.py --help`."""

from octavo.commands import launch

if __name__ == "__main__":
    launch("eval")
