"""Finding the TPU, with made-up chips and a fake metadata service on the loopback address."""

import http.server
import socket
import threading

import pytest
import tensorflow as tf
from support import free_port

import ddpm
from ddpm.system import tpu


@pytest.fixture
def tpu_vm(monkeypatch):
    """Returns the list of the TPU's hosts, which the service reports."""
    hosts = []

    class Service(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            known = self.path.endswith("/worker-network-endpoints") and self.headers["Metadata-Flavor"] == "Google"
            self.send_response(200 if known and hosts else 404)
            self.end_headers()
            self.wfile.write(",".join(f"unknown:unknown:{host}" for host in hosts).encode())

    with http.server.HTTPServer(("127.0.0.1", 0), Service) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        monkeypatch.setenv("GCE_METADATA_HOST", f"127.0.0.1:{server.server_port}")
        monkeypatch.setenv("TF_PLUGGABLE_DEVICE_LIBRARY_PATH", "/lib/libtpu.so")
        monkeypatch.setattr(tpu, "_has_chips", lambda: True)
        yield hosts
        server.shutdown()


def test_no_chips_is_an_error_that_asks_nobody(tpu_vm, monkeypatch):
    monkeypatch.setattr(tpu, "_has_chips", lambda: False)
    monkeypatch.delattr(tpu, "_pod_hosts")
    with pytest.raises(ddpm.UserError, match="this machine has no TPU"):
        ddpm.strategy(tpu="my-tpu")


@pytest.mark.parametrize("name", ["local", "any-name"])
def test_a_single_vm_uses_its_own_chips(tpu_vm, name):
    tpu_vm.append("127.0.0.1")
    plugin = {"PJRT_DEVICE": "TPU", "NEXT_PLUGGABLE_DEVICE_USE_C_API": "true"}
    assert tpu.find(name) == tpu.Tpu("local", plugin | {"TF_PLUGGABLE_DEVICE_LIBRARY_PATH": "/lib/libtpu.so"})
    with pytest.raises(ddpm.UserError, match="imported without PJRT_DEVICE"):
        tpu.prepare(name)


def test_a_pod_is_found_by_name_or_addresses(tpu_vm, monkeypatch):
    tpu_vm += ["127.0.0.1", "localhost"]
    with socket.create_server(("127.0.0.1", 0)) as worker:
        port = worker.getsockname()[1]
        monkeypatch.setattr(tpu, "WORKER_PORT", port)
        found = tpu.find("my-pod")
        assert tpu.find(found.address) == found
    assert (found.environment["TPU_LOAD_LIBRARY"], found.environment["PJRT_DEVICE"]) == ("0", "")
    assert found.address.startswith("grpc://")
    cluster = tf.distribute.cluster_resolver.TPUClusterResolver(found.address).cluster_spec()
    assert cluster.job_tasks("worker") == [f"127.0.0.1:{port}", f"localhost:{port}"]


def test_what_does_not_answer_is_named(tpu_vm):
    with pytest.raises(ddpm.UserError, match="`tpu` local"):
        tpu.find("my-tpu")
    with pytest.raises(ddpm.UserError, match="No TPU worker answers"):
        tpu.find(f"grpc://127.0.0.1:{free_port()}")
