"""The manifests in deploy/, against a real API server and the real programs."""

import contextlib
import importlib
import json
import os
import re
import shutil
import subprocess
import sys

import expertd
import pytest
import yaml
from checkpoints import random_model
from cluster import api_server, arguments, issue_secrets, of_kind, render
from expertd._vllm.options import client_options
from programs import ROOT, Server, run
from tools import attempt, lacking, output

DEPLOY = ROOT / "deploy"
CALLER = yaml.safe_load((DEPLOY / "example/caller.yaml").read_text())
VLLM = list(yaml.safe_load_all((DEPLOY / "example/vllm.yaml").read_text()))
SAME_POD = yaml.safe_load((DEPLOY / "example/same-pod.yaml").read_text())
# With the two that the manual has its reader make: see `rendered`.
RELEASES = [
    "base",
    *sorted(f"overlays/{folder.name}" for folder in (DEPLOY / "overlays").iterdir()),
    "example/v1",
    "example/v2",
    "example/split",
]
# Classes generated from each project's CustomResourceDefinitions.
DEFINITIONS = {
    "cert-manager.io/v1": "cloudcoil.models.cert_manager.v1",
    "monitoring.coreos.com/v1": "cloudcoil.models.prometheus_operator.v1",
}


@pytest.fixture(scope="module")
def rendered(tmp_path_factory):
    """The resources of each kustomization, after the edits that docs/deploying.md asks for."""
    deploy = shutil.copytree(DEPLOY, tmp_path_factory.mktemp("copy") / "deploy")
    v1 = (deploy / "example/v1/kustomization.yaml").read_text()
    (patch,) = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/deploying.md").read_text(), re.S)
    for name, text in {
        "v2": re.sub(r"v1\b", "v2", v1),
        "split": v1.replace("../../base", "../../overlays/sharded") + patch,
    }.items():
        (deploy / "example" / name).mkdir()
        (deploy / "example" / name / "kustomization.yaml").write_text(text)
    return {name: render(deploy / name) for name in [*RELEASES, "example/shared"]}


@pytest.fixture(scope="module")
def dry_run(rendered, tmp_path_factory):
    """A function that offers resources to an API server, in the example's namespace."""
    with api_server(tmp_path_factory.mktemp("cluster")) as flags:
        flags = [*flags, "--namespace=expertd"]
        apply = [*flags, "apply", "--validate=strict", "--warnings-as-errors", "--filename=-"]
        namespace = of_kind(rendered["example/shared"], "Namespace")
        output("kubectl", *apply, stdin=yaml.dump_all(namespace))
        output("kubectl", *flags, "create", "serviceaccount", "default")  # No controller runs.
        yield lambda resources: attempt(
            "kubectl", *apply, "--dry-run=server", stdin=yaml.dump_all(resources)
        )


@pytest.fixture(scope="module")
def secret_folders(rendered, tmp_path_factory):
    return issue_secrets(rendered["example/shared"], tmp_path_factory.mktemp("secrets"))


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    random_model("mixtral", num_hidden_layers=5).save_pretrained(folder)
    return folder


def workload(resources):
    (servers,) = of_kind(resources, "Deployment", "StatefulSet")
    return servers


def flag_values(flags):
    return dict(flag.removeprefix("--").partition("=")[::2] for flag in flags)


def on_this_host(flag):
    return re.sub(r"=0\.0\.0\.0:\d+", "=127.0.0.1:0", flag).replace("=cuda", "=cpu")


def selects(labels, resource):
    return labels.items() <= resource["metadata"]["labels"].items()


def check_custom(resource):
    try:
        definitions = importlib.import_module(DEFINITIONS[resource["apiVersion"]])
    except ModuleNotFoundError as error:
        lacking(error.name)
    getattr(definitions, resource["kind"]).model_validate(resource, extra="forbid", by_name=False)


@pytest.mark.parametrize("name", [*RELEASES, "example/shared"])
def test_the_api_server_accepts(name, rendered, dry_run):
    result = dry_run([r for r in rendered[name] if r["apiVersion"] not in DEFINITIONS])
    assert result.returncode == 0, result.stderr


def test_the_api_server_accepts_the_callers(dry_run):
    result = dry_run([CALLER, *VLLM, SAME_POD])
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    ("right", "wrong", "complaint"),
    [
        ("readinessProbe", "readynessProbe", "unknown field"),
        ("runAsNonRoot: true", "runAsNonRoot: false", "PodSecurity"),
    ],
)
def test_the_api_server_notices_a_planted_fault(right, wrong, complaint, rendered, dry_run):
    result = dry_run(yaml.safe_load(yaml.dump(rendered["base"]).replace(right, wrong)))
    assert result.returncode != 0
    assert complaint in result.stderr


def test_custom_resources_fit_their_definitions(rendered):
    custom = [r for rs in rendered.values() for r in rs if r["apiVersion"] in DEFINITIONS]
    kinds = {resource["kind"] for resource in custom}
    assert kinds == {"Certificate", "Issuer", "PrometheusRule", "ServiceMonitor"}
    for resource in custom:
        check_custom(resource)
        with pytest.raises(ValueError, match="planted"):
            check_custom(resource | {"spec": resource["spec"] | {"planted": 1}})


@pytest.mark.parametrize("name", RELEASES)
def test_ports_and_selectors_agree(name, rendered):
    resources = rendered[name]
    template = workload(resources)["spec"]["template"]
    (container,) = template["spec"]["containers"]
    flags = flag_values(container["args"])
    ports = {port["name"]: port["containerPort"] for port in container["ports"]}
    listeners = {"grpc": "listen", "health": "health_listen", "metrics": "metrics_listen"}
    for port, flag in listeners.items():
        assert flags[flag] == f"0.0.0.0:{ports[port]}"
    for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
        assert container[probe]["grpc"]["port"] == ports["health"]
    # The test below listens on loopback, where the server asks for neither.
    assert ("allow_unauthenticated" if name == "overlays/demo" else "tls_ca") in flags
    assert (flags["device"] == "cuda") == ("nvidia.com/gpu" in container["resources"]["limits"])

    (service,) = of_kind(resources, "Service")
    assert selects(service["spec"]["selector"], template)
    assert all(port["port"] == ports[port["name"]] for port in service["spec"]["ports"])
    (policy,) = of_kind(resources, "NetworkPolicy")
    assert selects(policy["spec"]["podSelector"]["matchLabels"], template)
    (monitor,) = of_kind(rendered["example/shared"], "ServiceMonitor")
    assert selects(monitor["spec"]["selector"]["matchLabels"], service)
    assert service["metadata"]["labels"][monitor["spec"]["jobLabel"]] == "expertd"
    assert monitor["spec"]["endpoints"][0]["port"] in {p["name"] for p in service["spec"]["ports"]}


@pytest.mark.parametrize("name", RELEASES)
def test_a_rollout_and_a_drain_need_no_spare_gpu(name, rendered):
    servers = workload(rendered[name])
    if servers["kind"] == "Deployment":
        assert servers["spec"]["strategy"]["rollingUpdate"] == {"maxSurge": 0, "maxUnavailable": 1}
    (budget,) = of_kind(rendered[name], "PodDisruptionBudget")
    assert budget["spec"]["maxUnavailable"] == 1
    assert selects(budget["spec"]["selector"]["matchLabels"], servers["spec"]["template"])
    assert servers["spec"]["template"]["spec"]["terminationGracePeriodSeconds"] > 25


@pytest.mark.parametrize(("name", "count"), [("overlays/sharded", 2), ("example/split", 3)])
def test_every_shard_has_a_pod(name, count, rendered, secret_folders):
    spec = workload(rendered[name])["spec"]
    assert spec["serviceName"] == of_kind(rendered[name], "Service")[0]["metadata"]["name"]
    pod = spec["template"]["spec"]
    flags = [flag_values(arguments(pod, secret_folders, "", i)) for i in range(spec["replicas"])]
    assert [f["shard"] for f in flags] == [f"{i}/{count}" for i in range(count)]


def test_two_releases_share_nothing(rendered):
    v1, v2 = rendered["example/v1"], rendered["example/v2"]
    assert not {r["metadata"]["name"] for r in v1} & {r["metadata"]["name"] for r in v2}
    for own, other in ((v1, v2), (v2, v1)):
        selector = of_kind(own, "Service")[0]["spec"]["selector"]
        assert not selects(selector, workload(other)["spec"]["template"])
        (claim,) = of_kind(own, "PersistentVolumeClaim")
        for user in (workload(own), *of_kind(own, "Job")):
            volume = user["spec"]["template"]["spec"]["volumes"][0]
            assert volume["persistentVolumeClaim"]["claimName"] == claim["metadata"]["name"]


def test_the_caller_finds_its_release_and_is_let_in(rendered):
    (service,) = of_kind(rendered["example/v1"], "Service")
    target = f"{service['metadata']['name']}:{service['spec']['ports'][0]['port']}"
    assert flag_values(CALLER["spec"]["containers"][0]["args"])["target"] == target
    (policy,) = of_kind(rendered["example/v1"], "NetworkPolicy")
    ((key, value),) = CALLER["metadata"]["labels"].items()
    selector = {"matchExpressions": [{"key": key, "operator": "In", "values": [value]}]}
    rule = {"from": [{"podSelector": selector}], "ports": [{"port": "grpc"}]}
    assert rule in policy["spec"]["ingress"]


@pytest.mark.parametrize("name", RELEASES)
def test_the_server_runs_with_the_manifests_arguments(name, rendered, secret_folders, checkpoint):
    spec = workload(rendered[name])["spec"]
    pod = spec["template"]["spec"]
    with contextlib.ExitStack() as stack:
        targets = []
        for index in range(spec.get("replicas", 1)):
            flags = map(on_this_host, arguments(pod, secret_folders, checkpoint, index))
            server = stack.enter_context(Server(*flags))
            targets.append(server.target)
            for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
                assert server.is_serving(pod["containers"][0][probe]["grpc"].get("service", ""))

        # The example's caller walks the layers, so it reaches every shard.
        dropped = ("--target", "--tls") if name == "overlays/demo" else "--target"
        call = arguments(CALLER["spec"], secret_folders, None)
        call = [argument for argument in call if not argument.startswith(dropped)]
        result = run("expertctl", *call, f"--target={','.join(targets)}")
        assert result.returncode == 0, result.stderr


def test_vllm_finds_its_release_and_is_let_in(rendered, secret_folders, checkpoint):
    release, pod = rendered["example/v1"], workload(VLLM)["spec"]["template"]
    assert selects(CALLER["metadata"]["labels"], pod)
    assert selects(of_kind(VLLM, "Service")[0]["spec"]["selector"], pod)
    assert not selects(of_kind(release, "Service")[0]["spec"]["selector"], pod)
    model, tls, *_ = pod["spec"]["volumes"]
    (claim,) = of_kind(release, "PersistentVolumeClaim")
    assert model["persistentVolumeClaim"]["claimName"] == claim["metadata"]["name"]

    config = flag_values(pod["spec"]["containers"][0]["args"])["additional-config"]
    config = config.replace('"/tls/', f'"{secret_folders[tls["secret"]["secretName"]]}/')
    options = client_options(json.loads(config)["expertd"])
    assert options["target"] == flag_values(CALLER["spec"]["containers"][0]["args"])["target"]
    flags = arguments(workload(release)["spec"]["template"]["spec"], secret_folders, checkpoint)
    with Server(*map(on_this_host, flags)) as server:
        assert expertd.Client(**options | {"target": server.target}).describe().family == "mixtral"


def test_vllm_finds_the_server_in_its_own_pod(checkpoint, tmp_path_factory):
    (sidecar,), (vllm,) = SAME_POD["spec"]["initContainers"], SAME_POD["spec"]["containers"]
    assert all(mount in vllm["volumeMounts"] for mount in sidecar["volumeMounts"])
    sockets = tmp_path_factory.mktemp("sockets")

    def mounted(text):
        return text.replace("/model", str(checkpoint)).replace("/sockets/", f"{sockets}/")

    config = json.loads(mounted(flag_values(vllm["args"])["additional-config"]))
    with Server(*(on_this_host(mounted(flag)) for flag in sidecar["args"])) as server:
        assert server.is_serving()
        assert expertd.Client(**client_options(config["expertd"])).describe().family == "mixtral"


def download(resources, folder, prefix=(), **changes):
    """Runs the download Job's program with its arguments."""
    (job,) = of_kind(resources, "Job")
    (settings,) = of_kind(resources, "ConfigMap")
    (container,) = job["spec"]["template"]["spec"]["containers"]
    assert container["envFrom"] == [{"configMapRef": {"name": settings["metadata"]["name"]}}]
    values = {f"$({name})": value for name, value in (settings["data"] | changes).items()}
    values[container["volumeMounts"][0]["mountPath"]] = folder
    command = [sys.executable, DEPLOY / "download.py", *(values[a] for a in container["args"])]
    command = [*prefix, *command]
    return subprocess.run(command, capture_output=True, text=True, timeout=1800, check=False)


def test_the_download_refuses_a_branch(rendered, tmp_path):
    result = download(rendered["example/v1"], tmp_path, REVISION="main")
    assert result.returncode == 1
    assert "commit hash" in result.stderr


def test_the_download_leaves_another_checkpoint_alone(rendered, tmp_path):
    (tmp_path / "config.json").touch()
    result = download(rendered["example/v1"], tmp_path)
    assert result.returncode == 1
    assert "holds another checkpoint" in result.stderr
    assert os.listdir(tmp_path) == ["config.json"]


def test_the_download_says_what_a_volume_that_ignores_fsgroup_needs(rendered, tmp_path):
    tmp_path.chmod(0o555)
    as_a_user = ["setpriv", "--bounding-set=-dac_override"] if os.getuid() == 0 else []
    result = download(rendered["example/v1"], tmp_path, as_a_user)
    assert result.returncode == 1
    assert re.fullmatch(r"cannot write to .*: Permission denied.*fsGroup.*\n", result.stderr)


def test_the_job_that_hands_over_the_volume_fits_the_release(rendered, dry_run):
    job = yaml.safe_load((DEPLOY / "example/own-volume.yaml").read_text())
    pod = job["spec"]["template"]["spec"]
    (claim,) = of_kind(rendered["example/v1"], "PersistentVolumeClaim")
    assert pod["volumes"][0]["persistentVolumeClaim"]["claimName"] == claim["metadata"]["name"]
    assert f"USER {pod['containers'][0]['command'][1]}\n" in (DEPLOY / "Dockerfile").read_text()
    # It is valid, and only the stricter of the two standards objects.
    result = dry_run([job])
    assert "created" in result.stdout
    assert 'PodSecurity "restricted' in result.stderr


def test_the_images_that_use_a_gpu_look_where_gke_puts_the_driver():
    stages = (DEPLOY / "Dockerfile").read_text().split("\nFROM ")
    paths = [re.findall(r"LD_LIBRARY_PATH=(\S+)", s) for s in stages if "NVIDIA_DRIVER" in s]
    assert paths == [["/usr/local/nvidia/lib64"]] * 2


@pytest.mark.skipif(
    "EXPERTD_LARGE_TESTS" not in os.environ, reason="EXPERTD_LARGE_TESTS is not set"
)
def test_the_download_can_be_served(rendered, tmp_path):
    resources = rendered["example/v1"]
    for _ in range(2):  # As when the Job is run again.
        result = download(resources, tmp_path)
        assert result.returncode == 0, result.stderr
    assert "needs a volume of its own" in download(resources, tmp_path, REVISION="0" * 40).stderr
    (wait,) = workload(resources)["spec"]["template"]["spec"]["initContainers"]
    command = [word.replace("/model", str(tmp_path)) for word in wait["command"]]
    subprocess.run(command, timeout=10, check=True)
    with Server(f"--model={tmp_path}", "--device=cpu", "--layers=0") as server:
        assert server.describe()["family"] == "granitemoe"
