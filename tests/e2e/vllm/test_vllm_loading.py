"""What an engine loads, and what it refuses to."""

import shutil

import expertd
import pytest
import safetensors
import torch
import vllm
from checkpoints import edit_config, edit_tensors
from engines import check_logprobs, engine, generate, save_model, worker_of
from expertd._vllm import support
from programs import strip
from remote_models import serve
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts


def methods_of(model):
    experts = (module for module in model.modules() if isinstance(module, RoutedExperts))
    return [type(module.quant_method).__name__ for module in experts]


def refused(folder, server, match, **options):
    with pytest.raises((ValueError, expertd.Error), match=match), engine(folder, server, **options):
        pass


def test_no_expert_is_allocated_or_read_and_none_can_be_replaced(qwen, monkeypatch):
    read, safe_open = [], safetensors.safe_open

    class Spy:
        def __init__(self, *arguments):
            self._file = safe_open(*arguments)
            self.keys = self._file.keys

        def __enter__(self):
            return self

        def __exit__(self, *_):
            pass

        def get_tensor(self, name):
            read.append(name)
            return self._file.get_tensor(name)

    monkeypatch.setattr(safetensors, "safe_open", Spy)
    with engine(qwen.folder, qwen.server) as llm:
        others = {n: t for n, t in qwen.oracle.state_dict().items() if ".experts." not in n}
        assert sorted(read) == sorted(others)
        held = worker_of(llm).get_model().parameters()
        assert sum(map(torch.numel, held)) == sum(map(torch.numel, others.values()))
        with pytest.raises(ValueError, match="servers would keep their own experts"):
            llm.collective_rpc("reload_weights")
        with pytest.raises(ValueError, match="sleep at level 2"):
            llm.collective_rpc("sleep", args=(2,))


def test_an_engine_that_is_not_configured_is_left_alone(qwen, monkeypatch):
    monkeypatch.setattr(vllm, "__version__", "0.37.0")
    with engine(qwen.folder, None, additional_config={"other": 1}) as llm:
        assert methods_of(worker_of(llm).get_model()) == ["UnquantizedFusedMoEMethod"] * 2


def test_a_stripped_checkpoint_from_the_hub_in_half_precision(qwen, tmp_path, monkeypatch):
    repository, commit = tmp_path / "models--tiny--stripped", "0" * 40
    (repository / "snapshots").mkdir(parents=True)
    strip(qwen.folder, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    # Offline, vLLM would resolve the name itself.
    monkeypatch.setattr("vllm.engine.arg_utils.get_model_path", lambda name, *_, **__: name)
    with engine("tiny/stripped", qwen.server, dtype="float16") as llm:
        assert llm.model_config.model == "tiny/stripped"
        check_logprobs(qwen.oracle, *generate(llm))


def test_dummy_weights_need_no_checkpoint(qwen, tmp_path):
    shutil.copy(qwen.folder / "config.json", tmp_path)
    with engine(tmp_path, qwen.server, load_format="dummy") as llm:
        assert methods_of(worker_of(llm).get_model()) == ["RemoteMethod"] * 2


def test_lora_on_attention_is_allowed(qwen):
    with engine(qwen.folder, qwen.server, enable_lora=True, lora_target_modules=["o_proj"]) as llm:
        check_logprobs(qwen.oracle, *generate(llm))


def test_a_checkpoint_without_routers_is_refused(qwen, tmp_path):
    remedy = "stripped of its routers.*expertctl strip"
    version_1 = shutil.copytree(qwen.folder, tmp_path / "1")
    edit_config(version_1, expertd_fingerprint=qwen.server.describe()["fingerprint"])
    refused(version_1, qwen.server, remedy)
    expertd.from_pretrained(qwen.folder, qwen.server.target).save_pretrained(tmp_path / "saved")
    refused(tmp_path / "saved", qwen.server, remedy)


def test_servers_with_one_other_weight_are_refused(qwen, tmp_path):
    other = shutil.copytree(qwen.folder, tmp_path / "other")
    edit_tensors(other, lambda all: all["model.layers.1.mlp.experts.7.up_proj.weight"][5, 9].neg_())
    refused(other, qwen.server, "other weights .* in expert 7 of layer 1")


def test_servers_that_lack_a_layer_are_refused(qwen):
    with serve(qwen.folder, "--layers=0") as server:
        refused(qwen.folder, server, r"no ready server holds the layers \[1\]")


def test_an_override_that_the_servers_would_not_follow_is_refused(qwen):
    refused(
        qwen.folder,
        qwen.server,
        "moe_intermediate_size 64",
        hf_overrides={"moe_intermediate_size": 64},
    )


def test_a_layer_that_stays_local_is_refused(qwen, monkeypatch):
    init = RoutedExperts.__init__

    def init_with_a_method_of_its_own(experts, *arguments, **options):
        init(experts, *arguments, **options)
        experts.quant_method = None

    with monkeypatch.context() as patch:
        patch.setattr(RoutedExperts, "__init__", init_with_a_method_of_its_own)
        refused(qwen.folder, qwen.server, "layers.0.mlp.experts did not become remote")


def test_a_layer_that_is_not_built_is_refused(qwen):
    complaint = r"MoE layers are \[0, 1\], but those that became remote in vLLM are \[1\]"
    refused(
        qwen.folder,
        qwen.server,
        complaint,
        load_format="dummy",
        hf_overrides={"mlp_only_layers": [0]},
    )


def test_another_version_is_refused(qwen, monkeypatch):
    monkeypatch.setattr(vllm, "__version__", "0.37.0")
    refused(qwen.folder, qwen.server, "vLLM 0.26 and 0.36, not 0.37.0")


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ("127.0.0.1:1", "must be an object"),
        ({"timout": 5}, "no option 'timout', only target, timeout"),
        ({"timeout": "5"}, "timeout must be a number, not '5'"),
    ],
)
def test_bad_options_are_refused(qwen, options, complaint):
    refused(qwen.folder, options, complaint)


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ({"enable_expert_parallel": True}, "--enable-expert-parallel"),
        ({"data_parallel_size": 2}, "--data-parallel-size"),
        ({"enable_lora": True}, "LoRA on experts"),
        ({"enable_lora": True, "lora_target_modules": ["o_proj", "experts"]}, "LoRA on experts"),
        ({"load_format": "sharded_state"}, "--load-format sharded_state"),
        ({"weight_transfer_config": {"backend": "nccl"}}, "--weight-transfer-config"),
        ({"kv_offloading_size": 1}, "KV cache of a step that failed"),
        ({"model_impl": "transformers"}, "vLLM's TransformersMoEForCausalLM"),
    ],
)
def test_settings_that_cannot_work_are_refused(qwen, arguments, complaint):
    arguments = EngineArgs(model=str(qwen.folder), skip_tokenizer_init=True, **arguments)
    config = arguments.create_engine_config()
    with pytest.raises(ValueError, match=complaint):
        support.check_config(config)


def test_multi_token_prediction_stays_local(tmp_path):
    whole = tmp_path / "whole"
    hidden = save_model(whole, "glm4_moe", num_hidden_layers=3, head_dim=64).config.hidden_size
    edit_config(whole, num_hidden_layers=2, num_nextn_predict_layers=1)

    def make_the_last_layer_a_predictor(tensors):
        added = {
            f"{norm}.weight": torch.ones(hidden) for norm in ("enorm", "hnorm", "shared_head.norm")
        }
        added["eh_proj.weight"] = torch.ones(hidden, 2 * hidden)
        tensors.update({f"model.layers.2.{name}": tensor for name, tensor in added.items()})

    edit_tensors(whole, make_the_last_layer_a_predictor)
    speculative = {"method": "mtp", "num_speculative_tokens": 1}
    stripped = strip(whole, tmp_path / "stripped")
    with serve(whole) as server, engine(stripped, server, speculative_config=speculative) as llm:
        assert methods_of(worker_of(llm).get_model()) == ["RemoteMethod"]
        assert methods_of(worker_of(llm).get_draft_model()) == ["UnquantizedFusedMoEMethod"]


def test_a_draft_model_with_the_same_layer_numbers_stays_local(qwen):
    speculative = {"method": "draft_model", "model": str(qwen.folder), "num_speculative_tokens": 1}
    with engine(qwen.folder, qwen.server, speculative_config=speculative) as llm:
        assert methods_of(worker_of(llm).get_model()) == ["RemoteMethod"] * 2
        assert methods_of(worker_of(llm).get_draft_model()) == ["UnquantizedFusedMoEMethod"] * 2
