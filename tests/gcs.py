"""`gs://` for tests: an emulator, in a network namespace that has only loopback.

    def round_trip(path):  # At module level. It and the processes it starts can use BUCKET, and the local disk.
        ...
    def test_it(tmp_path):
        assert with_bucket(round_trip, tmp_path) == ...

Some of Google's clients take no other endpoint than Google's, so only a namespace keeps them at home.
"""

import fcntl
import logging
import os
import pickle
import shutil
import socket
import struct
import subprocess
import sys
import tempfile
from http.server import HTTPServer
from pathlib import Path

BUCKET = "gs://octavo"
PORT = 9023
SIOCSIFFLAGS, IFF_UP = 0x8914, 1


def with_bucket(function, *arguments):
    """Calls a module-level function in a new process where `BUCKET` exists and is empty, and returns its result."""
    import pytest

    pytest.importorskip("gcsfs")
    pytest.importorskip("gcp_storage_emulator")
    return in_namespace(_beside_emulator, function, *arguments)


def in_namespace(function, *arguments):
    """The same without a bucket. The function is root there, has mounts of its own, and reaches only loopback."""
    import pytest

    unshare = ["unshare", "--map-root-user", "--net", "--mount"]
    if not shutil.which("unshare") or subprocess.run([*unshare, "true"], capture_output=True).returncode:
        pytest.skip("This machine cannot make a network namespace with `unshare`.")
    with tempfile.TemporaryDirectory() as scratch:
        address, call = f"http://127.0.0.1:{PORT}", Path(scratch, "call")
        environment = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()} | {
            "STORAGE_EMULATOR_HOST": address,
            "TENSORSTORE_GCS_HTTP_URL": address,
            "TENSORSTORE_GCS_BACKEND": "gcs",
            "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
            "GCSFS_NO_TELEMETRY": "1",
            "NO_GCE_CHECK": "true",
            "GOOGLE_AUTH_TOKEN_FOR_TESTING": "x",
            "CLOUDSDK_CONFIG": scratch,
        }
        environment.pop("GOOGLE_APPLICATION_CREDENTIALS", None)
        call.write_bytes(pickle.dumps((function, arguments)))
        command = [*unshare, sys.executable, "-m", "tests.gcs", call]
        process = subprocess.run(command, cwd=Path(__file__).parent.parent, env=environment, timeout=600)
        assert process.returncode == 0, "The traceback is in the captured errors."
        return pickle.loads(call.read_bytes())


def _beside_emulator(function, *arguments):
    from gcp_storage_emulator.handlers import objects
    from gcp_storage_emulator.server import create_server

    def download(request, response, storage, plain=objects.download):
        """The real service names the generation that it serves, and TensorStore needs that."""
        plain(request, response, storage)
        if response.status < 300:
            stored = storage.get_file_obj(request.params["bucket_name"], request.params["object_id"])
            response["x-goog-generation"] = stored["generation"]

    objects.download = download
    HTTPServer.request_queue_size = 1024  # Orbax connects many times at once.
    HTTPServer.handle_error = lambda *_: None  # It also hangs up on replies that it does not need.
    logging.getLogger("gcp_storage_emulator").setLevel(logging.CRITICAL)
    with create_server("127.0.0.1", PORT, in_memory=True, default_bucket=BUCKET.removeprefix("gs://")):
        return function(*arguments)


def _main(call):
    with socket.socket() as control:  # A new namespace has every interface down.
        fcntl.ioctl(control, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
    function, arguments = pickle.loads(call.read_bytes())
    call.write_bytes(pickle.dumps(function(*arguments)))


if __name__ == "__main__":
    _main(Path(sys.argv[1]))
