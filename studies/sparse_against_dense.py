"""Does a sparse model beat a dense one with as many active parameters, and one that trains for as long?"""

from collections.abc import Iterator

from octavo import Config, Sweep
from studies import common

DENSE_STEPS = {16: 850, 32: 1000, 64: 800}
"""For each width, the steps that the dense model takes in the time of the sparse one's 600, on 2 CPU cores."""


def get_config() -> Config:
    return common.small_transformer()


def get_sweep() -> Sweep:
    models = {}
    for dim, steps in DENSE_STEPS.items():
        dense = {"model.dim": dim, "model.num_experts": 1, "model.expert_dim": 4 * dim}
        models[f"sparse-{dim}"] = {"model.dim": dim, "model.expert_dim": 2 * dim}
        models[f"dense-{dim}"] = dense
        models[f"dense-{dim}-longer"] = {**dense, "steps": steps}
    return Sweep(grid={"model": models, "seed": common.SEEDS}, test=True, tasks=[common.BLIMP])


def table() -> Iterator[dict[str, object]]:
    for row, [model, *_] in common.run("sparse_against_dense", get_config(), get_sweep()):
        config = common.config_of(model)
        yield {
            "Model": "sparse" if row.settings["model.num_experts"] > 1 else "dense",
            "Active / total parameters": f"{row.active_parameters / 1e3:.0f}k / {row.total_parameters / 1e3:.0f}k",
            "Steps": config.steps,
            "Seconds": f"{config.steps * config.tokens_per_step / common.training_speed(config):.0f}",
            "Test loss": common.pooled(row, "test/loss"),
            "BLiMP accuracy": common.pooled(row, "blimp/accuracy"),
        }


if __name__ == "__main__":
    common.print_table(table())
