"""An example sweep: do 8 experts beat a dense model with as many active parameters? Needs no network.

octavo sweep --sweep=sparse_or_dense
"""

from octavo import Config, Sweep, load_config


def get_config() -> Config:
    return load_config("moe", {"model.num_layers": 2, "steps": 400, "eval_every": 200, "sample_every": None})


def get_sweep() -> Sweep:
    models = {}
    for dim in (32, 64, 96):
        # A token visits two experts, so one dense layer of twice the width does the same work.
        models[f"sparse{dim}"] = {"model.dim": dim, "model.num_experts": 8, "model.expert_dim": dim}
        models[f"dense{dim}"] = {"model.dim": dim, "model.num_experts": 1, "model.expert_dim": 2 * dim}
    return Sweep(grid={"model": models, "seed": [0, 1, 2]}, test=True)
