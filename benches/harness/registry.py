"""A slow registry on loopback, with one image whose program does nothing."""

import hashlib
import io
import json
import platform
import random
import subprocess
import tarfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

MIB = 1 << 20
IMAGE_MIB = 200
MIB_A_SECOND = 10
OCI = "application/vnd.oci.image"


def layer() -> bytes:
    subprocess.run(["gcc", "-static", "-xc", "-onothing", "-"], input=b"int main(){}", check=True)
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as archive:
        archive.add("nothing")
        filler = tarfile.TarInfo("filler")
        filler.size = IMAGE_MIB * MIB
        archive.addfile(filler, io.BytesIO(random.Random(1).randbytes(filler.size)))
    return packed.getvalue()


@contextmanager
def slow_registry() -> Iterator[str]:
    """Yields the image's reference."""
    files: dict[str, bytes] = {}

    def blob(kind: str, content: bytes) -> dict[str, object]:
        digest = f"sha256:{hashlib.sha256(content).hexdigest()}"
        files[digest] = content
        return {"mediaType": f"{OCI}.{kind}", "digest": digest, "size": len(content)}

    layers = [blob("layer.v1.tar", layer())]
    config = {
        "os": "linux",
        "architecture": "amd64" if platform.machine() == "x86_64" else "arm64",
        "config": {"Cmd": ["/nothing"]},
        "rootfs": {"type": "layers", "diff_ids": [layers[0]["digest"]]},
    }
    manifest = {
        "schemaVersion": 2,
        "mediaType": f"{OCI}.manifest.v1+json",
        "config": blob("config.v1+json", json.dumps(config).encode()),
        "layers": layers,
    }
    files["latest"] = json.dumps(manifest).encode()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            content = files.get(self.path.rpartition("/")[2], b"")
            self.send_response(200)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            for start in range(0, len(content), MIB):
                time.sleep(1 / MIB_A_SECOND if start else 0)
                self.wfile.write(content[start : start + MIB])

        def log_message(self, format: str, *args: object) -> None:
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"127.0.0.1:{server.server_port}/large"
        server.shutdown()
