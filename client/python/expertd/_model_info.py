"""What `Client.describe` returns."""

from dataclasses import dataclass, field

from ._errors import Error


@dataclass(frozen=True)
class ServerInfo:
    """One address behind the targets. The fields after `error` are set only if it is None."""

    address: str
    error: Error | None
    fingerprint: str
    layers: list[int]
    first_expert: int
    experts_held: int
    numerics: str = ""
    digest: str = ""
    ignored_because: str = ""  # Empty if it holds the client's checkpoint.


@dataclass(frozen=True)
class ModelInfo:
    """The fields of `expertd.v1.DescribeResponse`, for the ready servers together.

    `layers` are all that any holds, the experts are those of the layer with the fewest,
    `weight_bytes` is a sum, and `device` and `numerics` are the first server's.
    """

    version: str
    family: str
    fingerprint: str
    device: str
    layers: list[int]
    hidden_size: int
    expert_width: int
    num_experts: int
    top_k: int
    compute_dtype: str  # "bfloat16" or "float16".
    max_batch_tokens: int
    max_message_bytes: int
    max_top_k: int
    first_expert: int
    experts_held: int
    latent_size: int
    shared_width: int
    needs_router_input: bool
    formats: list[str]
    weight_bytes: int
    servers: list[ServerInfo]
    numerics: str = ""
    options: list[str] = field(default_factory=list, repr=False)
    # For each layer whose experts are all held, a hash of every byte of its weights.
    digests: dict[int, str] = field(default_factory=dict, repr=False)
    model_name: str = ""
    model_layers: list[int] = field(default_factory=list)
    # Those of `model_layers` for which no ready server, or set of them, holds every expert.
    missing_layers: list[int] = field(default_factory=list)
