"""`octavo lm_eval`: lm-evaluation-harness's own command, which then knows `--model octavo`."""

import importlib
import importlib.util
import sys

from lm_core.errors import require


def main(arguments: list[str]) -> None:
    require(importlib.util.find_spec("lm_eval"), "This needs lm-evaluation-harness: pip install 'octavo[lm-eval]'.")
    importlib.import_module("octavo.lm_eval")
    sys.argv = ["octavo lm_eval", *arguments]
    importlib.import_module("lm_eval.__main__").cli_evaluate()
