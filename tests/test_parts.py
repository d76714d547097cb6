"""Parts from outside the package get all that the stock ones do."""

import dataclasses
import json
import sys
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import octavo
from lm_core import loss
from lm_core.model import Head, Output
from lm_core.placement import abstract_variables
from lm_core.runs.folder import read_metrics
from lm_core.training.step import compute_gradients
from moe_lm import Block, Override, Transformer, TransformerConfig
from moe_lm.attention import Attention
from moe_lm.experts import Expert
from moe_lm.kernels import cpu, gpu, tpu
from moe_lm.kernels.dispatch import dispatch
from moe_lm.kernels.experts import Experts
from moe_lm.offloading.loading import offload
from moe_lm.routers import TopK
from octavo import UserError
from tests.helpers import ROOT, TINY, assert_close, forward, init, logits, mlp_config, moe_config, random_batch, tiny

part = dataclass(frozen=True, kw_only=True)


def example(name):
    config = octavo.load_config(ROOT / "examples" / f"{name}.py")
    return config, sys.modules[f"octavo_config_{name}"]


Gated, ReluSquared = example("gated_attention")[1].Gated, example("relu_squared")[1].ReluSquared
ZLoss, Adafactor = example("z_loss")[1].ZLoss, example("adafactor")[1].Adafactor


@part
class Talkative(Block):
    """A post-norm block, whose experts' result is no mere sum with the stream."""

    def forward(self, layer, x, inputs, mode):
        number = layer.number
        octavo.log_statistic("token/mean", inputs.tokens + number)
        octavo.log_statistic("token/max", inputs.tokens + number, reduce="max")
        octavo.log_statistic("token/by_layer", inputs.tokens + number, reduce="max", per_layer=True)
        octavo.add_loss("layer_number", jnp.float32(number))
        octavo.add_loss("layer_number", jnp.float32(2))
        layer.sow("intermediates", "sown", jnp.float32(7))
        x = layer.norm("attention_norm", x + layer.attention(x, inputs, mode))
        return layer.norm("experts_norm", x + jnp.tanh(layer.experts(x, inputs, mode)))


@pytest.fixture(scope="module")
def changed(text_file, tmp_path_factory):
    """One run with every part replaced."""
    model = {"block": Talkative(), "attention": Gated(), "expert": ReluSquared(), "num_layers": 2, "remat": True}
    model["overrides"] = [Override(layers=(0,), num_experts=1, expert_dim=40)]
    settings = {"optimizer": Adafactor(learning_rate=0.01), "losses": [ZLoss(coefficient=0.1)], "microbatches": 2}
    config = moe_config(text_file, {f"model.{name}": value for name, value in model.items()} | settings)
    return octavo.train(config, tmp_path_factory.mktemp("changed"))


def test_statistics_are_logged_as_asked_and_reach_tensorboard(changed):
    experiment = octavo.Experiment(changed.run.config)
    tokens = np.stack([batch.inputs.tokens for batch in experiment.batches(25)])
    last, largest = read_metrics(changed.run.folder)[-1], tokens.max()
    expected = {"token/mean": tokens.mean() + 0.5, "token/max": largest + 1, "losses/layer_number": 2.5, "sown": 7}
    expected |= {"token/by_layer/layer_0": largest, "token/by_layer/layer_1": largest + 1}
    assert {name: last[name] for name in expected} == pytest.approx(expected)

    events = EventAccumulator(str(changed.run.folder)).Reload()
    for name in [*expected, "attention/max_logit/layer_1", "losses/ZLoss"]:
        assert events.Scalars(name)[-1].value == pytest.approx(last[name])


def test_a_dense_first_layer_keeps_the_routers_metrics_the_counts_and_the_report(changed):
    last = read_metrics(changed.run.folder)[-1]
    assert (last["experts/layers"], np.shape(last["experts/load"])) == ([1], (1, 8))
    assert 0.9 < last["router/balance_loss"] < 8

    attention, vocab_size = 16 * (16 + 8 + 8 + 16 + 16), changed.tokenizer.vocab_size
    matrices = 2 * attention + 2 * 16 * 40 + 2 * 2 * 16 * 24 + 8 * 16 + 16 * vocab_size
    sizes = octavo.dry_run(changed.run.config)
    assert sizes.active_parameters == matrices + 16 * vocab_size + 5 * 16
    assert sizes.total_parameters == sizes.active_parameters + 6 * 2 * 16 * 24
    assert sizes.flops_per_token == 6 * (matrices + 2 * 2 * 16 * 8.5)

    report = octavo.routing_report(changed)
    assert [layer["layer"] for layer in report.figures["layers"]] == report.layers == [1]
    assert report.html("title")
    with pytest.raises(UserError, match="Layer 0 is dense"):
        octavo.routing_report(changed, layers=(0,))


def test_own_parts_open_again_and_sample_the_same_with_an_expert_cache(changed):
    whole, cached = (octavo.load(changed.run.folder, expert_cache=size) for size in (None, 2))
    assert whole.config == changed.config
    assert cached.sample("ba", max_tokens=12).samples == whole.sample("ba", max_tokens=12).samples


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"attention": Gated()}, "model.attention=Gated"),
        ({"expert": ReluSquared()}, "model.expert=ReluSquared"),
        ({"block": Talkative()}, "model.block=Talkative"),
        ({"overrides": (Override(layers=(0,), num_experts=1),)}, "model.overrides"),
    ],
)
def test_export_names_the_part_that_it_cannot_express(moe_run, changes, message, tmp_path):
    with pytest.raises(UserError, match=message):
        octavo.export(dataclasses.replace(moe_run, config=tiny(**changes)), tmp_path / "out")
    assert not (tmp_path / "out").exists()


class Capped(Head):
    def __call__(self, features):
        return jnp.tanh(super().__call__(features))


class CappedTransformer(Transformer):
    def __call__(self, inputs, mode):
        output = super().__call__(inputs, mode)
        return Output(output.features, Capped(*output.head))


@part
class CappedConfig(TransformerConfig):
    def build(self):
        return CappedTransformer(self, super().build().layers)


def test_the_expert_cache_runs_a_capped_head(moe_run):
    config = CappedConfig(**vars(TINY))
    whole = dataclasses.replace(moe_run, config=config, variables=init(TINY), stop_ids=(99,))
    stored = dict(jax.tree.leaves_with_path(whole.variables))

    def read(like):
        return jax.tree.map_with_path(lambda path, _: stored[path], like)

    variables, offloaded = offload(config, whole.mesh, 2, abstract_variables(config, whole.mesh), read)
    cached, plain = (
        dataclasses.replace(whole, variables=variables, offloaded=offloaded),
        dataclasses.replace(whole, config=TINY),
    )
    expected = whole.sample("ba", max_tokens=30).samples
    assert cached.sample("ba", max_tokens=30).samples == expected != plain.sample("ba", max_tokens=30).samples


@part
class ThreeWay(Expert):
    def activate(self, a, b, c):
        return jax.nn.sigmoid(a) * b + jnp.cos(c)


@pytest.mark.parametrize("kernel", [cpu, gpu, tpu], ids=["cpu", "gpu", "tpu"])
@pytest.mark.parametrize("formula", [ReluSquared(), ThreeWay()], ids=["one", "three"])
def test_every_kernel_runs_a_formula_of_ones_own(kernel, formula):
    rng, count = np.random.default_rng(0), len(formula.matrices)
    x, weights = rng.standard_normal((70, 8), np.float32), rng.random((70, 2), np.float32)
    choices = np.argsort(rng.random((70, 4)))[:, :2].astype(np.int32)
    matrices = [0.3 * rng.standard_normal(shape, np.float32) for shape in [(4, 12, 8)] * (count - 1) + [(4, 8, 12)]]

    def sparse(x, matrices):
        return dispatch(
            x, jnp.array(choices), jnp.array(weights), Experts.of(formula, matrices), kernel.grouped_experts
        )

    def dense(x, matrices):
        every = jnp.einsum(
            "teh,edh->ted", formula.activate(*(jnp.einsum("td,ehd->teh", x, m) for m in matrices[:-1])), matrices[-1]
        )
        return jnp.einsum("tk,tkd->td", weights, jnp.take_along_axis(every, choices[..., None], axis=1))

    both = (jax.jit(jax.value_and_grad(lambda *a, f=f: jnp.sin(f(*a)).sum(), (0, 1))) for f in (sparse, dense))
    assert_close(*(function(x, matrices) for function in both), 1e-4)


def test_a_formula_cannot_log_and_is_told_where_to():
    @part
    class Logs(Expert):
        def activate(self, up):
            octavo.log_statistic("zeros", up < 0)
            return up

    with pytest.raises(UserError, match=r"'zeros' cannot be recorded from an expert's formula.*block"):
        init(tiny(expert=Logs()))


def test_a_loss_term_cannot_add_a_loss_unheard():
    class Adds(octavo.LossTerm):
        def loss(self, logits, targets):
            octavo.add_loss("more", logits.sum())

    config = octavo.Config(model=TINY, data=octavo.DataConfig(path="unused"), losses=[Adds()])
    with pytest.raises(UserError, match="'more' cannot be recorded from a head or a loss term"):
        jax.eval_shape(lambda v: compute_gradients(config, v, random_batch(2, 8), jax.random.key(0)), init(TINY))


def test_the_largest_logit_is_that_of_a_loop_over_visible_keys():
    @part
    class Exposing(Gated):
        def project(self, layer, x):
            queries, keys, values = super().project(layer, x)
            octavo.expose("heads", (queries, keys))
            return queries, keys, values

    model, inputs = (
        tiny(attention=Exposing(), num_layers=1, sliding_window=3, rope_base=1e30, head_dim=2),
        random_batch(1, 8).inputs,
    )
    output = forward(model, init(model), inputs)
    queries, keys = (np.asarray(x[0], np.float64) @ [1, 1j] for x in output.intermediates["heads"]["layer_0"])
    expected = max(
        (queries[i, head] * np.conj(keys[j, head // 2]) * np.exp(1j * (i - j))).real / 2**0.5
        for i, j, head in np.ndindex(8, 8, 4)
        if 0 <= i - j < 3
    )
    assert output.statistics["attention/max_logit/layer_0"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("max_logits", [10**6, 27 * 16], ids=["whole", "chunks"])
def test_a_loss_term_changes_the_gradient_and_no_reported_loss(max_logits, monkeypatch):
    monkeypatch.setattr(loss, "MAX_LOGITS", max_logits)
    model, batch = octavo.MLPConfig(vocab_size=27, context=1, hidden_dim=8, dtype="float32"), random_batch(4, 8)
    config = octavo.Config(model=model, data=octavo.DataConfig(path="unused"), losses=[ZLoss(coefficient=0.3)])

    def plain(params):
        scores = logits(model, {"params": params}, batch.inputs)
        cross_entropy = optax.softmax_cross_entropy_with_integer_labels(scores, batch.targets).mean()
        z_loss = 0.3 * (jnp.log(jnp.exp(scores).sum(axis=-1)) ** 2).mean()
        return cross_entropy + z_loss, (cross_entropy, z_loss)

    gradients, _, metrics = jax.jit(lambda v: compute_gradients(config, v, batch, jax.random.key(0)))(init(model))
    ours = gradients, (metrics["train/loss"], metrics["losses/ZLoss"])
    assert_close(ours, jax.jit(jax.grad(plain, has_aux=True))(init(model)["params"]))


def test_the_validation_loss_has_no_extra_terms(changed):
    windows = changed.inspect("ba ko")
    by_hand = -jax.nn.log_softmax(windows.logits)[np.arange(len(windows.losses)), windows.token_ids[1:]]
    assert_close(windows.losses, by_hand, 2e-3)
    logged = read_metrics(changed.run.folder)[-1]["validation/loss"]
    assert logged == pytest.approx(octavo.evaluate(changed, "validation")["validation"].loss)


@pytest.mark.parametrize("as_number", [False, True], ids=["traced", "python"])
def test_an_optimizer_of_ones_own_reads_the_true_rate(as_number, names_file, tmp_path):
    @part
    class Shift(octavo.OptimizerConfig):
        def build(self, steps, roles):
            rate = float(self.learning_rate) if as_number else self.learning_rate
            return optax.stateless_with_tree_map(lambda gradient, _: jnp.full_like(gradient, rate))

    for rate in (0.25, 0.5):
        config = mlp_config(names_file, {"optimizer": Shift(learning_rate=rate), "steps": 2})
        bias = octavo.train(config, tmp_path / str(rate)).variables["params"]["head"]["bias"]
        assert_close(bias, 2 * rate)


def test_an_own_update_rule_refuses_a_name():
    with pytest.raises(UserError, match="would do nothing"):
        Adafactor(name="muon")


def test_a_parts_fields_are_flags_and_sweep_axes(command, tmp_path):
    def active(*flags):
        status, output, errors = command(
            "train", f"--config={ROOT}/examples/relu_squared.py", "--dry_run", "--json", *flags
        )
        assert status == 0, errors
        return json.loads(output)["active_parameters"]

    assert active("--config.model.overrides.0.expert_dim=385") - active() == 2 * 96
    config = octavo.load_config(ROOT / "examples/z_loss.py", {"losses.0.coefficient": 2})
    assert config.losses[0].coefficient == 2


def test_overrides_count_from_either_end_and_later_ones_win():
    first = Override(layers=(0, -1), top_k=1, router=TopK(z_coefficient=0))
    model = tiny(num_layers=3, shared_expert_dim=8, overrides=(first, Override(layers=(0,), num_experts=1)))
    assert [(x.num_experts, x.top_k, x.shared_expert_dim) for x in model.layers] == [(1, 1, 0), (8, 2, 8), (8, 1, 8)]
    assert TransformerConfig.from_json(json.loads(json.dumps(model.to_json()))) == model
    with pytest.raises(UserError, match="names layer 3"):
        tiny(num_layers=3, overrides=(Override(layers=(3,)),))
    with pytest.raises(UserError, match="cannot exceed"):
        tiny(overrides=(Override(layers=(0,), top_k=9),))


def test_layers_with_other_numbers_of_experts_log_their_load_and_get_a_report(moe_run):
    model = tiny(overrides=(Override(layers=(1,), num_experts=4),))
    load = forward(model, init(model), random_batch(2, 8).inputs).statistics["experts/load"]
    assert_close([load[0].sum(), load[1, :4].sum(), load[1, 4:]], [1, 1, -1])
    figures = octavo.routing_report(dataclasses.replace(moe_run, config=model, variables=init(model))).figures
    assert [len(layer["load"]) for layer in figures["layers"]] == [8, 4]


def test_roles_are_declared_where_parameters_are_made():
    class Plain(TopK):
        def logits(self, layer, x):
            return x @ layer.param("anything", jax.nn.initializers.ones, (x.shape[-1], layer.num_experts))

    roles = tiny(router=Plain(), shared_expert_dim=8).declared.roles
    experts = roles["layer_1"]["experts"]
    assert (experts["router"]["anything"], experts["up"], experts["shared_up"]) == ("router", "expert", "matrix")
    wavenet = example("wavenet")[0].model.resolve(27, 1)
    assert (wavenet.declared.roles["Embed_0"]["embedding"], wavenet.declared.roles["head"]) == ("embedding", "head")


def test_a_field_without_the_dataclass_decorator_is_named():
    class Forgetful(Attention):
        scale: float = 1.0

    with pytest.raises(UserError, match=r"Forgetful.scale needs @dataclass"):
        Forgetful()

    @part
    class Untyped(TopK):
        z_coefficient = 0.5

    with pytest.raises(UserError, match="z_coefficient: float"):
        Untyped()


def test_inspect_agrees_with_the_forward_pass(moe_run, mlp_run):
    model = dataclasses.replace(moe_run, config=TINY, variables=init(TINY))
    found = model.inspect("ba ko")
    inputs = random_batch(1, len(found.token_ids)).inputs._replace(tokens=jnp.array([found.token_ids]))
    assert_close(found.logits, logits(TINY, init(TINY), inputs)[0, :, : model.tokenizer.vocab_size], 1e-4)
    assert "".join(found.tokens).endswith("ba␣ko")

    params, last = init(TINY)["params"], found.hidden_states[-1]
    normed = last / np.sqrt((last**2).mean(axis=1, keepdims=True) + 1e-5)
    assert_close((normed @ params["head"].T)[:, : model.tokenizer.vocab_size], found.logits, 1e-4)
    assert (len(found.hidden_states), list(found.routes)) == (2, [0, 1])
    assert found.routes[1].experts.shape == (len(found.tokens), 2)
    assert_close(found.routes[1].weights.sum(axis=1), 1)

    word = mlp_run.inspect("bako")
    greedy = mlp_run.sample("bako", temperature=0, max_tokens=1).samples[0].token_ids
    assert ([word.logits[-1].argmax()], word.routes, word.hidden_states[0].shape[1]) == (greedy, {}, 16)


def test_a_loop_of_ones_own_trains_as_train_does(mlp_run):
    experiment = octavo.Experiment(mlp_run.run.config)
    state = experiment.initial_state()
    for batch in experiment.batches():
        state, _ = experiment.step(state, batch)
    assert_close(state.variables, mlp_run.variables, 1e-3)
    assert experiment.evaluate(state.variables).loss == pytest.approx(
        read_metrics(mlp_run.run.folder)[-1]["validation/loss"], abs=1e-3
    )


def test_a_whole_model_of_ones_own_trains_samples_and_is_sized(names_file, tmp_path):
    wavenet = example("wavenet")[1].WaveNetConfig(dim=16, depth=2)
    config = mlp_config(names_file, {"model": wavenet, "optimizer.name": "muon", "optimizer.learning_rate": 0.03})
    model = octavo.train(config, tmp_path)
    first, *_, last = read_metrics(model.run.folder)
    assert last["train/loss"] < first["train/loss"] - 0.3
    assert (tmp_path / "projector/vectors.tsv").exists()
    assert octavo.load(tmp_path).sample(max_tokens=5).samples == model.sample(max_tokens=5).samples
    small, large = (octavo.dry_run(dataclasses.replace(model.run.config, batch_size=size)) for size in (64, 6400))
    assert large.memory["activations"] > 50 * small.memory["activations"]
    assert small.flops_per_token == 6 * (2 * 48 * 16 + 32 * 16 + 16 * model.tokenizer.vocab_size)
