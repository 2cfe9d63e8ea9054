"""expertd.from_pretrained against local transformers. `pytest -s` shows the large test's text."""

import copy
import gc
import json
import os
import runpy
import shutil
import subprocess
import sys
import weakref

import expertd
import huggingface_hub
import pytest
import torch
import transformers
from checkpoints import edit_config, edit_tensors, load_oracle, random_model
from families import FAMILIES
from programs import BIN, ROOT, Server, strip
from remote_models import TOKENS, WITH_ATTENTION, check_logits, load, serve
from test_families import TEXT_ONLY
from test_formats import CASES, quantize_checkpoint


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def check_whole_and_stripped(folder, local, **kwargs):
    with serve(folder) as server:
        whole = load(folder, server.target, **kwargs)
        stripped = load(strip(folder, f"{folder}-stripped"), server.target, **kwargs)
        assert type(whole) is type(stripped) is type(local)
        check_logits(whole, local)
        options = {"max_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}
        first, second = (model.generate(TOKENS, **options).logits for model in (whole, stripped))
        assert torch.equal(torch.stack(first), torch.stack(second))
        with pytest.raises(NotImplementedError, match="output_router_logits"):
            whole(TOKENS, output_router_logits=True)
        with torch.enable_grad():
            logits = whole(TOKENS).logits
            with pytest.raises(NotImplementedError, match="no gradients"):
                logits.sum().backward()


@pytest.mark.parametrize("family", [*FAMILIES, *TEXT_ONLY])
def test_a_family_agrees_whole_and_stripped(family, tmp_path):
    options = WITH_ATTENTION.get(family.removesuffix("_text"), {})
    random_model(family, **options).save_pretrained(tmp_path / "model", max_shard_size="2MB")
    check_whole_and_stripped(tmp_path / "model", load_oracle(tmp_path / "model"))


@pytest.mark.parametrize("case", ["block", "channel", "tensor", "stacked", "mxfp4", "mxfp4-packed"])
def test_quantised_experts_need_no_quantiser(case, tmp_path):
    family, pattern, quantize, config, _ = CASES[case]
    exact, quantized = quantize_checkpoint(
        random_model(family), tmp_path, pattern, quantize, config
    )
    check_whole_and_stripped(quantized, load_oracle(exact))


def test_it_works_by_name_in_the_checkpoints_dtype_and_changes_no_other_model(mixtral, tmp_path):
    folder, target = mixtral
    before = load_oracle(folder)
    expected = before(TOKENS).logits
    shutil.copytree(folder, tmp_path / "models--some--name/snapshots" / ("0" * 40))
    hub = {"cache_dir": tmp_path, "revision": "0" * 40, "local_files_only": True}
    model = expertd.from_pretrained("some/name", expertd.Client(target), device_map="auto", **hub)
    assert model(TOKENS).logits.dtype == torch.bfloat16
    assert model.generate(TOKENS, min_new_tokens=4, max_new_tokens=4, num_beams=2).shape == (2, 13)
    after = load_oracle(folder)
    assert not after._keys_to_ignore_on_load_unexpected
    assert torch.equal(after(TOKENS).logits, expected)
    assert torch.equal(before(TOKENS).logits, expected)


def test_no_expert_weight_is_ever_allocated(mixtral):
    devices = {"experts": set(), "others": set()}

    def record(module, _name, parameter):
        devices["experts" if "Experts" in type(module).__name__ else "others"].add(parameter.device)

    with torch.nn.modules.module.register_module_parameter_registration_hook(record):
        load(*mixtral)
    assert devices["experts"] == {torch.device("meta")}
    assert torch.device("cpu") in devices["others"]


def test_kimi_loads_with_the_config_of_deepseek_v3(tmp_path):
    random_model("deepseek_v3").save_pretrained(tmp_path)
    local = load_oracle(tmp_path)
    edit_config(tmp_path, model_type="kimi_k2")
    config = transformers.DeepseekV3Config.from_pretrained(tmp_path)
    with serve(tmp_path) as server:
        remote = expertd.from_pretrained(tmp_path, server.target, config=config, dtype="float32")
        check_logits(remote, local)


def test_servers_must_hold_every_layer_and_expert_between_them(mixtral):
    folder, _ = mixtral
    with (
        serve(folder, "--layers=0") as first,
        serve(folder, "--layers=1", "--experts=0-5") as low,
        serve(folder, "--layers=1", "--experts=6-11") as high,
    ):
        with pytest.raises(ValueError, match=r"holds the layers \[1\]"):
            expertd.from_pretrained(folder, first.target)
        with pytest.raises(ValueError, match="only 6 of a layer's 12 experts"):
            expertd.from_pretrained(folder, f"{first.target},{low.target}")
        model = load(folder, f"{first.target},{low.target},{high.target}")
        check_logits(model, load_oracle(folder))


def test_kimi_loads_by_itself_and_its_own_code_never_runs(tmp_path):
    random_model("deepseek_v3").save_pretrained(tmp_path)
    local = load_oracle(tmp_path)
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    edit_config(tmp_path, model_type="kimi_k2", auto_map=classes)
    (tmp_path / "custom_generate").mkdir()
    for name in ("own.py", "custom_generate/generate.py"):
        (tmp_path / name).write_text("raise AssertionError('the code of the checkpoint ran')")
    with serve(tmp_path) as server:
        for folder in (tmp_path, strip(tmp_path, tmp_path / "stripped")):
            for options in ({}, {"trust_remote_code": True}):
                check_logits(load(folder, server.target, **options), local)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("deepseek_v3", {"norm_topk_prob": None}),
        ("minimax_m2", {"rotary_dim": 64, "rope_parameters": None, "rope_theta": 5e6}),
    ],
)
def test_a_published_config_is_read_as_its_writer_meant(family, changes, tmp_path):
    random_model(family).save_pretrained(tmp_path)
    unchanged = load_oracle(tmp_path)(TOKENS).logits
    edit_config(tmp_path, **changes)
    with serve(tmp_path) as server:
        remote = load(tmp_path, server.target)
        logits, _ = check_logits(remote, load_oracle(tmp_path))
    assert (logits - unchanged).norm() > 0.05 * unchanged.norm()
    if family == "minimax_m2":
        assert remote.model.rotary_emb.inv_freq.shape == (32,)


def test_experts_that_llm_compressor_pruned_are_counted_as_it_records(tmp_path):
    whole = tmp_path / "whole"
    random_model("olmoe").save_pretrained(whole)
    oracle = load_oracle(whole)
    pruning = {"method": "prune", "num_experts": [oracle.config.num_experts] * 2}
    declared = {"quant_method": "compressed-tensors", "moe_sparsity_config": pruning}
    edit_config(whole, num_experts=16, quantization_config=declared)
    with serve(whole) as server:
        for folder in (whole, strip(whole, tmp_path / "stripped")):
            check_logits(load(folder, server.target), oracle)
        with pytest.raises(ValueError, match="makes num_experts 14"):
            load(whole, server.target, num_experts=14)


def test_a_transformers_that_misreads_configs_is_refused():
    program = "import transformers as t, expertd; t.__version__ = '5.17.0'; expertd.from_pretrained"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "needs transformers 5.27 or later" in result.stderr


@pytest.mark.parametrize("family", ["mixtral", "qwen3_5_moe", "llama4", "nemotron_h"])
def test_a_checkpoint_without_a_head_loads_as_the_class_that_saved_it(family, tmp_path):
    model = random_model(family, **WITH_ATTENTION.get(family, {}))
    base = model.language_model.model if family == "llama4" else model.model
    base.save_pretrained(tmp_path / "base")
    local = type(base).from_pretrained(tmp_path / "base", dtype=torch.float32)
    with serve(tmp_path / "base") as server:
        for folder in (tmp_path / "base", strip(tmp_path / "base", tmp_path / "stripped")):
            remote = load(folder, server.target)
            assert type(remote) is type(base)
            check_logits(remote, local, field="last_hidden_state")


def test_a_checkpoint_whose_head_is_tied_loads_as_a_language_model(tmp_path):
    random_model("granitemoe", tie_word_embeddings=True).model.save_pretrained(tmp_path)
    with serve(tmp_path) as server:
        check_logits(load(tmp_path, server.target), load_oracle(tmp_path))


def test_a_classifier_with_tied_embeddings_stays_a_classifier(tmp_path):
    random_model("mixtral", tie_word_embeddings=True).save_pretrained(tmp_path / "base")
    classifier = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "base")
    classifier.save_pretrained(tmp_path / "classifier")
    with serve(tmp_path / "classifier") as server:
        remote = load(tmp_path / "classifier", server.target)
        assert type(remote) is type(classifier)
        assert remote(TOKENS).logits.shape == (2, 2)


@pytest.mark.parametrize("name", ["lm_head.weight", "model.layers.1.self_attn.q_proj.weight"])
def test_a_missing_weight_is_not_made_up(mixtral, name, tmp_path):
    folder = shutil.copytree(mixtral[0], tmp_path / "copy")
    edit_tensors(folder, lambda tensors: tensors.pop(name))
    with pytest.raises(ValueError, match=f"lacks 1 weights, such as {name}"):
        expertd.from_pretrained(folder, mixtral[1])


def test_it_keeps_the_name_the_dtype_and_the_generation_config(mixtral, tmp_path):
    folder = shutil.copytree(mixtral[0], tmp_path / "copy")
    transformers.GenerationConfig(max_new_tokens=3).save_pretrained(folder)
    edit_config(folder, dtype=None, max_new_tokens=5)
    model = expertd.from_pretrained(folder, mixtral[1], disable_mmap=True)
    assert model.name_or_path == model.config.name_or_path == str(folder)
    assert (model.dtype, model.generation_config.max_new_tokens) == (torch.bfloat16, 3)
    (folder / "generation_config.json").unlink()
    assert expertd.from_pretrained(folder, mixtral[1]).generation_config.max_new_tokens == 5


def test_layers_can_be_offloaded_to_disk(mixtral, tmp_path):
    places = dict.fromkeys(["embed_tokens", "layers.0", "norm", "rotary_emb"], "cpu")
    places = {f"model.{name}": place for name, place in (places | {"layers.1": "disk"}).items()}
    options = {"device_map": places | {"lm_head": "cpu"}, "offload_folder": tmp_path}
    model = expertd.from_pretrained(*mixtral, dtype=torch.float32, **options)
    assert torch.equal(model(TOKENS).logits, load(*mixtral)(TOKENS).logits)


def test_router_logits_are_refused_unless_only_the_checkpoint_asks(mixtral, tmp_path):
    folder, target = mixtral
    with pytest.raises(NotImplementedError, match="output_router_logits"):
        load(folder, target, output_router_logits=True)(TOKENS)
    edit_config(shutil.copytree(folder, tmp_path / "copy"), output_router_logits=True)
    assert load(tmp_path / "copy", target)(TOKENS).aux_loss is None


def test_a_forward_pass_may_track_gradients_but_a_backward_pass_is_refused(mixtral):
    model = load(*mixtral)
    expected = model(TOKENS).logits
    with torch.enable_grad():
        output = model(TOKENS, labels=TOKENS)
    assert torch.equal(output.logits, expected)
    with pytest.raises(NotImplementedError, match="no gradients"):
        output.loss.backward()


def test_deleting_a_model_frees_its_weights_at_once(mixtral):
    model = load(*mixtral)
    gc.collect()
    weights = weakref.ref(model.model.embed_tokens)
    del model
    assert weights() is None


def test_the_benchmark_runs(monkeypatch, capsys):
    sizes = ["--num_hidden_layers=2", "--vocab_size=256", "--hidden_size=64", "--head_dim=16"]
    sizes += ["--moe_intermediate_size=32", "--num_experts=16", "--prompt=4", "--steps=4"]
    flags = [f"--expertd={BIN}/expertd", "--device=cpu", "--rounds=1", *sizes]
    monkeypatch.setattr(sys, "argv", ["generate.py", *flags])
    runpy.run_path(str(ROOT / "bench/generate.py"), run_name="__main__")
    table = capsys.readouterr().out
    rows = [line.split() for line in table.splitlines() if "remote" in line]
    assert [row[0] for row in rows] == ["1", "32"]
    assert all(float(row[5]) < 0.02 for row in rows), table


GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
GENERATE = """
import json, re, sys, torch, transformers, expertd
name, target = sys.argv[1:]
peak = lambda: int(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1]) >> 10
tokenizer = transformers.AutoTokenizer.from_pretrained(name)
chat = [{"role": "user", "content": "In two sentences, why is the sky blue?"}]
prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
before = peak()
if target:
    model = expertd.from_pretrained(name, target=target)
else:
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
ids = model.generate(**prompt, max_new_tokens=80, do_sample=False)[0]
text = tokenizer.decode(ids[prompt.input_ids.shape[1] :], skip_special_tokens=True)
run = {"prompt": prompt.input_ids.shape[1], "ids": ids.tolist(), "text": text}
print(json.dumps(run | {"before": before, "peak": peak()}))
"""


@pytest.mark.skipif(
    "EXPERTD_LARGE_TESTS" not in os.environ, reason="EXPERTD_LARGE_TESTS is not set"
)
def test_a_trained_model_agrees_in_less_memory(device, tmp_path):
    def generate(label, name, target):
        run = json.loads(subprocess.check_output([sys.executable, "-c", GENERATE, name, target]))
        print(f"\n{label}, BF16: {run['before']} MiB, then {run['peak']} MiB: {run['text']}")
        return run

    folder = huggingface_hub.snapshot_download(GRANITE)
    small = strip(folder, tmp_path / "stripped")
    with Server(f"--model={folder}", f"--device={device}") as server:
        local = generate("local", GRANITE, "")
        whole = generate("remote", GRANITE, server.target)
        stripped = generate("stripped", small, server.target)
        assert whole["ids"] == stripped["ids"]
        assert max(whole["peak"], stripped["peak"]) < local["peak"] / 2

        remote, oracle = load(small, server.target), load_oracle(folder)
        tokens, start = torch.tensor([whole["ids"]]), whole["prompt"] - 1
        exact = oracle(tokens).logits
        actual, followed = check_logits(remote, oracle, tokens)
        del oracle
        remote_bf16 = expertd.from_pretrained(small, server.target)(tokens).logits
    local_bf16 = transformers.AutoModelForCausalLM.from_pretrained(folder)(tokens).logits

    def compare(label, logits, expected):
        errors = ((logits - expected).norm(dim=-1) / expected.norm(dim=-1))[0]
        differ = (logits.argmax(-1) != expected.argmax(-1))[0]
        print(
            f"{label}: median error {errors.median():.4f}, worst {errors.max():.4f}; another top "
            f"token in {differ.sum()} of {len(differ)} rows, and in {differ[start:].sum()} of the "
            f"answer's {len(differ) - start}"
        )
        return errors.median(), differ[start:].sum()

    # Near ties among experts go either way in BF16, so the texts can part, as they do between
    # transformers' own BF16 and FP32. With the same routes, each greedy choice must be the same.
    _, other_choices = compare("remote FP32, local FP32 with its routes", actual, followed)
    remote_error, _ = compare("remote FP32, local FP32", actual, exact)
    compare("remote BF16, local FP32", remote_bf16, exact)
    local_error, _ = compare("local BF16, local FP32", local_bf16, exact)
    assert other_choices == 0
    assert remote_error < local_error


def test_the_target_may_be_a_list(mixtral):
    folder, whole = mixtral
    with serve(folder, "--shard=0/2") as first, serve(folder, "--shard=1/2") as second:
        split = load(folder, [first.target, second.target])
        assert torch.equal(split(TOKENS).logits, load(folder, whole)(TOKENS).logits)
    with pytest.raises(expertd.InvalidArgumentError, match="a list of them"):
        expertd.Client([("127.0.0.1", 1)])


@torch.no_grad()
def test_a_deep_copy_has_its_own_weights_and_outlives_the_original(mixtral, tmp_path):
    model = load(*mixtral)
    expected = model(TOKENS).logits
    twin = copy.deepcopy(model)
    model.model.norm.weight.zero_()
    assert torch.equal(twin(TOKENS).logits, expected)
    twin.model.norm.weight.mul_(2)
    assert not model(TOKENS).logits.any()

    original = weakref.ref(model.model.norm.weight)
    del model
    assert original() is None
    copy.deepcopy(twin).save_pretrained(tmp_path)
    assert torch.equal(load(tmp_path, mixtral[1])(TOKENS).logits, 2 * expected)
