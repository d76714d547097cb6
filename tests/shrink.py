"""Makes the config files in a copy of the repository small. What a page sets for itself stays as printed."""

import dataclasses
import functools
import sys
import sysconfig
from pathlib import Path

CORPUS = "stand-in.txt"
"""Takes the place of a text corpus that is large or needs the network."""

RUN = {"steps": 40, "batch_size": 16, "microbatches": 2, "eval_tokens": 1024}
MODEL = {"dim": 32, "expert_dim": 32, "hidden_dim": 32, "num_layers": 3, "num_heads": 4, "num_kv_heads": 2}
DATA = {"seq_len": 16, "vocab_size": 1024}


def shrink_config_files(root):
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-c]*.py"))
    (root / CORPUS).write_bytes(b"".join(path.read_bytes() for path in modules)[:300_000].rpartition(b"\n")[0])
    for path in [*root.glob("configs/*.py"), *root.glob("examples/*.py")]:
        if "\ndef get_config(" in (source := path.read_text()):
            source = source.replace("\ndef get_config(", "\nfrom tests.shrink import small\n@small\ndef get_config(")
            path.write_text(source)


def small(get_config):
    @functools.wraps(get_config)
    def get_small_config(*arguments, **options):
        config = get_config(*arguments, **options)
        if "--dry_run" in sys.argv or config.mesh.given:  # A dry run is cheap, and a pod's config can have only that.
            return config
        data = _capped(config.data, DATA)
        if data.path != "builtin:names" and str(data.path).startswith(("builtin:", "https:")):
            path = "builtin:names" if data.format == "list" else str(Path(__file__).parents[1] / CORPUS)
            data = dataclasses.replace(data, path=path)
        if config.init_from:  # The model must keep its parent's size.
            return _capped(config, RUN | {"steps": 2, "eval_tokens": 64}, data=data, sample_every=None)
        return _capped(config, RUN, model=_capped(config.model, MODEL), data=data)

    return get_small_config


def _capped(settings, limits, **changes):
    capped = {name: min(value, limits[name]) for name, value in vars(settings).items() if name in limits and value}
    return dataclasses.replace(settings, **capped, **changes)
