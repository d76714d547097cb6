"""A run knows its code. Here the code is a user's file; test_edits.py edits Octavo's own source."""

import json
import shutil
import textwrap

import numpy as np
import optax
import pytest

import octavo
from lm_core.backend import caches
from lm_core.inference.probe import GROUPS, PER_GROUP, difference
from moe_lm.experts import SwiGLU
from octavo import UserError, fingerprints
from tests.helpers import TINY, StopAt, assert_identical, mlp_config, tiny

FILE = """
import dataclasses
import jax
from moe_lm.experts import Expert
from tests.helpers import moe_config

POWER = 2

def bend(x):
    return jax.nn.relu(x) ** POWER

@dataclasses.dataclass(frozen=True, kw_only=True)
class Mine(Expert):
    scale: float = 1.0

    def activate(self, up):
        return self.scale * bend(up)

def get_config():
    return moe_config(DATA, {"model.expert": Mine(), "steps": 10, "seed": 0})
"""


def write(path, data, *edits):
    text = FILE.replace("DATA", repr(str(data)))
    for old, new in edits:
        assert old in text
        text = text.replace(old, new)
    path.write_text(text)
    return path


@pytest.fixture(scope="module")
def runs(text_file, tmp_path_factory):
    folder = tmp_path_factory.mktemp("identity")
    file = write(folder / "mine.py", text_file)
    octavo.train(file, folder / "stopped", observer=StopAt(5))
    octavo.train(file, shutil.copytree(folder / "stopped", folder / "finished"))
    return folder


@pytest.mark.parametrize(
    ("edit", "is_same"),
    [
        (("def bend(x):", "def bend(x):  # A comment.\n\n"), True),
        (("    def activate", '    """A docstring."""\n\n    def activate'), True),
        (('"seed": 0', '"seed": 1'), True),
        (("scale: float = 1.0", "scale: float = 2.0"), True),  # A setting, which the config records.
        (("POWER = 2", "POWER = 3"), False),
        (("jax.nn.relu", "jax.nn.gelu"), False),
        (("* bend(up)", "* bend(-up)"), False),
    ],
)
def test_a_fingerprint_follows_what_a_part_computes(edit, is_same, tmp_path):
    before, after = (
        fingerprints.code_of_run(octavo.load_config(write(tmp_path / name, "unused", *edits)))
        for name, edits in (("a.py", []), ("b.py", [edit]))
    )
    assert before.differences(after) == ([] if is_same else ["Mine"])


HELPERS = {
    "keyword": "def bend(x): return jax.numpy.clip(x, A=0)",
    "backward": "bend = jax.custom_vjp(abs); bend.defvjp(lambda x: (abs(x), x), lambda x, g: (jax.numpy.A(g),))",
    "decorator": "import functools\ndef twice(f): return functools.wraps(f)(lambda x: f(x).A())\nbend = twice(bend)",
    "closure": "bend = jax.nn.initializers.normal(ord('A'[1]))",
    "module": "import types; lib = types.ModuleType('lib'); lib.acts = types.ModuleType('lib.acts')\n"
    "lib.acts.f = lambda x: x.A()\ndef bend(x): return lib.acts.f(x)",
    "jit": "bend = jax.jit(lambda x: x.A())",
}


@pytest.mark.parametrize("helper", HELPERS.values(), ids=HELPERS)
def test_a_fingerprint_reaches_into_helpers(helper, tmp_path):
    def code(word):
        edit = "@dataclasses.dataclass", f"{helper.replace('A', word)}\n@dataclasses.dataclass"
        return fingerprints.code_of_run(octavo.load_config(write(tmp_path / f"{word}.py", "unused", edit)))

    assert code("min").digests == code("min").digests != code("max").digests


def test_a_relative_import_is_followed():
    imported = fingerprints._parse(b"from . import tree\nfrom ..layers import Linear", "moe_lm.routers")[1]
    assert imported == ["moe_lm.routers.tree", "moe_lm.layers"]


RATE = 0.25


class Constant(octavo.OptimizerConfig):
    def build(self, steps, roles):
        return optax.stateless_with_tree_map(lambda gradient, _: gradient * 0 + RATE)


def test_a_helper_that_changes_in_one_process_changes_the_run(names_file, tmp_path, monkeypatch):
    monkeypatch.setattr(caches, "on_code_change", caches.on_code_change[1:])  # Other tests keep JAX's own programs.
    config = mlp_config(names_file, {"optimizer": Constant(), "steps": 1})
    for rate in (0.25, 0.5):
        monkeypatch.setitem(globals(), "RATE", rate)
        assert_identical(octavo.train(config, tmp_path / str(rate)).variables["params"]["head"]["bias"], rate)


def test_a_function_that_replaces_one_of_octavos_is_not_stock(monkeypatch):
    monkeypatch.setattr(fingerprints, "_latest", {})
    monkeypatch.setattr(caches, "on_code_change", [])
    before = fingerprints.code_of(TINY)
    monkeypatch.setattr(SwiGLU, "activate", lambda self, gate, up: gate * up)
    assert fingerprints.code_of(TINY).differences(before) == ["SwiGLU.activate"]
    assert not fingerprints.is_stock(fingerprints.code_of(TINY))


def test_only_the_files_that_a_model_uses_count():
    used = fingerprints.code_of(tiny()).digests
    assert {"moe_lm/routers/top_k.py", "moe_lm/kernels/tpu.py", "lm_core/loss.py"} <= used.keys()
    assert not {"moe_lm/routers/tree.py", "mlp_lm/model.py"} & used.keys()


def test_the_digest_of_a_file_ignores_comments_and_is_the_same_in_every_python():
    source = 'def f(x, *, y=None):\n    """Doc."""\n    return f"{x!r:>3}" if y else 0  # Why.\n'
    digest = fingerprints._parse(source.encode(), "")[0]
    assert digest == "fb8f53eeff03"
    assert (
        digest
        == fingerprints._parse(textwrap.dedent(source.replace("Doc", "Other").replace("Why", "")).encode(), "")[0]
    )
    assert digest != fingerprints._parse(source.replace("else 0", "else False").encode(), "")[0]


def test_an_edited_part_is_refused_by_every_reader_and_the_run_is_untouched(runs, text_file, command, tmp_path):
    edited = write(tmp_path / "mine.py", text_file, ("POWER = 2", "POWER = 1"))
    made_by = json.loads((runs / "finished/config.json").read_text())["code"]["fingerprint"]
    stopped = shutil.copytree(runs / "stopped", tmp_path / "stopped")
    for arguments in (
        ["eval", f"--model={runs}/finished"],
        ["sample", f"--model={runs}/finished", "--expert_cache=2"],
        ["train", f"--workdir={stopped}"],
        ["train", f"--workdir={tmp_path}/branch", f"--config.init_from={stopped}", "--config.init_state"],
    ):
        status, _, errors = command(*arguments, f"--config={edited}")
        assert (status, made_by in errors, "Changed since: Mine" in errors) == (2, True, True), errors
    assert (stopped / "config.json").read_bytes() == (runs / "stopped/config.json").read_bytes()
    assert command("eval", f"--model={runs}/finished", f"--config={edited}", "--allow_changed_code")[0] == 0


def test_a_rewrite_that_computes_the_same_goes_on_and_compare_shows_it(runs, text_file, tmp_path):
    rewritten = write(tmp_path / "mine.py", text_file, ("jax.nn.relu(x)", "(lambda y: jax.nn.relu(y))(x)"))
    resumed = octavo.train(rewritten, shutil.copytree(runs / "stopped", tmp_path / "resumed"))
    assert_identical(resumed.variables, octavo.train(rewritten, runs / "finished").variables)
    rows = octavo.compare([runs / "finished", tmp_path / "resumed"])
    assert sorted(row.settings["code"].count(" then ") for row in rows) == [0, 1]


def test_compare_pools_other_code_only_when_asked(runs, text_file, command, tmp_path):
    octavo.train(
        write(tmp_path / "mine.py", text_file, ("POWER = 2", "POWER = 1"), ('"seed": 0', '"seed": 1')), tmp_path / "b"
    )
    status, output, errors = command("compare", runs / "finished", tmp_path / "b", "--json")
    assert (status, [list(row["settings"]) for row in json.loads(output)]) == (0, [["code"], ["code"]])
    assert "differ in their code: Mine" in errors
    [pooled] = octavo.compare([runs / "finished", tmp_path / "b"], pool_code=True)
    assert (pooled.seeds, pooled.settings) == ([0, 1], {})


def test_a_new_matrix_is_named(runs, text_file, tmp_path):
    edited = write(tmp_path / "mine.py", text_file, ("self, up", "self, up, side"))
    with pytest.raises(UserError, match=r"layer_0/experts/side is absent in its checkpoint"):
        octavo.load(runs / "finished", config=edited, allow_changed_code=True)


def test_rounding_and_a_few_flipped_routes_are_no_difference():
    rng = np.random.default_rng(0)
    losses = rng.normal(5, 2, (GROUPS, PER_GROUP))
    rounded = losses + rng.normal(0, 1e-5, losses.shape)
    rounded[1, 9:] += 0.3
    rounded[:, 3] += 1
    assert difference(losses.ravel().tolist(), rounded.ravel().tolist()) == 0
    rounded[:, -6:] += 0.002  # As if only long distances had changed.
    assert difference(losses.ravel().tolist(), rounded.ravel().tolist()) > 0
    unlabelled = losses + np.array([0, 1, 0, 1, 0])[:, None]
    assert difference(losses.ravel().tolist(), unlabelled.ravel().tolist()) == pytest.approx(1)
