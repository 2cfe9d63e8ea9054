"""Servers with other weights, experts or numerics than a client assumes are never used."""

import contextlib
import dataclasses
import random
import shutil

import expertd
import grpc
import pytest
import torch
from checkpoints import edit_tensors, random_model, random_tokens
from forwarder import Forwarder
from generated import connect, wire
from programs import Server, run

BLOCK = "model.layers.1.mlp."


@pytest.fixture
def serve():
    with contextlib.ExitStack() as servers:
        yield lambda *flags: servers.enter_context(Server(*flags))


def model():
    """Layer 1 has a shared expert, and more selection biases than the fingerprint samples."""
    return random_model("deepseek_v3", n_routed_experts=128, moe_intermediate_size=32)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    model().save_pretrained(folder)
    return folder


def edited(original, folder, edit):
    shutil.copytree(original, folder)
    edit_tensors(folder, edit)
    return folder


def prune_by_bias(tensors):
    tensors[BLOCK + "gate.e_score_correction_bias"][64:] = -1e4


def zero_router_rows(tensors):
    tensors[BLOCK + "gate.weight"][-3:] = 0


def narrow_the_experts(tensors):
    for name, tensor in tensors.items():
        if name.startswith(BLOCK + "experts.") and "up_proj" in name:
            tensor[-len(tensor) // 4 :] = 0


def flip_last_bit(name):
    def edit(tensors):
        tensors[BLOCK + name].view(torch.int16)[-1, -1] ^= 1

    return edit


def client_of(*servers, **options):
    return expertd.Client(",".join(server.target for server in servers), **options)


@pytest.mark.parametrize("edit", [prune_by_bias, zero_router_rows, narrow_the_experts])
def test_replicas_with_one_fingerprint_and_other_weights_are_refused(
    original, serve, tmp_path, device, edit
):
    right = serve(f"--model={original}", f"--device={device}")
    wrong = serve(f"--model={edited(original, tmp_path / 'copy', edit)}", f"--device={device}")
    x = random_tokens(8)
    with pytest.raises(expertd.Error, match=r"different weights in .* layer 1"):
        client_of(right, wrong).forward(1, x)

    info = client_of(right).describe()
    assert wrong.describe()["fingerprint"] == info.fingerprint
    both = client_of(right, wrong, digests=info.digests)
    calls = [both.submit(1, x) for _ in range(16)]
    assert all(torch.equal(call.wait(), client_of(right).forward(1, x)) for call in calls)
    assert wrong.metric("expertd_tokens_total") == 0
    ignored = {server.address: server.ignored_because for server in both.describe().servers}
    assert not ignored[right.target]
    assert "other weights" in ignored[wrong.target]
    with pytest.raises(expertd.Error, match="other weights"):
        client_of(wrong, digests=info.digests).forward(1, x)


def test_a_replica_that_comes_back_with_one_bit_changed_is_ignored(original, serve, tmp_path):
    first = serve(f"--model={original}", "--device=cpu")
    client = client_of(first, connect_timeout=5)
    client.forward(1, random_tokens(1))
    first.kill()
    copy = edited(original, tmp_path / "copy", flip_last_bit("experts.7.down_proj.weight"))
    serve(f"--model={copy}", "--device=cpu", f"--listen={first.target}")
    with pytest.raises(expertd.Error, match="expert 7 of layer 1"):
        client.forward(1, random_tokens(1))


@pytest.mark.parametrize("name", ["gate.weight", "shared_experts.down_proj.weight"])
def test_shards_must_agree_on_what_they_share(original, serve, tmp_path, name):
    copy = edited(original, tmp_path / "copy", flip_last_bit(name))
    low = serve(f"--model={original}", "--device=cpu", "--experts=0-63")
    high = serve(f"--model={copy}", "--device=cpu", "--experts=64-127")
    with pytest.raises(expertd.Error, match="the router or the shared weights"):
        client_of(low, high).forward(1, random_tokens(1))


def test_a_server_and_a_caller_find_one_digest_however_the_weights_lie(
    original, serve, tmp_path, device
):
    from expertd import _checkpoint

    model().save_pretrained(tmp_path, max_shard_size="1MB")
    shards = [
        serve(f"--model={tmp_path}", f"--device={device}", f"--experts={experts}")
        for experts in ("0-4", "5-127")
    ]
    assert client_of(*shards).describe().digests == _checkpoint.identify(str(original))[1]
    assert client_of(shards[0]).describe().digests == {}


@pytest.mark.parametrize("family", ["gemma4", "gpt_oss", "nemotron_h", "qwen2_moe"])
def test_any_bit_of_any_tensor_of_a_block_changes_the_digest(tmp_path, family):
    from expertd import _checkpoint

    random_model(family).save_pretrained(tmp_path)
    names, _ = _checkpoint.block_tensors(str(tmp_path))
    seen = [_checkpoint.identify(str(tmp_path))[1]]
    dice = random.Random(1)
    for name in sorted(names):

        def flip_a_bit(tensors, name=name):
            data = tensors[name].view(-1).view(torch.uint8)
            data[dice.randrange(len(data))] ^= 1 << dice.randrange(8)

        edit_tensors(tmp_path, flip_a_bit)
        digests = _checkpoint.identify(str(tmp_path))[1]
        assert digests not in seen, name
        seen.append(digests)
    assert len(seen) > 4


def test_digests_keep_their_values(serve):
    """Stripped checkpoints store them."""
    info = client_of(serve("--demo", "--device=cpu")).describe()
    assert info.digests[0][:48] == "e2f00fcab96f66372cf821c2e353e8e2f8cbc68f3fd51281"


def test_a_malformed_digest_is_named():
    with pytest.raises(expertd.InvalidArgumentError, match="digests: expected that of layer 3"):
        expertd.Client("127.0.0.1:1", digests={3: "no hex"}).describe()


def test_a_server_swapped_behind_a_proxy_gives_no_wrong_sum(serve):
    low, high, other = (
        serve("--demo", "--device=cpu", f"--experts={experts}")
        for experts in ("0-7", "8-15", "0-3")
    )
    x = random_tokens(1024, 256, torch.float32)
    expected = client_of(low, high).forward(0, x)
    with Forwarder(low.target) as first, Forwarder(high.target) as second:
        client = client_of(first, second)
        client.forward(0, x[:1])
        first.upstream = other.target  # The connections for a large call are yet to be made.
        with pytest.raises(expertd.Error, match="holds experts 0-3"):
            client.forward(0, x)
        first.upstream = low.target
        assert torch.equal(client.forward(0, x), expected)


@pytest.mark.parametrize("field", ["fingerprint", "digest", "numerics"])
def test_a_request_names_what_it_assumes(pb, demo, field):
    request = {"layer": 0, "hidden_states": wire(random_tokens(1, 256))}
    with connect(demo) as stub:
        own = getattr(stub.Describe(pb.DescribeRequest()), field)
        assert own == demo.describe()[field]
        stub.Forward(pb.ForwardRequest(**request, **{field: own}))
        with pytest.raises(grpc.RpcError, match=f"{field}: this server") as refusal:
            stub.Forward(pb.ForwardRequest(**request, **{field: "another"}))
    assert refusal.value.code() == grpc.StatusCode.FAILED_PRECONDITION


def test_every_field_of_describe_reaches_python_and_the_command_line(pb, demo):
    fields = set(pb.DescribeResponse.DESCRIPTOR.fields_by_name)
    info = client_of(demo).describe()
    in_python = dataclasses.asdict(info) | dataclasses.asdict(info.servers[0])
    assert fields - set(in_python) == {"layer_digests"}
    printed = run("expertctl", "describe", f"--target={demo.target}").stdout
    left_out = {"first_expert", "experts_held", "options", "layer_digests"}
    assert {field for field in fields if f"{field}:" not in printed} == left_out
