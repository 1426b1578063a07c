"""What `--tpu` means on this machine. Decided before TensorFlow loads, as it sets TensorFlow's environment."""

import dataclasses
import glob
import importlib.util
import os
import socket
import sys
import urllib.parse
import urllib.request
from pathlib import Path

from ddpm.errors import UserError, first_line, option

TIMEOUT_SECS = 3
WORKER_PORT = 8470
GOOGLE_PCI_VENDOR = "0x1ae0"


@dataclasses.dataclass(frozen=True)
class Tpu:
    address: str
    """For `TPUClusterResolver`: "local" or grpc:// addresses. Given a name, it would wait on the cloud forever."""
    environment: dict[str, str]


def find(name: str) -> Tpu:
    """`name` is "local", comma-separated grpc:// addresses, or whatever the TPU that this VM belongs to is called."""
    if name.startswith("grpc://"):
        return _pod(name.split(","))
    if not _has_chips():
        raise UserError(
            f"{option.tpu} {name}: this machine has no TPU. Run the command on the TPU VM (in Docker, with "
            f"--privileged --net=host), give a pod's workers as grpc://HOST:8470,..., or leave {option.tpu} out."
        )
    hosts = [] if name == "local" else _pod_hosts()
    if len(hosts) > 1:
        return _pod([f"grpc://{host}:{WORKER_PORT}" for host in hosts])
    plugin = {"PJRT_DEVICE": "TPU", "NEXT_PLUGGABLE_DEVICE_USE_C_API": "true"}
    return Tpu("local", {**plugin, "TF_PLUGGABLE_DEVICE_LIBRARY_PATH": _libtpu()})


def prepare(name: str) -> Tpu:
    """Find the TPU and set the environment that TensorFlow must see when it loads."""
    tpu = find(name)
    missing = {key: value for key, value in tpu.environment.items() if os.environ.get(key, "") != value}
    if missing and "tensorflow" in sys.modules:
        raise UserError(f"TensorFlow was imported without {', '.join(missing)}. Call ddpm.strategy(tpu=...) first.")
    for key, value in missing.items():
        if value:
            os.environ[key] = value
        else:
            del os.environ[key]
    return tpu


def _pod(addresses: list[str]) -> Tpu:
    for address in addresses:
        try:
            url = urllib.parse.urlsplit(address)
            if url.scheme != "grpc" or not url.hostname or not url.port:
                raise ValueError("expected grpc://HOST:PORT")
            socket.create_connection((url.hostname, url.port), TIMEOUT_SECS).close()
        except (OSError, ValueError) as error:
            raise UserError(
                f"No TPU worker answers at {address} ({first_line(error)}). Start a TensorFlow worker on every host "
                "of the pod, as docs/tpu.md shows."
            ) from None
    # The coordinator must leave the chips to the worker on its own host.
    no_plugin = dict.fromkeys(
        ["PJRT_DEVICE", "NEXT_PLUGGABLE_DEVICE_USE_C_API", "TF_PLUGGABLE_DEVICE_LIBRARY_PATH"], ""
    )
    return Tpu(",".join(addresses), {**no_plugin, "TPU_LOAD_LIBRARY": "0"})


def _has_chips() -> bool:
    """Up to v4 the chips are /dev/accel0, ...; later ones are Google PCI devices bound to VFIO."""
    vendors = glob.glob("/sys/bus/pci/drivers/vfio-pci/*/vendor")
    return bool(glob.glob("/dev/accel[0-9]*")) or any(Path(v).read_text().strip() == GOOGLE_PCI_VENDOR for v in vendors)


def _pod_hosts() -> list[str]:
    """The addresses of all hosts of this VM's TPU, from the VM's own metadata."""
    server = os.environ.get("GCE_METADATA_HOST", "metadata.google.internal")
    url = f"http://{server}/computeMetadata/v1/instance/attributes/worker-network-endpoints"
    request = urllib.request.Request(url, headers={"Metadata-Flavor": "Google"})
    without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with without_proxy.open(request, timeout=TIMEOUT_SECS) as response:
            return [endpoint.split(":")[-1] for endpoint in response.read().decode().strip().split(",")]
    except OSError as error:
        raise UserError(
            f"Can't tell whether this TPU VM is part of a pod ({first_line(error)}). Use {option.tpu} local for this "
            "VM's chips, or list the workers as grpc://HOST:8470,..."
        ) from None


def _libtpu() -> str:
    if chosen := os.environ.get("TF_PLUGGABLE_DEVICE_LIBRARY_PATH"):
        return chosen
    package = importlib.util.find_spec("libtpu")
    if package is None or package.origin is None:
        raise UserError("This machine has TPU chips but no libtpu. Install tensorflow-tpu, as docs/tpu.md shows.")
    return str(Path(package.origin).with_name("libtpu.so"))
