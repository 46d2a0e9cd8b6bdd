"""A real Kubernetes API server and its etcd, on loopback, with no node and no controller."""

import json
import secrets
from contextlib import contextmanager

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from tests.deploy.programs import reserved_ports, started
from tests.packaging.installing import need, run
from tests.support.slow import require_slow_mark


class ApiServer:
    def __init__(self, folder, port, token):
        self._folder = folder
        self.url = f"https://127.0.0.1:{port}"
        self.certificate = folder / "apiserver.crt"
        cluster = {"server": self.url, "certificate-authority": str(self.certificate)}
        config = {
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        (folder / "kubeconfig").write_text(json.dumps(config))

    def kubectl(self, *words, check=True):
        """It reads none of the user's settings, so it cannot reach a cluster of theirs."""
        own = [f"--kubeconfig={self._folder}/kubeconfig", f"--server={self.url}"]
        env = {"HOME": self._folder, "KUBERC": "off", "KUBECACHEDIR": self._folder / "cache"}
        return run("kubectl", *own, "--namespace=default", *words, env=env, check=check)

    def create(self, document, *options, check=True):
        file = self._folder / "document.json"
        file.write_text(json.dumps(document))
        return self.kubectl("create", "--filename", file, *options, check=check)

    def objection_to(self, document):
        """Its errors and warnings; empty if it has none."""
        return self.create(document, "--dry-run=server", check=False).stderr

    def is_ready(self):
        return (
            self.certificate.exists()
            and self.kubectl("get", "--raw=/readyz", check=False).stdout == "ok"
        )


@contextmanager
def api_server(folder):
    require_slow_mark("Kubernetes")
    need("kube-apiserver", "etcd", "kubectl")
    with reserved_ports(3) as ports, _running(folder, *ports) as server:
        yield server


@contextmanager
def _running(folder, port, *etcd_ports):
    clients, peers = (f"http://127.0.0.1:{each}" for each in etcd_ports)
    token = secrets.token_hex()
    (folder / "tokens").write_text(f"{token},test,test,system:masters\n")
    (folder / "key").write_bytes(_signing_key())
    etcd = f"""etcd --data-dir=data --listen-client-urls={clients} --listen-peer-urls={peers}
        --advertise-client-urls={clients}"""
    api = f"""kube-apiserver --etcd-servers={clients} --secure-port={port}
        --bind-address=127.0.0.1 --advertise-address=127.0.0.1 --endpoint-reconciler-type=none
        --service-cluster-ip-range=10.0.0.0/24 --service-account-issuer=https://127.0.0.1"""
    files = [
        f"--cert-dir={folder}",
        f"--token-auth-file={folder}/tokens",
        f"--service-account-key-file={folder}/key",
        f"--service-account-signing-key-file={folder}/key",
    ]
    with started(*etcd.split()), started(*api.split(), *files) as program:
        server = ApiServer(folder, port, token)
        program.wait_for(server.is_ready, 180)
        yield server


def _signing_key():
    return ec.generate_private_key(ec.SECP256R1()).private_bytes(
        serialization.Encoding.PEM,
        serialization.PrivateFormat.TraditionalOpenSSL,
        serialization.NoEncryption(),
    )
