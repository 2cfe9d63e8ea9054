"""Times decoding in transformers with remote MoE blocks, against local ones on the same device.

It makes a Qwen3-30B-A3B of a few layers and random weights, saves it and starts expertd on it.
Every model is fed the same tokens, and they take turns. The logits are compared with those of
grouped_mm. batched_mm is what `generate` switches to for decoding on a GPU.
"""

import argparse
import contextlib
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import expertd
import torch
import transformers
from safetensors.torch import save_file

QWEN3_30B_A3B = {
    "num_hidden_layers": 8,
    "vocab_size": 151936,
    "hidden_size": 2048,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
}
START = time.monotonic()


def log(text: str) -> None:
    print(f"[{time.monotonic() - START:5.1f} s] {text}", file=sys.stderr, flush=True)


def random_model(sizes: dict[str, int], device: str) -> Any:
    config = transformers.AutoConfig.for_model("qwen3_moe", norm_topk_prob=True, **sizes)
    classes: Any = transformers.AutoModelForCausalLM
    with torch.device(device):
        return classes.from_config(config, dtype=torch.bfloat16).eval()


def save(model: Any, folder: Path) -> None:
    """As save_pretrained, which would write one shard at a time."""
    tensors = model.state_dict()
    files = {name: f"{'.'.join(name.split('.')[:3])}.safetensors" for name in tensors}

    def write(file: str) -> None:
        save_file({n: t.cpu() for n, t in tensors.items() if files[n] == file}, folder / file)

    with ThreadPoolExecutor() as pool:
        list(pool.map(write, set(files.values())))
    index = {"metadata": {}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    model.config.save_pretrained(folder)


@contextlib.contextmanager
def serve(command: list[str], log_file: Path) -> Iterator[str]:
    """Gives the server's address."""
    ports = ["--listen=127.0.0.1:0", "--metrics_listen=127.0.0.1:0"]
    with log_file.open("w") as stderr, subprocess.Popen(command + ports, stderr=stderr) as server:
        try:
            while not (ready := re.search(r"ready on (\S+),", log_file.read_text())):
                if server.poll() is not None:
                    sys.exit(f"expertd did not start:\n{log_file.read_text()}")
                time.sleep(0.02)
            yield ready[1]
        finally:
            server.terminate()


@torch.inference_mode()
def decode(model: Any, tokens: torch.Tensor, prompt: int) -> Iterator[tuple[float, torch.Tensor]]:
    """The seconds and the logits of each step after the prompt."""
    output = model(tokens[:, :prompt], logits_to_keep=1)
    output.logits.argmax(-1).tolist()
    for token in tokens[:, prompt:].split(1, dim=1):  # type: ignore[no-untyped-call]
        start = time.perf_counter()
        output = model(token, past_key_values=output.past_key_values)
        output.logits.argmax(-1).tolist()  # Waits for the device, as generation does.
        yield time.perf_counter() - start, output.logits[:, 0]


def compare(local: Any, remote: Any, batch: int, flags: argparse.Namespace) -> None:
    shape = (batch, flags.prompt + flags.steps)
    tokens = torch.randint(local.config.vocab_size, shape, device=flags.device)
    on_gpu = flags.device == "cuda"
    names = ["grouped_mm", "batched_mm", "remote"]

    def run(name: str) -> Iterator[tuple[float, torch.Tensor]]:
        if name == "remote":
            yield from decode(remote, tokens, flags.prompt)
            return
        # For a prompt, batched_mm would copy an expert's weights for every route of every token.
        local.set_experts_implementation("grouped_mm")
        steps = decode(local, tokens, flags.prompt)
        yield next(steps)
        local.set_experts_implementation(name)
        yield from steps

    logits = {name: torch.cat([row for _, row in run(name)]).float() for name in names}  # Warms up.
    times: dict[str, list[float]] = {name: [] for name in names}
    peak = dict.fromkeys(names, float("nan"))
    for name in names * flags.rounds:
        if on_gpu:
            torch.cuda.reset_peak_memory_stats()
            weights = (remote if name == "remote" else local).get_memory_footprint()
            others = torch.cuda.memory_allocated() - weights
        times[name] += [seconds for seconds, _ in run(name)][1:]
        if on_gpu:
            peak[name] = (torch.cuda.max_memory_allocated() - others) / 2**30

    rates = {name: batch / statistics.median(times[name]) for name in names}
    expected = logits["grouped_mm"]
    for name in names:
        errors = (logits[name] - expected).norm(dim=-1) / expected.norm(dim=-1)
        same = (logits[name].argmax(-1) == expected.argmax(-1)).float().mean()
        print(
            f"{batch:5} {name:>10} {rates[name]:9.1f} {rates[name] / rates['grouped_mm']:6.2f} "
            f"{peak[name]:9.2f} {errors.median():13.4f} {errors.max():12.4f} {same:11.0%}",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--expertd", default=str(Path(__file__).parents[1] / "build/bin/expertd"))
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--scratch", help="where the checkpoint goes; it takes 11 GB")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 32])
    parser.add_argument("--prompt", type=int, default=128, help="tokens before the first step")
    parser.add_argument("--steps", type=int, default=24)
    parser.add_argument("--rounds", type=int, default=3)
    for name, size in QWEN3_30B_A3B.items():
        parser.add_argument(f"--{name}", type=int, default=size)
    flags = parser.parse_args()

    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    torch.backends.cuda.enable_cudnn_sdp(False)  # It makes a new plan for every length.
    torch.manual_seed(0)
    local = random_model({name: getattr(flags, name) for name in QWEN3_30B_A3B}, flags.device)
    log("made the model")
    with tempfile.TemporaryDirectory(dir=flags.scratch) as folder:
        save(local, Path(folder))
        log("saved it")
        command = [flags.expertd, f"--model={folder}", f"--device={flags.device}"]
        with serve(command, Path(folder, "log")) as target:
            log(f"expertd is ready on {expertd.Client(target).describe().device}")
            remote = expertd.from_pretrained(folder, target).to(flags.device)
            log("loaded the caller")
            print(
                "batch    experts  tokens/s  ratio  peak GiB  median error  worst error  same top-1"
            )
            for batch in flags.batches:
                compare(local, remote, batch, flags)
    log("done")


if __name__ == "__main__":
    main()
