"""Files for mutual TLS, made by OpenSSL."""

import tempfile
import time
from pathlib import Path

from tools import output

KEY = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-noenc"]
DAY = 86400


def issue(folder, name, *extensions, by="ca", start=-DAY, end=DAY):
    """Writes NAME.crt and NAME.key, valid from `start` to `end` seconds from now, and returns the
    latter time."""
    key, now = folder / f"{name}.key", int(time.time())
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "index").touch()
        Path(scratch, "config").write_text(
            f"[own]\ndatabase={scratch}/index\nnew_certs_dir={scratch}\nserial={scratch}/serial\n"
            "default_md=sha256\npolicy=names\ncopy_extensions=copy\n[names]\ncommonName=supplied\n"
        )
        flags = [word for extension in extensions for word in ("-addext", extension)]
        flags += ["-subj", f"/CN={name}", "-keyout", key, "-out", f"{scratch}/request"]
        output("openssl", "req", "-new", *KEY, *flags)

        flags = ["-selfsign"] if by == name else ["-cert", folder / f"{by}.crt"]
        flags += ["-keyfile", folder / f"{by}.key", "-config", f"{scratch}/config", "-name", "own"]
        for flag, seconds in (("-startdate", start), ("-enddate", end)):
            flags += [flag, time.strftime("%y%m%d%H%M%SZ", time.gmtime(now + seconds))]
        flags += ["-in", f"{scratch}/request", "-out", folder / f"{name}.crt"]
        output("openssl", "ca", "-batch", "-notext", "-rand_serial", *flags)
    return now + end


def issue_authority(folder, name="ca", **options):
    return issue(folder, name, "basicConstraints=critical,CA:TRUE", **{"by": name} | options)


def issue_server(folder, **options):
    return issue(folder, "server", "subjectAltName=DNS:localhost", **options)


def new_authority(folder):
    """Fills a folder with ca.crt, and the certificates and keys of a server and a client."""
    folder.mkdir()
    issue_authority(folder, end=30 * DAY)
    issue_server(folder, end=20 * DAY)
    issue(folder, "client", "basicConstraints=CA:FALSE")
    return folder


def tls(folder, side):
    files = {"cert": f"{side}.crt", "key": f"{side}.key", "ca": "ca.crt"}
    return [f"--tls_{flag}={folder / name}" for flag, name in files.items()]


def by_name(server):
    return f"--target={server.target.replace('127.0.0.1', 'localhost')}"
