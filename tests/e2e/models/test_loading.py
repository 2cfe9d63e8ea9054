"""Checkpoints as tools and users leave them: each is served as transformers runs it, or refused."""

import contextlib
import json
import os
import random
import shutil
import signal
import subprocess
import time
from pathlib import Path

import peft
import pytest
import torch
from checkpoints import edit_config, edit_tensors, load_oracle, moe_block, moe_layers, random_model
from edits import LAYOUTS, Checkpoint
from families import EXPERTS
from oracle import check_checkpoint, served_layers
from programs import ANY_PORTS, BIN, Server

pytestmark = pytest.mark.filterwarnings("ignore:Initializing zero-element tensors")


def check_saved(folder):
    return check_checkpoint(folder, "cpu", moe_block(load_oracle(folder), 1))


def model_refusal(folder):
    with pytest.raises(AssertionError) as failure, Server(f"--model={folder}", "--device=cpu"):
        pass
    return str(failure.value)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("deepseek_v3", {"norm_topk_prob": None}),
        ("deepseek_v3", {"n_routed_experts": 16, "num_local_experts": EXPERTS}),
        ("deepseek_v3", {"moe_layer_freq": 2}),
        ("deepseek_v2", {"norm_topk_prob": True}),
        ("gemma4_text", {"num_experts_per_tok": 5, "rms_norm_eps": 0.0}),
        ("gpt_oss", {"swiglu_limit": 0.5, "swiglu_alpha": 3.0}),
        ("gpt_oss", {"swiglu_limit": float("inf")}),
        ("granitemoeshared", {"shared_intermediate_size": 0}),
        ("lfm2_moe", {"use_expert_bias": False}),
        ("llama4_text", {"moe_layers": [1, 3, 5], "interleave_moe_layer_step": 0}),
        ("mixtral", {"hidden_act": "gelu_fast", "top_k_experts": 1}),
        ("qwen3_moe", {"mlp_only_layers": [0, -1]}),
    ],
    ids=str,
)
def test_a_config_is_read_as_transformers_reads_it(family, changes, tmp_path):
    random_model(family).save_pretrained(tmp_path)
    edit_config(tmp_path, **changes)
    check_saved(tmp_path)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("glm4_moe_lite", {"first_k_dense_replace": 2, "mlp_layer_types": None}),
        ("nemotron_h", {"num_hidden_layers": 1}),
    ],
)
def test_a_stale_key_hides_no_layer(family, changes, tmp_path):
    random_model(family).save_pretrained(tmp_path)
    edit_config(tmp_path, **changes)
    with Server(f"--model={tmp_path}", "--device=cpu") as server:
        assert served_layers(server) == moe_layers(load_oracle(tmp_path)) == [1]


@pytest.mark.parametrize(
    ("family", "key"),
    [
        ("deepseek_v3", "n_shared_experts"),
        ("nemotron_h", "moe_shared_expert_intermediate_size"),
        ("qwen2_moe", "shared_expert_intermediate_size"),
    ],
)
def test_a_shared_expert_of_size_zero(family, key, tmp_path):
    random_model(family, **{key: 0}).save_pretrained(tmp_path)
    check_saved(tmp_path)


@pytest.mark.parametrize("family", ["gemma4", "mixtral", "nemotron_h", "qwen3_vl_moe"])
def test_a_model_saved_without_its_head(family, tmp_path):
    model = random_model(family)
    model.model.save_pretrained(tmp_path)
    check_checkpoint(tmp_path, "cpu", moe_block(model.float(), 1))


@pytest.mark.parametrize("layout", [layout for layout in LAYOUTS if layout != "no index"])
def test_the_files_are_read_as_transformers_reads_them(layout, tmp_path):
    random_model("olmoe").save_pretrained(tmp_path)
    Checkpoint(tmp_path).write(random.Random(0), layout)
    check_saved(tmp_path)


def test_pruned_experts_may_keep_their_numbers(tmp_path):
    def prune(tensors):
        for name in list(tensors):
            if ".experts.2." in name:
                del tensors[name]
            elif name.endswith("mlp.gate.weight"):
                tensors[name] = tensors[name][torch.arange(EXPERTS) != 2]

    random_model("olmoe").save_pretrained(tmp_path)
    edit_tensors(tmp_path, prune)
    edit_config(tmp_path, num_experts=EXPERTS - 1)
    check_saved(tmp_path)


def test_experts_that_transformers_would_put_out_of_order_are_refused(tmp_path):
    def rename_one(tensors):
        name = "model.layers.1.block_sparse_moe.experts.3.w2.weight"
        tensors[name.replace("block_sparse_moe", "mlp")] = tensors.pop(name)

    random_model("mixtral").save_pretrained(tmp_path)
    edit_tensors(tmp_path, rename_one)
    assert "mlp.experts.3.w2.weight must begin alike" in model_refusal(tmp_path)


def test_llm_compressor_records_its_pruning_beside_the_old_count(tmp_path):
    def record(method, counts):
        pruning = {"method": method, "num_experts": counts}
        config = {"quant_method": "compressed-tensors", "moe_sparsity_config": pruning}
        edit_config(tmp_path, num_experts=16, quantization_config=config)

    random_model("olmoe").save_pretrained(tmp_path)
    block = moe_block(load_oracle(tmp_path), 1)
    record("prune", [EXPERTS, EXPERTS])
    check_checkpoint(tmp_path, "cpu", block)
    record("prune", [None, EXPERTS])
    assert "must keep the same number of experts, got 12, 16" in model_refusal(tmp_path)
    record("prune", [2, 2])
    assert "experts per token must be 1 to 2, got 3" in model_refusal(tmp_path)
    record("novice", [EXPERTS, EXPERTS])
    assert 'moe_sparsity_config: method must be "prune"' in model_refusal(tmp_path)


@pytest.mark.parametrize(
    "stale",
    [
        {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"},
        {"quant_method": "gptq", "bits": 4},
        {"quant_method": "compressed-tensors", "format": "pack-quantized"},
    ],
    ids=lambda config: config["quant_method"],
)
def test_a_merge_into_bf16_may_keep_its_quantization_config(stale, tmp_path):
    random_model("qwen3_moe").save_pretrained(tmp_path)
    block = moe_block(load_oracle(tmp_path), 1)
    edit_config(tmp_path, quantization_config=stale)
    assert check_checkpoint(tmp_path, "cpu", block)["formats"] == "BF16"


def test_scales_beside_plain_weights_are_ignored_only_if_they_have_been_applied(tmp_path):
    def add_scales(tensors):
        for name in [name for name in tensors if ".experts." in name]:
            tensors[name + "_scale"] = torch.full((len(tensors[name]), 1), 0.01)

    random_model("olmoe").save_pretrained(tmp_path)
    block = moe_block(load_oracle(tmp_path), 1)
    edit_tensors(tmp_path, add_scales)
    config = {"quant_method": "compressed-tensors", "format": "dense"}
    edit_config(tmp_path, quantization_config=config | {"quantization_status": "decompressed"})
    check_checkpoint(tmp_path, "cpu", block)
    edit_config(tmp_path, quantization_config=config | {"quantization_status": "frozen"})
    assert "weight_scale has no place" in model_refusal(tmp_path)


def test_kimi_k2_is_served_without_its_code_or_its_prediction_layer(tmp_path):
    def add_layer(tensors):
        for name in [name for name in tensors if "layers.1.mlp.experts" in name]:
            extra = name.replace("layers.1.", "layers.2.")
            tensors[extra] = tensors[name].to(torch.float8_e4m3fn)
            tensors[extra + "_scale_inv"] = torch.ones(1, 1)

    random_model("deepseek_v3", n_group=1, topk_group=1).save_pretrained(tmp_path)
    block = moe_block(load_oracle(tmp_path), 1)
    edit_tensors(tmp_path, add_layer)
    edit_config(
        tmp_path,
        model_type="kimi_k2",
        auto_map={"AutoConfig": "configuration_deepseek.DeepseekV3Config"},
        scoring_func="sigmoid",
        topk_method="noaux_tc",
        num_nextn_predict_layers=1,
        quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128]},
    )
    check_checkpoint(tmp_path, "cpu", block)


def save_with_adapter(folder, pickled, **options):
    """Layer 0 is dense, and layer 1 has a shared expert."""
    model = random_model("qwen2_moe")
    model.save_pretrained(folder)
    block = moe_block(load_oracle(folder), 1)
    config = peft.LoraConfig(r=4, init_lora_weights=False, **options)
    peft.get_peft_model(model, config).save_pretrained(folder, safe_serialization=not pickled)
    return block


@pytest.mark.parametrize("pickled", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["q_proj"], "target_parameters": ["mlp.experts.gate_up_proj"]},
        {"target_modules": ["gate_proj", "up_proj", "down_proj"]},
        {"target_modules": r".*shared_expert_gate"},
        {"target_modules": ["q_proj"], "modules_to_save": ["shared_expert_gate"]},
    ],
    ids=["experts", "mlp", "pattern", "saved"],
)
def test_an_adapter_on_a_block_must_be_merged(options, pickled, tmp_path):
    save_with_adapter(tmp_path, pickled, **options)
    assert "merge the adapter" in model_refusal(tmp_path)
    (tmp_path / "config.json").unlink()
    assert "merge the adapter" in model_refusal(tmp_path)


@pytest.mark.parametrize(
    ("targets", "pickled"),
    [(["q_proj", "v_proj"], False), (["q_proj", "v_proj"], True), (r".*attn\.[qo]_proj", False)],
    ids=str,
)
def test_an_adapter_outside_the_blocks_is_left_to_the_caller(targets, pickled, tmp_path):
    block = save_with_adapter(tmp_path, pickled, target_modules=targets)
    check_checkpoint(tmp_path, "cpu", block)


def test_a_page_written_twice_is_refused(tmp_path):
    random_model("olmoe").save_pretrained(tmp_path, max_shard_size="1MB")
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
    shard = tmp_path / index["weight_map"]["model.layers.1.mlp.experts.5.up_proj.weight"]
    data = shard.read_bytes()
    middle = len(data) // 2
    shard.write_bytes(data[: middle + 4096] + data[middle:])
    assert f"{shard.name}: damaged: its tensors take" in model_refusal(tmp_path)


def bytes_read(process):
    return int(Path(f"/proc/{process.pid}/io").read_text().split()[1])


@contextlib.contextmanager
def stopped_while_loading(folder, size):
    """A server that is stopped with some of its `size` bytes read. It runs in short bursts until
    then, and starts again if one of them takes it too far."""
    command = [BIN / "expertd", f"--model={folder}", "--device=cpu", *ANY_PORTS]
    for _ in range(20):
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
            try:
                while server.poll() is None and bytes_read(server) < size / 10:
                    server.send_signal(signal.SIGCONT)
                    time.sleep(0.0005)
                    server.send_signal(signal.SIGSTOP)
                    os.waitid(os.P_PID, server.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
                assert server.poll() is None, server.stderr.read()
                if bytes_read(server) < size * 0.8:
                    yield server
                    return
            finally:
                server.kill()
    pytest.fail("the server was never caught while it loaded")


@pytest.mark.parametrize("change", ["copy", "copy with its times", "truncate"])
def test_a_file_that_changes_during_the_load_is_refused(change, tmp_path):
    sizes = {"hidden_size": 512, "intermediate_size": 512, "num_experts": 32}
    random_model("olmoe", **sizes).save_pretrained(tmp_path)
    path = tmp_path / "model.safetensors"
    other = shutil.copy2(path, tmp_path / "other")
    with open(other, "r+b") as file:
        file.seek(path.stat().st_size // 2)
        file.write(bytes(4096))
    shutil.copystat(path, other)

    with stopped_while_loading(tmp_path, path.stat().st_size) as server:
        if change == "truncate":
            os.truncate(path, 4096)
        elif change == "copy":
            shutil.copyfile(other, path)
        else:
            shutil.copy2(other, path)
        server.send_signal(signal.SIGCONT)
        log = server.communicate(timeout=30)[1]
    assert server.returncode == 1, log
    assert "model.safetensors: the file changed while it was being read" in log
