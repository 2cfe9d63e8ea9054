"""Checks that servers run the caller's own MoE layers. It depends on no model library."""

import json
import tempfile
import warnings
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

from . import _checkpoint, _digest_cache
from ._checkpoint_files import CONFIG, CheckpointFiles, read_json
from ._client import Client
from ._model_info import ModelInfo

# In the manifest of a model that was loaded from version 1, and saved again.
_NO_DIGESTS_KEY = "from_version_1"


@dataclass(frozen=True)
class Identity:
    fingerprint: str
    digests: dict[int, str]  # By layer. Empty for a stripped checkpoint of version 1, or its copy.
    moe_tensors: frozenset[str]  # Those in the checkpoint's files that the digests vouch for.

    def manifest(self) -> str:
        """That of a stripped checkpoint with no MoE tensors."""
        fields: dict[str, object] = {"fingerprint": self.fingerprint}
        fields |= {"digests": self.digests} if self.digests else {_NO_DIGESTS_KEY: True}
        return json.dumps({"version": _checkpoint.STRIPPED_VERSION} | fields, indent=2) + "\n"


def identify(files: CheckpointFiles) -> Identity:
    """Reads every MoE weight of a whole checkpoint, unless the result is in the cache."""
    if files.stripped_version == 0:
        folder = str(files.folder)
        names, _ = _checkpoint.block_tensors(folder)
        fingerprint, digests = _digest_cache.cached(files, lambda: _checkpoint.identify(folder))
        return Identity(fingerprint, _by_layer(digests), frozenset(names))
    if files.stripped_version == 1:
        return _fingerprint_alone(files, str(files.config[_checkpoint.STRIPPED_KEY]))
    return _read_manifest(files)


def _fingerprint_alone(files: CheckpointFiles, fingerprint: str) -> Identity:
    warnings.warn(
        f"{files.folder} was stripped by an older expertctl, which recorded only a sample of "
        "the weights; strip it again to have every byte of the servers' weights checked",
        stacklevel=4,
    )
    return Identity(fingerprint, {}, frozenset())


def _by_layer(digests: dict[str, str]) -> dict[int, str]:
    return {int(layer): str(digest) for layer, digest in digests.items()}


def _read_manifest(files: CheckpointFiles) -> Identity:
    path = files.folder / _checkpoint.STRIPPED_MANIFEST
    manifest = read_json(path)
    if (version := manifest.get("version")) != _checkpoint.STRIPPED_VERSION:
        raise ValueError(
            f"{path} has the version {version}, and this expertd reads "
            f"{_checkpoint.STRIPPED_VERSION}"
        )
    if manifest.get(_NO_DIGESTS_KEY) is True and manifest.get("fingerprint"):
        return _fingerprint_alone(files, str(manifest["fingerprint"]))
    try:
        fingerprint, digests = manifest["fingerprint"], _by_layer(manifest["digests"])
        kept = {str(name): digest for name, digest in manifest.get("moe_tensors", {}).items()}
    except (AttributeError, KeyError, ValueError) as error:
        raise ValueError(f"{path} is damaged: {error!r}") from None
    if not (digests and fingerprint and isinstance(fingerprint, str)):
        raise ValueError(f"{path} is damaged: it lacks the fingerprint or the digests")
    if kept:
        _check_kept_tensors(files, kept)
    return Identity(fingerprint, digests, frozenset(kept))


def _check_kept_tensors(files: CheckpointFiles, recorded: dict[str, str]) -> None:
    """The digests vouch for the routers and shared experts only as `strip` wrote them."""
    folder, names = str(files.folder), set(recorded)
    actual = _digest_cache.cached(files, lambda: _checkpoint.hash_kept_tensors(folder, names))
    for name, digest in recorded.items():
        if actual.get(name) != digest:
            raise ValueError(
                f"{name} has changed since {files.folder} was stripped, and the servers would not "
                "follow; edit the whole checkpoint, serve it and strip it again"
            )


def check_servers(
    client: Client, identity: Identity, config_json: str, layers: Collection[int]
) -> ModelInfo:
    """Raises unless the ready servers hold all of `layers` with the weights of `identity`, and run
    them as `config_json`, the caller's config, says. From then on `client` keeps to those weights.
    """
    info = client.describe()
    if info.fingerprint != identity.fingerprint:
        raise ValueError(
            f"the servers hold another model: this checkpoint has the fingerprint "
            f"{identity.fingerprint}, and their {info.family} has {info.fingerprint}"
        )
    _check_options(config_json, info, layers)
    if missing := sorted(set(layers).difference(info.layers)):
        ignored = [server.ignored_because for server in info.servers if server.ignored_because]
        raise ValueError("; ".join([f"no ready server holds the layers {missing}", *ignored]))
    if info.experts_held != info.num_experts:
        raise ValueError(
            f"the ready servers hold only {info.experts_held} of a layer's "
            f"{info.num_experts} experts"
        )
    for layer in layers if identity.digests else ():
        if (ours := identity.digests.get(layer)) != (theirs := info.digests.get(layer)) or not ours:
            raise ValueError(
                f"the servers hold other weights: layer {layer} has the digest {ours} in this "
                f"checkpoint, and {theirs} on the servers"
            )
    return info


def options_by_key(options: Iterable[str]) -> dict[str, str]:
    """From a list of "key=value", such as `ModelInfo.options`."""
    return dict(option.split("=", 1) for option in options)


def _check_options(config_json: str, info: ModelInfo, layers: Collection[int]) -> None:
    refusal = "the servers run the checkpoint's own MoE blocks"
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, CONFIG).write_text(config_json)
        try:
            options = options_by_key(_checkpoint.options(folder))
        except ValueError as error:
            reason = str(error).removeprefix(f"{folder}/{CONFIG}: ")
            raise ValueError(f"{refusal}, and would refuse the caller's config: {reason}") from None
    served = options_by_key(info.options)
    if not served:
        raise ValueError(f"expertd {info.version} is too old for this client; upgrade the servers")
    for key in options | served:
        # A caller may use fewer layers than the checkpoint has.
        if key == "moe_layers" or (
            key.startswith("layers.") and int(key.split(".")[1]) not in layers
        ):
            continue
        if (ours := options.get(key, "the default")) != (theirs := served.get(key, "the default")):
            raise ValueError(
                f"the caller's config makes {key} {ours}, but {refusal}, in which it is {theirs}"
            )
