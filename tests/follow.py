"""Follows a page of the docs as a reader would: `python -m tests.follow PAGE`, in a copy of the repository.

Shell blocks share their variables and their folder, and Python blocks share their names.
"""

import re
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

from markdown_it import MarkdownIt

# The commands that do not run as printed, since they never end, take hours, or would change this installation.
STAND_INS = """
tensorboard() { command python -m tests.follow --tensorboard "$@"; }
pip() { [[ $1 == install ]]; }
make() { if [[ $1 == train ]]; then command make -o .venv/has-octavo "$@"; else command make --dry-run "$@"; fi; }
python() {
  if [[ "$*" =~ ^-m\\ (benchmarks|studies)\\. ]]; then command python -m tests.follow --flags "$@"
  elif [[ "$*" =~ ^-m\\ (pip|venv|pytest) ]]; then command python -m "$2" --help > /dev/null
  else command python "$@"; fi
}
"""
ELSEWHERE = re.compile(
    r"gs://|https?://(?!huggingface\.co/|localhost\b|127\.)|\b(?!127\.)\d+(\.\d+){3}\b|\b(gcloud|ssh|srun|sbatch)\b"
)
"""A page that names another machine, other than the model hub, is not started."""


def blocks(page):
    """The line, the language and the code of each block that must run."""
    fences = [token for token in MarkdownIt().parse(page.read_text(encoding="utf-8")) if token.type == "fence"]
    found = [(fence.map[0] + 1, fence.info.strip(), fence.content) for fence in fences]
    return [block for block in found if block[1] in ("sh", "bash", "shell", "python", "py")]


def follow(page):
    for line, _, code in blocks(page):
        if address := ELSEWHERE.search(re.sub(r"(?m)(^|\s)#.*", "", code)):
            sys.exit(f"{page}:{line} would reach another machine ({address[0]}). Make it a `text` block.")
    state, names = Path(".venv/shell-state").absolute(), {"__name__": "__main__"}
    state.write_text("")
    for line, language, code in blocks(page):
        print(f"--- {page}:{line}", flush=True)
        if language in ("python", "py"):
            exec(compile("\n" * line + code, str(page), "exec"), names)
            for function in re.findall(r"(?m)^def (get_config|get_sweep)\(\)", code):
                names[function]()
        else:
            start = f"{STAND_INS}source '{state}'; set -o allexport -o errexit -o pipefail -o verbose"
            end = f"""{{ export -p; printf 'cd %q' "$PWD"; }} > '{state}'"""
            if subprocess.run(["bash", "-c", f"{start}\n{code}\n{end}"]).returncode:
                sys.exit(f"The block at {page}:{line} failed.")


def try_tensorboard(*flags):
    """Starts it, waits until it lists a run, and stops it."""
    command = [sys.executable, "-m", "tensorboard.main", *flags, "--host=127.0.0.1", "--port=0", "--load_fast=false"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            address = next(found[0] for line in server.stderr if (found := re.search(r"http://127.0.0.1:\d+", line)))
            deadline = time.monotonic() + 60
            while urllib.request.urlopen(f"{address}/data/runs", timeout=60).read() == b"[]":
                assert time.monotonic() < deadline, "TensorBoard found no run."
                time.sleep(0.2)
        finally:
            server.kill()


def check_flags(option, module, *arguments):
    """The module's help must list every flag that the page passes to it."""
    text = subprocess.run([sys.executable, option, module, "--help"], stdout=subprocess.PIPE, text=True, check=True)
    known = re.findall(r"--[\w.]+", re.sub(r"(?<=\w)-", "_", text.stdout))
    for flag in (argument.partition("=")[0] for argument in arguments if argument.startswith("--")):
        assert re.sub(r"(?<=\w)-", "_", flag) in known, f"{module} has no {flag}."


if __name__ == "__main__":
    first, *rest = sys.argv[1:]
    del sys.argv[1:]
    if rest or first.startswith("--"):
        {"--tensorboard": try_tensorboard, "--flags": check_flags}[first](*rest)
    else:
        follow(Path(first).absolute())
