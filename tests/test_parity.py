"""The transformer against transformers' own Mixtral and Mistral, with the same weights."""

import jax
import numpy as np
import pytest

from lm_core.loss import token_losses
from tests.helpers import assert_close, forward, init, logits, random_batch, tiny

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")


def torch_names(params, model):
    """Our parameters, or their gradients, as transformers holds them in memory."""
    tensors = {
        "model.embed_tokens.weight": params["embedding"],
        "model.norm.weight": params["final_norm"]["weight"],
        "lm_head.weight": params["head"],
    }
    for index in range(model.num_layers):
        block, experts = params[f"layer_{index}"], params[f"layer_{index}"]["experts"]
        layer = {f"self_attn.{name[0]}_proj.weight": linear["weight"] for name, linear in block["attention"].items()}
        layer["input_layernorm.weight"] = block["attention_norm"]["weight"]
        layer["post_attention_layernorm.weight"] = block["experts_norm"]["weight"]
        if model.num_experts == 1:
            layer |= {f"mlp.{name}_proj.weight": weight for name, weight in experts.items()}
        else:
            layer["mlp.gate.weight"] = experts["router"]["logits"]["weight"]
            layer["mlp.experts.gate_up_proj"] = np.concatenate([experts["gate"], experts["up"]], axis=1)
            layer["mlp.experts.down_proj"] = experts["down"]
        tensors |= {f"model.layers.{index}.{name}": tensor for name, tensor in layer.items()}
    return {name: np.array(tensor) for name, tensor in tensors.items()}


@pytest.mark.parametrize(
    "model",
    [
        tiny(),
        tiny(num_experts=5, top_k=3, num_heads=3, num_kv_heads=1, head_dim=6, sliding_window=7, rope_base=12345),
        tiny(num_experts=1),
    ],
    ids=["mixtral", "awkward", "mistral"],
)
def test_logits_and_gradients_match_transformers(model):
    settings = {
        "vocab_size": model.vocab_size,
        "hidden_size": model.dim,
        "intermediate_size": model.expert_dim,
        "num_hidden_layers": model.num_layers,
        "num_attention_heads": model.num_heads,
        "num_key_value_heads": model.num_kv_heads,
        "head_dim": model.head_size,
        "sliding_window": model.sliding_window,
        "rms_norm_eps": model.norm_epsilon,
        "rope_parameters": {"rope_type": "default", "rope_theta": model.rope_base},
    }
    if model.num_experts == 1:
        peer = transformers.MistralForCausalLM(transformers.MistralConfig(**settings))
    else:
        sparse = {"num_local_experts": model.num_experts, "num_experts_per_tok": model.top_k}
        peer = transformers.MixtralForCausalLM(transformers.MixtralConfig(**settings, **sparse))
    rng = np.random.default_rng(0)
    params = jax.tree.map(lambda p: p + rng.normal(0, 0.1, p.shape).astype(np.float32), init(model)["params"])
    peer.load_state_dict({name: torch.tensor(tensor) for name, tensor in torch_names(params, model).items()})

    batch = random_batch(3, 70)
    tokens, targets = (torch.tensor(np.array(ids)).long() for ids in (batch.inputs.tokens, batch.targets))
    expected = peer(tokens).logits
    torch.nn.functional.cross_entropy(expected.flatten(0, 1), targets.flatten()).backward()

    def loss(params):
        return token_losses(forward(model, {"params": params}, batch.inputs), batch.targets).mean()

    assert_close(logits(model, {"params": params}, batch.inputs), expected.detach().numpy(), 1e-4)
    gradients = torch_names(jax.jit(jax.grad(loss))(params), model)
    assert_close(gradients, {name: param.grad.numpy() for name, param in peer.named_parameters()}, 1e-5)
