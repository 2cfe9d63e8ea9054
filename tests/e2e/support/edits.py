"""What pruning, merging, resharding and editing by hand do to a checkpoint."""

import json
import re

import torch
from safetensors.torch import load_file, save_file

INDEX = "model.safetensors.index.json"
COUNT_KEYS = ["num_experts", "num_local_experts", "n_routed_experts"]
EXPERT = re.compile(r"(?<=\.experts\.)\d+")
STACKED = re.compile(r"experts\.\w+_proj(_bias)?$|moe\.(in|out)put_linear")
BY_EXPERT = re.compile(
    r"\.(gate|router|router\.layer|router\.proj)\.(weight|bias)$|correction_bias|expert_bias$"
    r"|per_expert_scale"
)

# Values for keys that bear on an MoE block in some family, and that other families ignore.
VALUES = {
    "decoder_sparse_step": [0, 1, 2],
    "first_k_dense_replace": [-1, 0, 1, 2],
    "hidden_act": ["gelu", "gelu_fast", "gelu_python", "relu", "swish"],
    "hidden_activation": ["silu", "gelu_new", "gelu_accurate"],
    "interleave_moe_layer_step": [0, 1, 2],
    "mlp_hidden_act": ["silu", "relu"],
    "mlp_only_layers": [[], [0], [0, 0, 7, -1]],
    "moe_layer_freq": [1, 2],
    "moe_layers": [[1], [1, 1, 9]],
    "n_group": [0, 1, 2, 5],
    "n_shared_experts": [0, 1, 2],
    "norm_topk_prob": [False, True],
    "num_dense_layers": [-1, 0, 1],
    "num_experts_per_tok": [1, 2, 4, 13],
    "output_multiplier": [-0.5, 2.0],
    "post_norm_eps": [0.0, 0.25],
    "rms_norm_eps": [0.0, 0.25],
    "routed_scaling_factor": [-1.0, 0.5, 3.0],
    "shared_intermediate_size": [0],
    "swiglu_alpha": [1.0, 2.5],
    "swiglu_limit": [0.5, 10.0, float("inf")],
    "top_k_experts": [1, 2],
    "topk_group": [1, 2, 9],
    "use_expert_bias": [False, True],
}


class Checkpoint:
    """A saved model's config and tensors, in memory. Each edit takes a random.Random."""

    def __init__(self, folder):
        self.folder = folder
        self.config = json.loads((folder / "config.json").read_text())
        self.text = self.config.get("text_config", self.config)
        self.tensors = {n: t.clone() for n, t in load_file(folder / "model.safetensors").items()}
        self.overridden = {}  # Keys that are written twice, and their first values.
        (folder / "model.safetensors").unlink()

    def _own_key(self, rng):
        return rng.choice([key for key in VALUES if key in self.text] or list(VALUES))

    def _is_for_the_caller(self, key):
        """Whether transformers checks the key although this family's block does not use it."""
        family = self.text["model_type"].removesuffix("_text")
        if key == "rms_norm_eps":
            return family not in ("gemma4", "muse_spark")
        if key == "interleave_moe_layer_step":
            return family == "llama4"
        return (family, key) in [("gpt_oss", "hidden_act"), ("nemotron_h", "n_shared_experts")]

    def _rename(self, rename):
        self.tensors = {rename(name): tensor for name, tensor in self.tensors.items()}

    def _count_key(self):
        return next(key for key in COUNT_KEYS if key in self.text)

    def set_key(self, rng):
        key = self._own_key(rng) if rng.random() < 0.6 else rng.choice(list(VALUES))
        self.text[key] = rng.choice(VALUES[key])
        return key, self.text[key]

    def null_key(self, rng):
        key = self._own_key(rng) if rng.random() < 0.7 else rng.choice(list(VALUES))
        if not self._is_for_the_caller(key):
            self.text[key] = None
        return key

    def drop_key(self, rng):
        key = self._own_key(rng)
        self.text.pop(key, None)
        return key

    def repeat_key(self, rng):
        key = self._own_key(rng)
        self.overridden[key] = rng.choice([None, *VALUES[key]])
        return key

    def add_count_alias(self, rng):
        """A tool that knows one spelling leaves the other stale."""
        old, new = self._count_key(), rng.choice(COUNT_KEYS)
        count = self.text[old]
        self.text[new] = count
        self.text[rng.choice([old, new])] = rng.choice([count, 16])
        return {key: self.text.get(key) for key in COUNT_KEYS}

    def add_odd_values(self, _):
        self.config["notes"] = [float("nan"), -float("inf"), 'a "NaN\\', "Infinity", "é"]

    def prune_experts(self, rng):
        router = next(t for n, t in self.tensors.items() if BY_EXPERT.search(n))
        kept = sorted(rng.sample(range(len(router)), 8))
        labels = sorted({int(m[0]) for n in self.tensors if (m := EXPERT.search(n))})
        renumber = rng.random() < 0.5
        tensors = {}
        for name, tensor in self.tensors.items():
            if match := EXPERT.search(name):
                expert = labels.index(int(match[0]))
                if expert in kept:
                    label = str(kept.index(expert)) if renumber else match[0]
                    tensors[EXPERT.sub(label, name)] = tensor
            elif STACKED.search(name) or BY_EXPERT.search(name):
                tensors[name] = tensor[kept]
            else:
                tensors[name] = tensor
        self.tensors = tensors
        if rng.random() < 0.9:
            self.text.update({key: len(kept) for key in COUNT_KEYS if key in self.text})
        return kept, renumber

    def drop_last_layer(self, rng):
        """Its tensors may stay, as those for multi-token prediction do."""
        if "gemma4" in self.text["model_type"]:
            return  # Its embeddings have a part for each layer.
        self.text["num_hidden_layers"] = 2
        for key, value in self.text.items():
            if re.search("layer_types|block_type|indexer_types|layer_rope", key) and value:
                self.text[key] = value[:2]
        if rng.random() < 0.5:
            self.tensors = {n: t for n, t in self.tensors.items() if "layers.2." not in n}

    def drop_tensor(self, rng):
        name = rng.choice([n for n in self.tensors if ".experts." in n or BY_EXPERT.search(n)])
        del self.tensors[name]
        return name

    def mix_dtypes(self, rng):
        share = rng.choice([0.1, 1])
        dtypes = rng.sample([torch.float16, torch.float32, torch.bfloat16], rng.choice([1, 2]))
        for name, tensor in self.tensors.items():
            if tensor.is_floating_point() and rng.random() < share:
                self.tensors[name] = tensor.to(rng.choice(dtypes))
        return share, dtypes

    def cast_experts_to_fp8(self, _):
        for name, tensor in self.tensors.items():
            if ".experts." in name:
                self.tensors[name] = tensor.to(torch.float8_e4m3fn)

    def rename_some_blocks(self, rng):
        """Each matrix is renamed in all of a layer's experts, or in none."""
        if self.config["model_type"] not in ("mixtral", "minimax_m2"):
            return
        kinds = sorted({EXPERT.sub("", name) for name in self.tensors})
        renamed = set(rng.sample(kinds, len(kinds) // 2))
        self._rename(
            lambda n: n.replace("block_sparse_moe", "mlp") if EXPERT.sub("", n) in renamed else n
        )

    def drop_root(self, _):
        if "text_config" not in self.config and "llama4" not in self.config["model_type"]:
            self._rename(lambda name: name.removeprefix("model."))

    def write_config(self):
        text = json.dumps(self.text)
        if self.overridden:
            first = {key: value for key, value in self.overridden.items() if key in self.text}
            text = json.dumps(first | {"first": 1})[:-1] + ", " + text[1:]
        if "text_config" in self.config:
            text = json.dumps(self.config | {"text_config": "@"}).replace('"@"', text)
        (self.folder / "config.json").write_text(text)

    def _zeros(self, names):
        return {name: torch.zeros_like(self.tensors[name]) for name in names}

    def _save(self, tensors, file):
        tensors = {name: tensor.contiguous().clone() for name, tensor in tensors.items()}
        save_file(tensors, self.folder / file, metadata={"format": "pt"})

    def write(self, rng, layout):
        """`layout` is one of LAYOUTS."""
        names = list(self.tensors)
        if layout == "named file":
            self.config["transformers_weights"] = "merged.safetensors"
            self._save(self.tensors, "merged.safetensors")
            self._save(self._zeros(names), "model.safetensors")
        self.write_config()
        if layout in ("one file", "one file beside old shards"):
            self._save(self.tensors, "model.safetensors")
        if layout in ("one file", "named file"):
            return

        stem = "NaN" if layout == "shards with odd names" else "model"
        files = [f"{stem}-{i}.safetensors" for i in (1, 10, 2)]
        index = {name: rng.choice(files) for name in names}
        shards = {file: {n: self.tensors[n] for n in names if index[n] == file} for file in files}
        some = rng.sample(names, len(names) // 4)
        if layout == "one file beside old shards":
            shards = {file: self._zeros(shard) for file, shard in shards.items()}
        elif layout == "shards beside a leftover":
            shards["old.safetensors"] = self._zeros(names)
        elif layout == "tensors moved":
            index |= {name: rng.choice(files) for name in some}
        elif layout == "tensors unlisted":
            index = {name: file for name, file in index.items() if name not in some}
        elif layout == "removed tensors listed":
            index |= {EXPERT.sub("99", name): file for name, file in index.items()}
        elif layout == "tensors twice":
            shards[files[-1]] |= {name: -self.tensors[name].float() for name in some}
        for file, shard in shards.items():
            self._save(shard, file)
        if layout != "no index":
            (self.folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": index}))


EDITS = [
    *[Checkpoint.set_key] * 4,
    *[Checkpoint.null_key, Checkpoint.drop_key, Checkpoint.prune_experts] * 2,
    Checkpoint.repeat_key,
    Checkpoint.add_count_alias,
    Checkpoint.add_odd_values,
    Checkpoint.drop_last_layer,
    Checkpoint.drop_tensor,
    Checkpoint.mix_dtypes,
    Checkpoint.cast_experts_to_fp8,
    Checkpoint.rename_some_blocks,
    Checkpoint.drop_root,
]

LAYOUTS = [
    "one file",
    "named file",
    "one file beside old shards",
    "shards with odd names",
    "shards beside a leftover",
    "tensors moved",
    "tensors unlisted",
    "removed tensors listed",
    "tensors twice",
    "no index",
]
