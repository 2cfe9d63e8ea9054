"""peft adapters: one that reaches a remote block is refused, and any other gives peft's result."""

import copy
import functools
import shutil

import expertd
import peft
import pytest
import torch
from checkpoints import load_oracle, random_model
from programs import strip
from remote_models import TOKENS, check_logits, load, serve
from safetensors.torch import load_file, save_file

lora = functools.partial(peft.LoraConfig, r=4, init_lora_weights=False)
ATTENTION = ["q_proj", "v_proj"]
ON_A_BLOCK = {
    "experts": ("qwen3_moe", lora(target_modules=ATTENTION, target_parameters=["gate_up_proj"])),
    "experts-alone": ("gpt_oss", lora(target_modules=[], target_parameters=["experts.down_proj"])),
    "shared": ("qwen2_moe", lora(target_modules=[*ATTENTION, "gate_proj", "up_proj", "down_proj"])),
    "published-names": ("mixtral", lora(target_modules=[*ATTENTION, "w1", "w2", "w3"])),
    "regex": ("qwen2_moe", lora(target_modules=r".*\.(q_proj|shared_expert_gate)")),
    "all-linear": ("qwen3_moe", lora(target_modules="all-linear")),
    "saved-router": ("qwen3_moe", lora(target_modules=ATTENTION, modules_to_save=["gate"])),
    "saved-block": ("mixtral", lora(target_modules=ATTENTION, modules_to_save=["mlp"])),
    "router-beside-experts": ("gemma4_text", lora(target_modules=[*ATTENTION, "router.proj"])),
    "shared-beside-block": ("granitemoeshared", lora(target_modules=[*ATTENTION, "input_linear"])),
    "ia3": (
        "qwen2_moe",
        peft.IA3Config(target_modules=["k_proj", "down_proj"], feedforward_modules=["down_proj"]),
    ),
}
AROUND_A_BLOCK = {"target_modules": ATTENTION, "modules_to_save": ["layers.1"]}
ELSEWHERE = {
    "attention": ("mixtral", lora(target_modules=ATTENTION, modules_to_save=["lm_head"])),
    "dense-layer": ("gemma4_text", lora(target_modules=[*ATTENTION, "mlp.up_proj"])),
    "all-linear": ("gpt_oss", lora(target_modules="all-linear")),  # Its block has no Linear.
}


def refused():
    return pytest.raises(ValueError, match=r"(?i)merge .* serve")


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """A function from a family to a checkpoint, and its server's address."""
    servers = []

    @functools.cache
    def start(family):
        folder = tmp_path_factory.mktemp(family)
        random_model(family).save_pretrained(folder)
        servers.append(serve(folder))
        return folder, servers[-1].target

    yield start
    for server in servers:
        server.__exit__()


def train(folder, config, out):
    """Saves a random adapter, and gives the local model with it."""
    torch.manual_seed(1)
    model = peft.get_peft_model(load_oracle(folder), copy.deepcopy(config))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "modules_to_save" in name:
                parameter.mul_(1.5)
    model.save_pretrained(out)
    return model.eval().get_base_model()


def beside(folder, adapter, out):
    return shutil.copytree(adapter, shutil.copytree(folder, out), dirs_exist_ok=True)


@pytest.mark.parametrize("case", ON_A_BLOCK)
def test_an_adapter_on_a_block_is_refused_and_leaves_the_model_as_it_was(case, served, tmp_path):
    family, config = ON_A_BLOCK[case]
    folder, target = served(family)
    adapter = tmp_path / "adapter"
    train(folder, config, adapter)
    model = load(folder, target)
    expected = model(TOKENS).logits
    for attach in (
        lambda: peft.PeftModel.from_pretrained(model, adapter),
        lambda: peft.get_peft_model(model, copy.deepcopy(config)),
        lambda: peft.get_peft_model(torch.nn.Sequential(model), lora(**AROUND_A_BLOCK)),
        lambda: peft.inject_adapter_in_model(copy.deepcopy(config), model),
        lambda: model.load_adapter(str(adapter)),
        lambda: model.add_adapter(copy.deepcopy(config)),
        lambda: model.model.add_adapter(copy.deepcopy(config)),
        lambda: expertd.from_pretrained(adapter, target),
        lambda: expertd.from_pretrained(beside(folder, adapter, tmp_path / "whole"), target),
        lambda: expertd.from_pretrained(
            beside(strip(folder, tmp_path / "stripped"), adapter, tmp_path / "both"), target
        ),
    ):
        with refused():
            attach()
    assert torch.equal(model(TOKENS).logits, expected)

    model.add_adapter(lora(target_modules=ATTENTION), "first")
    with refused():
        model.load_adapter(str(adapter), "second")
    assert list(model.peft_config) == ["first"]
    tuned = peft.get_peft_model(load(folder, target), lora(target_modules=ATTENTION))
    if config.peft_type == "LORA":
        with refused():
            tuned.load_adapter(adapter, "second")


@pytest.mark.parametrize("case", ELSEWHERE)
def test_an_adapter_elsewhere_gives_the_local_result(case, served, tmp_path):
    family, config = ELSEWHERE[case]
    folder, target = served(family)
    adapter = tmp_path / "adapter"
    local = train(folder, config, adapter)
    loaded = load(folder, target)
    loaded.load_adapter(str(adapter))
    both = beside(folder, adapter, tmp_path / "whole")
    for remote in (
        loaded,
        peft.PeftModel.from_pretrained(load(folder, target), adapter).get_base_model(),
        expertd.from_pretrained(adapter, target, dtype=torch.float32),
        expertd.from_pretrained(both, target, dtype=torch.float32),
        expertd.from_pretrained(strip(both, tmp_path / "stripped"), target, dtype=torch.float32),
    ):
        check_logits(remote, local)
    loaded.save_pretrained(tmp_path / "again")
    assert (tmp_path / "again/adapter_model.safetensors").exists()


def test_an_adapter_that_transformers_would_load_in_part_is_left_to_peft(served, tmp_path):
    folder, target = served("qwen3_moe")
    local = train(folder, lora(target_modules=ATTENTION, use_dora=True), tmp_path)
    model = load(folder, target)
    with pytest.raises(ValueError, match="magnitude_vector"):
        model.load_adapter(str(tmp_path))
    check_logits(model, load_oracle(folder))
    tuned = peft.PeftModel.from_pretrained(load(folder, target), tmp_path)
    check_logits(tuned.get_base_model(), local)


@pytest.mark.parametrize("block", ["mlp", "block_sparse_moe"])
def test_weights_for_a_block_are_refused_even_if_the_config_hides_them(block, served, tmp_path):
    folder, target = served("mixtral")
    train(folder, lora(target_modules=ATTENTION), tmp_path)
    weights = load_file(tmp_path / "adapter_model.safetensors")
    weights[f"base_model.model.model.layers.1.{block}.gate.lora_A.weight"] = torch.ones(4, 160)
    save_file(weights, tmp_path / "adapter_model.safetensors")
    config = peft.PeftConfig.from_pretrained(tmp_path)
    for attach in (
        lambda model: peft.PeftModel.from_pretrained(model, tmp_path),
        lambda model: model.load_adapter(str(tmp_path)),
        lambda model: peft.inject_adapter_in_model(config, model, state_dict=weights),
        lambda model: model.load_state_dict(load_oracle(folder).state_dict(), strict=False),
    ):
        with refused():
            attach(load(folder, target))


def test_an_adapter_in_the_folder_is_not_ignored_for_want_of_peft(served, tmp_path, monkeypatch):
    folder, target = served("mixtral")
    train(folder, lora(target_modules=ATTENTION), tmp_path)
    monkeypatch.setattr("expertd._transformers.adapters.is_peft_available", lambda: False)
    with pytest.raises(ImportError, match="holds an adapter"):
        expertd.from_pretrained(tmp_path, target)
