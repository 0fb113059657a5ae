"""A registry on the node's loopback that gives one image to whoever has the password."""

import base64
import hashlib
import json
import tarfile
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.lab.network import within

ADDRESS, USER, PASSWORD = "127.0.0.1:5000", "puller", "s3cret-of-the-registry"
IMAGE = f"{ADDRESS}/guard:latest"  # for this tag the kubelet asks the registry anew for every container
_OCI = "application/vnd.oci.image"


def _contents(archive):
    """By digest, and the manifest by its tag too."""
    contents = {}

    def described(content, kind):
        digest = f"sha256:{hashlib.sha256(content).hexdigest()}"
        contents[digest] = content, f"{_OCI}.{kind}"
        return {"mediaType": f"{_OCI}.{kind}", "digest": digest, "size": len(content)}

    with tarfile.open(archive) as files:
        [index] = json.load(files.extractfile("manifest.json"))
        config = described(files.extractfile(index["Config"]).read(), "config.v1+json")
        layers = [described(files.extractfile(name).read(), "layer.v1.tar") for name in index["Layers"]]
    manifest = json.dumps({"schemaVersion": 2, "config": config, "layers": layers}).encode()
    return contents | {"latest": contents[described(manifest, "manifest.v1+json")["digest"]]}


@contextmanager
def private_registry(archive):
    contents, credentials = _contents(archive), base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            known = self.headers["Authorization"] == f"Basic {credentials}"
            content, kind = contents[self.path.rpartition("/")[2]] if known else (b"", "text/plain")
            self.send_response_only(200 if known else 401)
            self.send_header("WWW-Authenticate", 'Basic realm="lab"')
            self.send_header("Content-Type", kind)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            return content

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    host, _, port = ADDRESS.partition(":")
    with within("node", ThreadingHTTPServer, (host, int(port)), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()
