"""What the programs print when they work, and when they refuse."""

import csv
import signal
import time

import pytest
import torch
from checkpoints import edit_config, edit_tensors, random_model, random_tokens
from oracle import worst_row
from programs import ANY_PORTS, Load, Server, eventually, refusal, run

DOWN = "model.layers.1.mlp.experts.7.down_proj.weight"


def truncate(folder):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-10])


def replace_by_pointer(folder):
    (folder / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")


@pytest.mark.parametrize(
    ("damage", "text"),
    [
        (lambda folder: edit_tensors(folder, lambda t: t.pop(DOWN)), f"{DOWN} is missing"),
        (lambda folder: edit_config(folder, model_type="llama"), "'llama' is not supported"),
        (lambda folder: edit_config(folder, intermediate_size=64), "[64, 160], got [96, 160]"),
        (lambda folder: edit_config(folder, num_experts=1025), "1 to 1024, got 1025"),
        (lambda folder: (folder / "config.json").unlink(), "config.json: No such file"),
        (truncate, "model.safetensors: truncated"),
        (replace_by_pointer, "Git LFS pointer"),
    ],
)
def test_a_bad_checkpoint_is_refused_in_one_line(damage, text, tmp_path):
    random_model("olmoe").save_pretrained(tmp_path)
    damage(tmp_path)
    assert text in refusal("expertd", f"--model={tmp_path}", "--device=cpu", *ANY_PORTS)


def test_a_model_that_does_not_fit_is_refused_before_loading(device):
    # 660 GB.
    line = refusal("expertd", "--demo=deepseek-v3-fp8", f"--device={device}", *ANY_PORTS)
    assert "does not fit" in line
    assert "are free" in line


@pytest.mark.parametrize(
    ("flags", "text"),
    [
        ([], "either --model=DIR or --demo"),
        (["--demo=huge"], "the presets are small"),
        (["--demo", "--device=tpu"], "auto, cuda or cpu"),
        (["--demo", "--layers=2-9"], "MoE layers are 0-3"),
        (["--demo", "--experts=8-16"], "experts are 0-15"),
        (["--demo", "--shard=4/4"], "I from 0 to N-1"),
        (["--demo", "--shard=0/5"], "at most the model's 4"),
        (["--demo", "--shard=0/2", "--layers=0"], "either --shard or --layers"),
        (["--demo", "--batch_timeout=1ms"], "must be 10ms to"),
        (["--demo", "--listen=0.0.0.0:0"], "--allow_unauthenticated"),
        (["--demo", "--listen=50051"], "expected an address"),
        (["--demo", "--max_batch_tokens=0"], "1 to 65536"),
        (["--demo", "--no_such_flag"], "no_such_flag"),
    ],
)
def test_bad_server_flags_are_refused_in_one_line(flags, text):
    assert text in refusal("expertd", *ANY_PORTS, *flags)


@pytest.mark.parametrize(
    ("command", "text"),
    [
        (["expertd", "--modle=x"], "--modle; did you mean --model?"),
        (["expertd", "--tls-cert", "x"], "did you mean --tls_cert?"),
        (["expertd", "-threads=2"], "did you mean --cpu_threads?"),
        (["expertd", "--xyz\n"], "--xyz\\n; see --help"),
        (["expertctl", "--noretry", "--layer", "-1", "--tagret=x"], "did you mean --target?"),
        (["expertctl", "descrbe"], "did you mean describe?"),
        (["expertd_bench", "--token=1"], "did you mean --tokens?"),
    ],
)
def test_a_slip_gets_a_suggestion(command, text):
    assert text in refusal(*command)


def compare(part, whole):
    """What differs in a part's description, with its weights as a share of the whole's."""
    mine, theirs = part.describe(), whole.describe()
    assert mine.keys() == theirs.keys()
    assert mine.pop("digest") != theirs["digest"]
    share = int(mine.pop("weight_bytes")) / int(theirs["weight_bytes"])
    return dict(mine.items() - theirs.items()), pytest.approx(share, abs=0.02)


def test_describe_gives_the_size_of_the_weights_as_held(demo, device):
    weights = 4 * 16 * 3 * 256 * 128
    bits = 8 * int(demo.describe()["weight_bytes"]) / weights
    assert bits == pytest.approx(12.4 if device == "cuda" else 16.25, abs=0.15)


def test_a_layer_range_keeps_numbers_bits_and_fingerprint(demo, device):
    x = random_tokens(3, 256)
    with Server("--demo", "--layers=2-3", f"--device={device}") as part:
        assert compare(part, demo) == ({"layers": "2-3", "missing_layers": "0-1"}, 1 / 2)
        outputs = [server.forward(3, hidden_states=x)["output"] for server in (demo, part)]
        assert torch.equal(*outputs)


def test_expert_shards_give_partial_sums_only_on_request(demo, device):
    x = random_tokens(20, 256)
    total = 0
    for experts, count in (("0-4", 5), ("5-15", 11)):
        with Server("--demo", f"--experts={experts}", f"--device={device}") as shard:
            assert compare(shard, demo) == (
                {"experts": experts, "missing_layers": "0-3"},
                count / 16,
            )
            line = refusal("expertctl", *shard.forward_arguments(0, {"hidden_states": x}))
            assert "FAILED_PRECONDITION: allow_partial" in line
            total += shard.forward(0, "--allow_partial", hidden_states=x)["output"]
    assert total.dtype == torch.float32
    worst_row(total, demo.forward(0, "--output_dtype=F32", hidden_states=x)["output"], 1e-6)


def test_fp8_hidden_states_mean_their_codes_times_their_scales(demo):
    codes, scales = random_tokens(5, 256, torch.float8_e4m3fn), torch.rand(5, 2) + 0.5
    values = (codes.float() * scales.repeat_interleave(128, 1)).bfloat16()
    output = demo.forward(0, hidden_states=codes, hidden_scales=scales)["output"]
    assert torch.equal(output, demo.forward(0, hidden_states=values)["output"])


def test_a_callers_logits_replace_the_routers(demo):
    logits = random_tokens(5, 16, torch.float32)
    reply = demo.forward(
        0, "--return_routing", hidden_states=random_tokens(5, 256), router_logits=logits
    )
    best = logits.topk(4)
    assert torch.equal(reply["topk_ids"].long(), best.indices)
    torch.testing.assert_close(reply["topk_weights"], best.values.softmax(1))


def test_forward_keeps_leading_dimensions_and_takes_routes(demo):
    x = random_tokens(6, 256).reshape(2, 3, 256)
    routed = demo.forward(0, "--return_routing", hidden_states=x)
    assert (routed["output"].shape, routed["topk_ids"].shape) == (x.shape, (2, 3, 4))
    routes = {"topk_ids": routed["topk_ids"].long(), "topk_weights": routed["topk_weights"]}
    assert torch.equal(demo.forward(0, hidden_states=x, **routes)["output"], routed["output"])


@pytest.mark.parametrize(
    ("tensors", "text"),
    [
        ({"x": torch.ones(1, 256)}, "hidden_states is missing"),
        ({"hidden_states": torch.ones(1, 256).double()}, "F64 is not supported"),
        ({"hidden_states": torch.ones(1, 256), "topk_idx": torch.ones(1, 2)}, "topk_idx will not"),
        ({"hidden_states": torch.ones(1, 256).byte()}, "cannot carry the dtype U8"),
        ({"hidden_states": torch.ones(1, 8)}, "INVALID_ARGUMENT: hidden_states"),
    ],
)
def test_a_bad_input_file_is_refused_and_nothing_is_written(demo, tensors, text):
    (demo.folder / "out").write_text("earlier")
    assert text in refusal("expertctl", *demo.forward_arguments(0, tensors))
    assert (demo.folder / "out").read_text() == "earlier"


def test_describe_fails_once_the_server_has_gone():
    with Server("--demo", "--device=cpu") as server:
        pass
    assert "UNAVAILABLE" in refusal("expertctl", "describe", f"--target={server.target}")


def test_load_tabulates_each_size(demo):
    flags = ["--callers=5", "--tokens=1,600", "--walk", "--pause=1ms", "--check", "--duration=1s"]
    with Load(f"--target={demo.target}", *flags) as load:
        rows = load.finish()
    assert [(row["tokens"], row["callers"]) for row in rows] == [(1, 3), (600, 2)]
    for row in rows:
        assert 0 < row["compute_us"] <= row["p50_us"] <= row["p99_us"]
        assert 0 <= row["calls"] - row["tokens_per_s"] // row["tokens"] <= row["callers"]
    assert all(demo.metric("expertd_layer_batches_total", layer) > 1 for layer in "0123")


def test_open_loop_load_keeps_its_rate_and_counts_a_stall_against_every_call(demo):
    flags = ["--rate=500", "--callers=2", "--dtype=F8_E4M3", "--duration=2s"]
    before = demo.metric("expertd_tokens_total")
    with Load(f"--target={demo.target}", *flags) as load:
        eventually(lambda: demo.metric("expertd_tokens_total") > before + 300 * 8)
        demo.process.send_signal(signal.SIGSTOP)
        time.sleep(0.5)
        demo.process.send_signal(signal.SIGCONT)
        (row,) = load.finish()
    assert row["calls"] > 850
    assert row["p99_us"] > 400_000


@pytest.mark.parametrize(
    ("flags", "text"),
    [
        (["--tokens=1,x"], "--tokens must be numbers"),
        (["--tokens=1,2"], "one for each of --callers=1"),
        (["--dtype=I32"], "--dtype must be"),
        (["--rate=10", "--pause=1ms"], "either --rate or --pause"),
        (["--layer=9"], "NOT_FOUND"),
        (["--duration=10ms", "--csv=/"], "cannot write /"),
    ],
)
def test_bad_load_flags_are_refused_in_one_line(demo, flags, text):
    assert text in refusal("expertctl", "load", f"--target={demo.target}", *flags)


def test_the_benchmark_writes_its_table(device, tmp_path):
    flags = [f"--device={device}", "--preset=small,96/64/5/2", "--tokens=1,70"]
    assert run("expertd_bench", *flags, f"--csv={tmp_path}/table").returncode == 0
    rows = list(csv.DictReader((tmp_path / "table").read_text().splitlines()))
    assert [row["tokens"] for row in rows] == ["1", "70"] * 2
    assert all(float(row["us"]) > 0 and 0 < float(row["rel_err"]) < 0.02 for row in rows)


@pytest.mark.parametrize("program", ["expertd", "expertctl", "expertd_bench"])
def test_help_lists_the_flags(program):
    result = run(program, "--help")
    assert result.returncode == 0
    assert "Flags, with their defaults:\n  --" in result.stdout
