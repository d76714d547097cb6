"""Import and export against real transformers."""

import dataclasses
import json
import pydoc_data.topics

import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

import octavo
from lm_core.data.tokenizer import character_tokenizer
from lm_core.model import Inputs
from moe_lm.huggingface.settings import DEFAULTS
from moe_lm.routers import AllExperts, LossFree
from octavo import UserError
from octavo.exporting import export
from tests.helpers import assert_close, assert_identical, init, logits, snapshot, tiny

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

SMOL = "HuggingFaceTB/SmolLM2-135M"
TOKENIZER = character_tokenizer("abcdefghijklmnopqrstuvwxyz")
SMALL = {
    "vocab_size": 27,
    "hidden_size": 18,
    "intermediate_size": 22,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "num_key_value_heads": 1,
    "initializer_range": 0.4,
    "rope_parameters": {"rope_type": "default", "rope_theta": 12345.0},
    "bos_token_id": 0,
    "eos_token_id": 0,
}
PEERS = {
    "mixtral": {"num_local_experts": 5, "num_experts_per_tok": 3, "head_dim": 10, "sliding_window": 4},
    "mistral": {"sliding_window": 7, "rms_norm_eps": 0.1},
    "llama": {"tie_word_embeddings": True, "num_key_value_heads": 3},
}


def save_peer(folder, kind="mixtral", settings=None, dtype=torch.float32, **options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SMALL | PEERS[kind] | (settings or {}))
    peer = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    peer.set_experts_implementation("eager")
    for name, param in peer.named_parameters():
        if "norm" in name:
            param.data += torch.randn_like(param) / 4
    peer.save_pretrained(folder, **options)
    TOKENIZER.save(folder)
    return peer


def load_peer(folder, **options):
    peer, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(report.values())
    return peer


def edit_json(path, drop=(), **changes):
    settings = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({name: value for name, value in settings.items() if name not in drop}))


def edit_tensors(folder, change):
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    change(tensors)
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")


def greedy(peer, ids, count):
    prompt = torch.tensor([ids])
    output = peer.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=count, do_sample=False)
    return output[0, len(ids) :].tolist()


def assert_same_logits(model, peer):
    tokens = np.random.default_rng(0).integers(1, model.tokenizer.vocab_size, (2, 24))
    ours = logits(model.config, model.variables, Inputs.of(jnp.asarray(tokens)))
    assert_close(ours, peer(torch.tensor(tokens)).logits.detach().numpy(), 2e-4)


def assert_same_greedy_tokens(model, peer, prompts):
    expected = [greedy(peer, model.tokenizer.encode_prompt(prompt), 20) for prompt in prompts]
    assert [sample.token_ids for sample in model.sample(prompts, max_tokens=20, temperature=0).samples] == expected
    assert max(map(len, expected)) > 10


@pytest.mark.parametrize("kind", PEERS)
def test_imported_models_of_awkward_shapes_match_and_survive_export(kind, tmp_path):
    peer = save_peer(tmp_path / "in", kind, max_shard_size="8KB")
    model = octavo.load(tmp_path / "in")
    assert len(list(tmp_path.glob("in/*.safetensors"))) > 1
    assert_same_logits(model, peer)
    assert_same_greedy_tokens(model, peer, ["hello", "x", "awkwardshapes"])

    out = export(model, tmp_path / "out", max_shard_bytes=8000)
    assert len(list(out.glob("*.safetensors"))) > 1
    assert_same_logits(model, load_peer(out))
    assert_identical(octavo.load(out).variables, model.variables)
    assert json.loads((out / "config.json").read_text())["rope_theta"] == 12345


def test_fused_experts_and_the_older_spelling_give_the_same_model(tmp_path):
    save_peer(tmp_path / "apart")
    save_peer(tmp_path / "fused", save_original_format=False)
    assert any("gate_up_proj" in name for name in safetensors.numpy.load_file(tmp_path / "fused/model.safetensors"))
    edit_json(tmp_path / "fused/config.json", drop=["rope_parameters"], rope_theta=12345, rope_scaling=None)
    apart, fused = octavo.load(tmp_path / "apart"), octavo.load(tmp_path / "fused")
    assert apart.config == fused.config
    assert fused.config.rope_base == 12345
    assert_identical(apart.variables, fused.variables)


def test_a_mixtral_of_one_expert_is_dense(tmp_path):
    peer = save_peer(tmp_path, settings={"num_local_experts": 1, "num_experts_per_tok": 1})
    assert_same_logits(octavo.load(tmp_path), peer)


@pytest.mark.parametrize("kind", PEERS)
def test_settings_left_out_take_transformers_defaults(kind):
    theirs = transformers.AutoConfig.for_model(kind).to_dict()
    theirs |= theirs["rope_parameters"]
    derived = {"head_dim": 128, "num_key_value_heads": 32}
    ours = {name: value if value is not None else derived.get(name) for name, value in DEFAULTS[kind].items()}
    assert ours == {name: theirs[name] if theirs[name] is not None else derived.get(name) for name in ours}


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_model_is_held_in_its_stored_dtype_unless_told_otherwise(dtype, tmp_path):
    peer = save_peer(tmp_path, dtype=getattr(torch, dtype))
    stored, wide = octavo.load(tmp_path), octavo.load(tmp_path, dtype="float32")
    assert stored.config.dtype == stored.variables["params"]["embedding"].dtype == dtype
    assert wide.config.dtype == wide.variables["params"]["embedding"].dtype == "float32"
    assert_same_logits(wide, peer.float())
    first_tokens = [model.sample("hello", max_tokens=3, temperature=0).samples for model in (stored, wide)]
    assert first_tokens[0] == first_tokens[1]


def test_each_of_several_end_tokens_stops_a_sample(tmp_path):
    peer = save_peer(tmp_path / "in")
    ends = [greedy(peer, TOKENIZER.encode_prompt(prompt), 5)[-1] for prompt in ("hello", "x")]
    edit_json(tmp_path / "in/generation_config.json", eos_token_id=ends)
    peer, prompts = load_peer(export(tmp_path / "in", tmp_path / "out")), ["hello", "x", "awkwardshapes"]
    samples = octavo.load(tmp_path / "in").sample(prompts, max_tokens=20, temperature=0).samples
    assert [sample.token_ids for sample in samples] == [greedy(peer, TOKENIZER.encode_prompt(p), 20) for p in prompts]
    assert max(len(sample.token_ids) for sample in samples[:2]) <= 5


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "gpt2"}, "gpt2"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"attention_bias": True}, "attention_bias"),
        ({"rope_scaling": {"type": "linear", "factor": 2.0}}, "rope_scaling"),
        ({"rope_parameters": {"rope_type": "yarn", "rope_theta": 1e4}}, "yarn"),
        ({"rope_parameters": {"rope_theta": 1e4, "partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"final_logit_softcapping": 30}, "final_logit_softcapping"),
        ({"intermediate_size": 11}, r"w1.weight has shape \(22, 18\)"),
        ({"num_hidden_layers": 10**9}, "layers"),
        ({"tie_word_embeddings": True}, "lm_head.weight differs"),
    ],
)
def test_a_setting_that_is_not_implemented_or_does_not_fit_is_refused_by_name(changes, named, tmp_path):
    save_peer(tmp_path)
    edit_json(tmp_path / "config.json", **changes)
    with pytest.raises(UserError, match=named):
        octavo.load(tmp_path)


@pytest.mark.parametrize(
    ("damage", "named"),
    [
        (
            lambda f: edit_tensors(f, lambda t: t.pop("model.layers.1.block_sparse_moe.experts.4.w2.weight")),
            "lack.*4.w2",
        ),
        (lambda f: edit_tensors(f, lambda t: t.update({"model.norm.bias": np.ones(18, "f4")})), "place.*norm.bias"),
        (lambda f: edit_tensors(f, lambda t: t.update({"model.norm.weight": np.ones(18, "i1")})), "I8"),
        (lambda f: (path := f / "model.safetensors").write_bytes(path.read_bytes()[:-9]), "cut short"),
        (lambda f: (f / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1"), "git lfs"),
        (lambda f: (f / "model.safetensors").rename(f / "pytorch_model.bin"), "unpickle"),
        (lambda f: (f / "config.json").write_text("{"), "not valid JSON"),
        (lambda f: character_tokenizer(map(chr, range(65, 99))).save(f), "35 tokens"),
    ],
)
def test_a_damaged_folder_is_refused_with_the_cause(damage, named, tmp_path):
    save_peer(tmp_path)
    damage(tmp_path)
    with pytest.raises(UserError, match=named):
        octavo.load(tmp_path)


def test_an_exported_run_is_the_same_model_and_tokenizer_in_transformers(moe_run, command, tmp_path):
    out = tmp_path / "new" / "out"
    assert command("export", f"--model={moe_run.run.folder}", f"--out={out}")[0] == 0
    peer, tokenizer = load_peer(out), transformers.AutoTokenizer.from_pretrained(out)
    assert tokenizer("ba kolu").input_ids == moe_run.tokenizer.encode_prompt("ba kolu")
    # transformers 4 otherwise adds token_type_ids, which `generate` refuses.
    assert json.loads((out / "tokenizer_config.json").read_text())["model_input_names"] == [*tokenizer("ba")]
    assert peer.config.sliding_window == moe_run.seq_len < 24
    assert_same_logits(moe_run, peer)
    assert_same_greedy_tokens(moe_run, peer, ["ba", "kolu mi"])


def test_a_bfloat16_run_is_held_narrow_and_exported_without_loss(moe_run, tmp_path):
    narrow = octavo.load(moe_run.run.folder, dtype="bfloat16")
    assert narrow.variables["params"]["layer_0"]["experts"]["up"].dtype == jnp.bfloat16
    inputs = Inputs.of(jnp.arange(1, 9)[None])
    assert_identical(logits(narrow.config, narrow.variables, inputs), logits(narrow.config, moe_run.variables, inputs))
    whole = dataclasses.replace(narrow, variables=moe_run.variables)
    assert_identical(octavo.load(export(whole, tmp_path)).variables, moe_run.variables)


def test_export_refuses_what_mixtral_cannot_express(mlp_run, moe_run, tmp_path):
    def with_settings(**changes):
        return dataclasses.replace(moe_run, config=tiny(**changes), variables=init(tiny()))

    for model, named in (
        (mlp_run, "MLPConfig"),
        (with_settings(router=LossFree()), "LossFree"),
        (with_settings(shared_expert_dim=8), "shared_expert_dim"),
    ):
        with pytest.raises(UserError, match=named):
            export(model, tmp_path / "out")
    assert not snapshot(tmp_path)
    trained_dense = with_settings(router=AllExperts())
    assert_same_logits(trained_dense, load_peer(export(trained_dense, tmp_path / "out")))


def test_export_overwrites_nothing_and_leaves_nothing_half_written(moe_run, tmp_path, monkeypatch):
    (tmp_path / "notes.txt").write_text("mine")
    before = snapshot(tmp_path)
    for out in (tmp_path, tmp_path / "notes.txt", moe_run.run.folder):
        with pytest.raises(UserError, match="in use"):
            export(moe_run, out)

    def fill_the_disk(tensors, path, metadata):
        path.write_bytes(b"half")
        raise OSError("No space left on device")

    monkeypatch.setattr(safetensors.numpy, "save_file", fill_the_disk)
    with pytest.raises(UserError, match="No space"):
        export(moe_run, tmp_path / "out")
    assert snapshot(tmp_path) == before


def test_a_mistyped_folder_is_not_sent_to_the_hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs").mkdir()
    with pytest.raises(UserError, match="not a run folder"):
        octavo.load("runs/typo")


def from_the_hub(name):
    try:
        return octavo.load(name, dtype="float32", seq_len=64)
    except UserError as error:
        if "the hub did not give it" not in str(error):
            raise
        pytest.skip("The model hub cannot be reached.")


@pytest.mark.slow
def test_smollm2_from_the_hub_matches_transformers(tmp_path):
    model = from_the_hub(SMOL)
    peer, tokenizer = load_peer(SMOL, dtype=torch.float32), transformers.AutoTokenizer.from_pretrained(SMOL)
    prompt = "The capital of France is"
    (sample,) = model.sample(prompt, max_tokens=8, temperature=0).samples
    assert sample.token_ids == greedy(peer, tokenizer(prompt).input_ids, 8)

    (tmp_path / "text.txt").write_text(text := pydoc_data.topics.topics["truth"][:150].strip())
    ids = torch.tensor([[tokenizer.bos_token_id, *tokenizer(text).input_ids]])
    score = octavo.evaluate(model, data=tmp_path / "text.txt")["data"]
    assert score.loss == pytest.approx(peer(ids, labels=ids).loss.item(), abs=1e-3)
