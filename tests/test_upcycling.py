import jax
import pytest

import octavo
from moe_lm.routers import LossFree
from octavo import UserError
from octavo.exporting import export
from tests.helpers import assert_close, init, logits, moe_config, random_batch, tiny

DENSE = tiny(num_experts=1)


@pytest.mark.parametrize("child", [tiny(), tiny(num_experts=4, top_k=1, shared_expert_dim=8, router=LossFree())])
def test_an_upcycled_model_starts_as_the_dense_one(child):
    weights = jax.tree.map(lambda weight: weight * 1.1, init(DENSE))
    variables = jax.jit(lambda: child.inherit(DENSE, weights, init(child)))()
    inputs = random_batch(2, 12).inputs
    assert_close(logits(child, variables, inputs), logits(DENSE, weights, inputs))


@pytest.mark.parametrize(
    ("parent", "flag"),
    [
        (tiny(num_experts=1, rope_base=12345), "rope_base=12345"),
        (tiny(num_experts=1, norm_epsilon=0.1), "norm_epsilon=0.1"),
        (tiny(num_heads=2, num_kv_heads=1), "num_heads=2 --config.model.num_kv_heads=1 --config.model.head_dim=8"),
        (tiny(num_experts=4), "num_experts=4"),
    ],
)
def test_a_setting_that_differs_from_the_parent_is_refused_with_the_flag_that_fixes_it(parent, flag):
    with pytest.raises(UserError, match=f"--config.model.{flag}"):
        tiny().inherit(parent, {}, {})


def test_a_short_run_from_a_dense_hugging_face_model_lowers_its_loss(text_file, tmp_path):
    dense = octavo.train(moe_config(text_file, {"model.num_experts": 1, "steps": 10}), tmp_path / "dense")
    sparse = octavo.train(moe_config(text_file, {"init_from": export(dense, tmp_path / "hf")}), tmp_path / "sparse")
    before, after = (octavo.evaluate(model, "validation")["validation"].loss for model in (dense, sparse))
    assert after < before - 0.01
