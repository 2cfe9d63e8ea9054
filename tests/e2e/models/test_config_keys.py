"""Each family's defaults, aliases and older keys, against what transformers makes of them."""

import copy
import json
import re

import pytest
import transformers
from expertd import _checkpoint
from families import FAMILIES, OTHER_FAMILIES, tiny_config

OF_THE_BLOCK = re.compile(
    "moe|expert|rout|top_?k|swiglu|mlp|dense|shared|group|scoring|softcap"
    "|intermediate|hidden_(size|act)|layers$"
)
# Where a config has no mlp_layer_types, transformers may derive it from these.
OLDER_KEYS = [
    {"first_k_dense_replace": 0},
    {"first_k_dense_replace": 0, "moe_layer_freq": 2},
    {"moe_layer_freq": [1, 0]},
    {"moe_layers_enum": "0, 7,"},
    {"moe_layers_enum": [1]},
    {"dense_mlp_idx": 1},
    {"dense_intermediate_size": 8},
    {"moe_shared_expert_intermediate_size": 8},
    {"num_hash_layers": 1},
]


def text_of(config):
    for key in ("thinker_config", "text_config"):
        config = config.get(key) or config
    return config


def variants(text, aliases):
    """Pairs of keys to set and keys to drop."""
    for key in filter(OF_THE_BLOCK.search, text):
        yield {}, [key]
        yield {}, [key, "mlp_layer_types"]
    for pair in aliases.items():
        value = next((text[key] for key in pair if key in text), None)
        if isinstance(value, bool | int | float) and OF_THE_BLOCK.search(" ".join(pair)):
            other = not value if isinstance(value, bool) else value * 2
            yield from (({key: other}, dropped) for key in pair for dropped in ([], pair))
    yield from ((keys, ["mlp_layer_types"]) for keys in OLDER_KEYS)


@pytest.mark.parametrize("family", FAMILIES | OTHER_FAMILIES)
def test_a_config_means_the_same_once_transformers_has_completed_it(family, tmp_path):
    def options(config):
        (tmp_path / "config.json").write_text(json.dumps(config))
        try:
            return _checkpoint.options(str(tmp_path))
        except ValueError:
            return None

    config = tiny_config(family)
    saved = config.to_dict()
    compared = 0
    for changes, dropped in variants(text_of(saved), config.get_text_config().attribute_map):
        edited = copy.deepcopy(saved)
        for key in dropped:
            text_of(edited).pop(key, None)
        text_of(edited).update(changes)
        try:
            completed = transformers.AutoConfig.for_model(**copy.deepcopy(edited))
        except Exception:  # The caller could not load it.
            continue
        expected = options(completed.to_dict())
        if expected is not None:
            assert options(edited) == expected, (changes, dropped)
            compared += 1
    assert compared > 5
