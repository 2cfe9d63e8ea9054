"""A real Kubernetes API server, and stand-ins for the kubelet and for cert-manager."""

import contextlib
import re
import secrets

import yaml
from tools import attempt, daemon, free_ports, output


def render(folder):
    return list(yaml.safe_load_all(output("kubectl", "kustomize", folder)))


def of_kind(resources, *kinds):
    return [resource for resource in resources if resource["kind"] in kinds]


@contextlib.contextmanager
def api_server(folder):
    """Yields the flags that point kubectl at a new API server, and away from the user's own."""
    etcd_port, peer_port, port = free_ports(3)
    etcd, peer = f"http://127.0.0.1:{etcd_port}", f"http://127.0.0.1:{peer_port}"
    token = secrets.token_hex()
    (folder / "tokens").write_text(f"{token},admin,admin,system:masters\n")
    (folder / "kubeconfig").touch()
    output("openssl", "genrsa", "-out", folder / "accounts.key", "2048")
    flags = [
        f"--kubeconfig={folder}/kubeconfig",
        f"--cache-dir={folder}/cache",
        f"--server=https://127.0.0.1:{port}",
        f"--certificate-authority={folder}/apiserver.crt",
        f"--token={token}",
    ]
    with (
        daemon(
            folder,
            "etcd",
            f"--listen-client-urls={etcd}",
            f"--advertise-client-urls={etcd}",
            f"--listen-peer-urls={peer}",
        ),
        daemon(
            folder,
            "kube-apiserver",
            f"--etcd-servers={etcd}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            f"--secure-port={port}",
            "--cert-dir=.",
            "--token-auth-file=tokens",
            "--service-account-issuer=test",
            "--service-account-key-file=accounts.key",
            "--service-account-signing-key-file=accounts.key",
            ready=lambda: attempt("kubectl", *flags, "get", "--raw=/readyz").returncode == 0,
        ),
    ):
        yield flags


def issue_secrets(resources, folder):
    """Makes each Certificate's secret as cert-manager would, and returns their folders by name."""
    issuers = {i["metadata"]["name"]: i["spec"] for i in of_kind(resources, "Issuer")}
    purposes = {"server auth": "serverAuth", "client auth": "clientAuth"}
    specs = [certificate["spec"] for certificate in of_kind(resources, "Certificate")]
    for spec in sorted(specs, key=lambda spec: not spec.get("isCA")):
        secret = authority = folder / spec["secretName"]
        secret.mkdir()
        flags = ["-subj", f"/CN={spec['commonName']}", "-config", "/dev/null", "-nodes"]
        flags += ["-newkey", "ec", "-pkeyopt", f"ec_paramgen_curve:P-{spec['privateKey']['size']}"]
        flags += ["-keyout", secret / "tls.key", "-out", secret / "tls.crt"]
        if issuer := issuers[spec["issuerRef"]["name"]].get("ca"):
            authority = folder / issuer["secretName"]
            flags += ["-CA", authority / "tls.crt", "-CAkey", authority / "tls.key"]
        extensions = {
            "basicConstraints": [f"CA:{spec.get('isCA', False)}".upper()],
            "subjectAltName": [f"DNS:{name}" for name in spec.get("dnsNames", [])],
            "extendedKeyUsage": [purposes[u] for u in spec.get("usages", []) if u in purposes],
        }
        for name, values in extensions.items():
            flags += ["-addext", f"{name}={','.join(values)}"] if values else []
        output("openssl", "req", "-x509", *flags)
        (secret / "ca.crt").write_bytes((authority / "tls.crt").read_bytes())
    return {spec["secretName"]: folder / spec["secretName"] for spec in specs}


def arguments(pod, secret_folders, claim_folder, index=0):
    """The arguments of the index-th such pod, with local folders in the place of its mounts."""
    (container,) = pod["containers"]
    fields = {"metadata.labels['apps.kubernetes.io/pod-index']": str(index)}
    variables = {
        e["name"]: e["value"] if "value" in e else fields[e["valueFrom"]["fieldRef"]["fieldPath"]]
        for e in container.get("env", [])
    }
    volumes = {
        v["name"]: secret_folders[v["secret"]["secretName"]] if "secret" in v else claim_folder
        for v in pod.get("volumes", [])
    }
    mounts = {m["mountPath"]: volumes[m["name"]] for m in container.get("volumeMounts", [])}

    def local(argument):
        argument = re.sub(r"\$\((\w+)\)", lambda name: variables[name[1]], argument)
        return re.sub(r"(?<==)/[^/]+", lambda path: str(mounts[path[0]]), argument)

    return [local(argument) for argument in container["args"]]
